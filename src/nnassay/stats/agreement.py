"""How well predictions p agree with the truth y, as statistics of sums."""

import numpy as np

from nnassay.stats._clusters import Floats, Scale, Statistic

# What is left of a sum of squares once a constant's mean is taken out is rounding, not spread.
_ROUNDING = 1e-12


def mean(y: Floats) -> Statistic:
    """Σy / n."""
    return _ratio(y, np.ones(len(y)), "linear")


def mae(p: Floats, y: Floats) -> Statistic:
    """Σ|p - y| / n."""
    return _ratio(np.abs(p - y), np.ones(len(y)), "log")


def relative_mae(p: Floats, y: Floats) -> Statistic:
    """Σ|p - y| / |Σy|."""
    return _ratio(np.abs(p - y), y, "log")


def mae_ratio(p: Floats, y: Floats, baseline: Floats) -> Statistic:
    """Σ|p - y| / Σ|baseline - y|."""
    return _ratio(np.abs(p - y), np.abs(baseline - y), "log")


def correlation(p: Floats, y: Floats) -> Statistic:
    """Pearson's r over all rows."""
    return Statistic(_moments(p, y), lambda sums: _pearson(_centred(sums)), "fisher")


def within_correlation(p: Floats, y: Floats) -> Statistic:
    """Pearson's r once each cell's means are taken out of p and y."""
    return Statistic(_moments(p, y), _pearson, "fisher", per_cell=_centred)


def _ratio(above: Floats, below: Floats, scale: Scale) -> Statistic:
    return Statistic(np.stack([above, below]), lambda sums: sums[0] / np.abs(sums[1]), scale)


def _moments(p: Floats, y: Floats) -> Floats:
    # Shifted and scaled, so that sums of squares neither cancel nor overflow.
    p, y = ((v - np.median(v)) / (np.ptp(v) or 1) for v in (p, y))
    return np.stack([np.ones(len(y)), p, y, p * p, y * y, p * y])


def _centred(sums: Floats) -> Floats:
    n, p, y, pp, yy, py = sums
    spreads = [(squares - total * total / n, squares) for total, squares in ((p, pp), (y, yy))]
    return np.stack([*(s * (s > _ROUNDING * squares) for s, squares in spreads), py - p * y / n])


def _pearson(centred: Floats) -> Floats:
    pp, yy, py = centred
    r = np.where(pp * yy > 0, py / np.sqrt(pp * yy), np.nan)
    return np.where(np.abs(r) > 1 - _ROUNDING, np.sign(r), r)
