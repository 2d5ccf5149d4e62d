"""Tells rounding from error, by giving each tensor of a run a more precise shadow.

This level has what both checks use: shadows, arithmetics, the tape of operations, the causes of an
error, and the restoring of the user's state. `backward` measures gradients with them, and `forward`
measures a pair of computations.
"""

from nnassay.numerics._arithmetic import MOST_WORK, Exact, Float64, NoPreciseForm, Perturbed
from nnassay.numerics._distances import at_entry, dense, distance, spacing
from nnassay.numerics._internals import check_torch, pytree
from nnassay.numerics._shadows import WIDE
from nnassay.numerics._state import converted, undisturbed

__all__ = [
    "MOST_WORK",
    "WIDE",
    "Exact",
    "Float64",
    "NoPreciseForm",
    "Perturbed",
    "at_entry",
    "check_torch",
    "converted",
    "dense",
    "distance",
    "pytree",
    "spacing",
    "undisturbed",
]
