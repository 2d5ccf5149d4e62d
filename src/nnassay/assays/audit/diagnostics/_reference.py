"""The size of the reference gradient: each example's ‖∂CE/∂h_L‖, for a mean loss over 128.

The threshold was set at that batch size. The mean is judged, since a healthy network that is sure
of most examples has a median near zero.
"""

from torch import Tensor

from nnassay.assays.audit.diagnostics._vectors import norms

REFERENCE_BATCH = 128


def reference_norms(last_gradient: Tensor) -> Tensor:
    return norms(last_gradient) / REFERENCE_BATCH
