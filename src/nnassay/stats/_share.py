"""The share of one arm's gain that another arm recovers."""

import numpy as np

from nnassay.stats._design import Sample, UnpairedError
from nnassay.stats._estimate import TAIL
from nnassay.stats._means import difference

_RESAMPLES = 4000


def share_of_gain(
    arm: Sample, reference: Sample, baseline: Sample, unit: str
) -> tuple[float, float, float] | None:
    """`(arm - baseline) / (reference - baseline)` and its 95% interval, by cluster bootstrap.

    Returns:
        The share, low and high. None when the reference's gain is not shown to be above zero,
        since the ratio then has no finite interval.
    """
    whole = difference(reference, baseline)
    if whole.p_above(0) > TAIL:
        return None
    means = [sample.means[unit] for sample in (arm, reference, baseline)]
    if not all(
        np.array_equal(each.labels(unit), arm.labels(unit)) for each in (reference, baseline)
    ):
        raise UnpairedError(f"they hold different {unit}s")
    gains = np.stack([means[0] - means[2], means[1] - means[2]], axis=1)
    if (groups := arm.groups(unit)) is not None:
        gains = np.stack([np.bincount(groups, column) for column in gains.T], axis=1)
    distinct, counts = np.unique(gains, axis=0, return_counts=True)
    weights = np.random.default_rng(0).multinomial(len(gains), counts / len(gains), _RESAMPLES)
    sums = weights @ distinct
    sums = sums[sums[:, 1] > 0]
    low, high = np.quantile(sums[:, 0] / sums[:, 1], [TAIL, 1 - TAIL])
    part = difference(arm, baseline)
    if low == high and part.variance_at is not None:
        # Resampling units that all agree shows no spread; the gain's own interval does.
        low, high = np.array(part.interval) / whole.value
    return part.value / whole.value, float(low), float(high)
