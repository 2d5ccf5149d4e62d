"""How well predictions p agree with the truth y, with intervals by resampling clusters in cells.

Each measure is a statistic of sums. Resampling a cluster only changes how often its sums are
counted, so each cluster is summed once, and no row is touched again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from nnassay.stats._design import Floats
from nnassay.stats._estimate import TAIL, Estimate, Student

Scale = Literal["linear", "log", "fisher"]

_SCALES: dict[Scale, tuple[Callable[[Floats], Floats], Callable[[float], float], str]] = {
    "linear": (lambda value: value, float, ""),
    "log": (np.log, lambda value: math.exp(min(value, 700)), ", on the log scale"),
    "fisher": (np.arctanh, math.tanh, ", on Fisher's z"),
}
# What is left of a sum of squares once a constant's mean is taken out is rounding, not spread.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Statistic:
    """`of(Σ_cells per_cell(Σ_rows terms))`. The terms lie along the first axis throughout.

    Attributes:
        terms: Of shape (terms, rows).
        scale: On which the statistic is nearest to normal.
    """

    terms: Floats
    of: Callable[[Floats], Floats]
    scale: Scale = "linear"
    per_cell: Callable[[Floats], Floats] = lambda sums: sums

    def unscaled(self, value: float) -> float:
        return _SCALES[self.scale][1](value)


class Clusters:
    """Which cell each row lies in, and which cluster of that cell.

    Args:
        cells: A code for each row's cell, from 0 without gaps.
        labels: A code for each row's cluster. Equal codes in two cells are two clusters.
        unit: What a cluster is.

    Attributes:
        sizes: How many clusters each cell has.
    """

    def __init__(self, cells: NDArray[np.intp], labels: NDArray[np.intp], unit: str) -> None:
        span = labels.max() + 1
        keys, self._of_row = np.unique(cells * span + labels, return_inverse=True)
        self._cell = keys // span
        self.sizes = np.bincount(self._cell)
        self.unit = unit
        self._edges = np.append(0, self.sizes.cumsum())
        self._counts: dict[tuple[int, int], list[Floats]] = {}

    def __len__(self) -> int:
        return len(self._cell)

    @np.errstate(all="ignore")
    def value(self, statistic: Statistic) -> float:
        """The statistic of all rows; NaN where it is undefined."""
        return float(statistic.of(statistic.per_cell(self._sums(statistic)[1]).sum(axis=1)))

    @np.errstate(all="ignore")
    def jackknife(self, statistic: Statistic) -> Estimate:
        """The stratified jackknife, on the statistic's scale, with Satterthwaite's freedom.

        Each replicate leaves one cluster out, and weights the rest of its cell by m/(m - 1). A
        cell of m clusters adds (m - 1)/m times its replicates' sum of squares to the variance.
        """
        scaled, _, on_scale = _SCALES[statistic.scale]
        clusters, cells = self._sums(statistic)
        parts, m, cell = statistic.per_cell(cells), self.sizes, self._cell
        total = parts.sum(axis=1, keepdims=True)
        rest = (cells[:, cell] - clusters) * (m / (m - 1))[cell]
        replicates = scaled(statistic.of(total - parts[:, cell] + statistic.per_cell(rest)))
        centred = replicates - (np.bincount(cell, replicates) / m)[cell]
        variances = np.bincount(cell, centred**2) * (m - 1) / m
        value, variance = float(scaled(statistic.of(total))[0]), float(variances.sum())
        if not math.isfinite(variance):
            why = f"no interval, as the figure rests on one {self.unit} or lies at its limit"
            return Estimate(value, len(self), self.unit, why)
        if math.sqrt(variance) <= 1e-12 * (abs(value) if statistic.scale == "linear" else 1):
            why = f"no interval, as every {self.unit} gives the same value"
            return Estimate(value, len(self), self.unit, why)
        df = float(1 / ((variances / variance) ** 2 / (m - 1)).sum())
        method = f"stratified jackknife over {self.unit}s{on_scale}"
        return Estimate(value, len(self), self.unit, method, lambda _: variance, Student(df))

    @np.errstate(all="ignore")
    def bootstrap(self, statistic: Statistic, samples: int, seed: int) -> tuple[float, float, int]:
        """The percentile interval from resampling each cell's clusters.

        Returns:
            Its ends, and in how many resamples the statistic was defined.
        """
        clusters = self._sums(statistic)[0]
        cells = zip(pairwise(self._edges), self._resampled(samples, seed), strict=True)
        totals = sum(statistic.per_cell(clusters[:, a:b] @ counts) for (a, b), counts in cells)
        values = statistic.of(np.asarray(totals))
        values = values[np.isfinite(values)]
        low, high = np.quantile(values, [TAIL, 1 - TAIL]) if len(values) else (np.nan, np.nan)
        return float(low), float(high), len(values)

    def _sums(self, statistic: Statistic) -> tuple[Floats, Floats]:
        """The terms' sums over each cluster, and over each cell."""
        clusters = np.array([np.bincount(self._of_row, term) for term in statistic.terms], float)
        return clusters, np.add.reduceat(clusters, self._edges[:-1], axis=1)

    def _resampled(self, samples: int, seed: int) -> list[Floats]:
        """For each cell, how often each cluster is drawn in each resample."""
        if (samples, seed) not in self._counts:
            rng, column = np.random.default_rng(seed), np.arange(samples)
            places = (rng.integers(m, size=(m, samples)) * samples + column for m in self.sizes)
            self._counts[samples, seed] = [
                np.bincount(each.ravel(), minlength=each.size).reshape(each.shape).astype(float)
                for each in places
            ]
        return self._counts[samples, seed]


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
