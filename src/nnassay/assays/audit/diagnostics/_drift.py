"""Drift: the mean cosine between the mean gradients of different batches, at the middle state.

A gradient that points one way whatever the batch holds tells little about the examples.
"""

from torch import Tensor

from nnassay.assays.audit.diagnostics._vectors import directions


def drift(batch_gradients: Tensor) -> Tensor:
    """Each batch's jackknife pseudo-value.

    Their mean is the mean over all pairs. Pairs share batches, so an interval over the plain
    cosines would be too narrow.
    """
    count, units = len(batch_gradients), directions(batch_gradients)
    with_others = (units @ units.T).fill_diagonal_(0).sum(dim=1)
    over_all = with_others.sum() / (count * (count - 1))
    without = (with_others.sum() - 2 * with_others) / ((count - 1) * (count - 2))
    return count * over_all - (count - 1) * without
