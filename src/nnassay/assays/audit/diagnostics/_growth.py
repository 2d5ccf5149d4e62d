"""Growth of the residual stream: the largest of median‖h_{l+1}‖ / median‖h_l‖ over the blocks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nnassay.assays.audit.diagnostics._vectors import norms


def state_norms(states: Sequence[Tensor]) -> Tensor:
    """Of shape (examples, states)."""
    return torch.stack([norms(state) for state in states], dim=1)


def growth(lengths: Tensor) -> float:
    medians = lengths.quantile(0.5, dim=0)
    return float((medians[1:] / medians[:-1]).max())
