"""Networks whose values and gradients are set independently, in floating point.

The theorems are those of arXiv 2605.01702. The recipes are our own, for a scalar input.
"""

from nnassay.assays.gradients.constructions._network import FloatNetwork

__all__ = ["FloatNetwork"]
