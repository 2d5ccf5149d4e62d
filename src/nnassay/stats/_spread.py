"""The variance of a mean that has several sources of noise, and its degrees of freedom.

The sources' variances add, with Satterthwaite's degrees of freedom. Where units are crossed, that
counts the noise of single cells once for each unit. The quasi-F statistic takes the overlap out,
and pays in degrees of freedom. Whichever gives the narrower interval is used.
"""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import special

from nnassay.stats._design import DRAW, Sample, Source
from nnassay.stats._estimate import TAIL

# Where the variance of 2 or 3 seeds comes out low by chance, Satterthwaite's rule also gives them
# too little say in the degrees of freedom: beside many items, coverage falls to 87% and 92%.
# These weights bring it to about 93.5% at the worst ratio of variances, as 4 seeds have it.
_WEIGHT_AT_FREEDOM = {1: 8.0, 2: 1.7}


class Spread(NamedTuple):
    """A variance, or one term of it, with its degrees of freedom."""

    variance: float
    df: float

    @property
    def reach(self) -> float:
        """Half the width of the 95% interval."""
        return float(special.stdtrit(self.df, 1 - TAIL)) * math.sqrt(self.variance)


def added(noise: list[Source]) -> Spread:
    """The sum of the sources' variances."""
    return _total(noise, [])


def without_overlap(noise: list[Source], arms: list[Sample]) -> Spread | None:
    """The quasi-F form. None unless the units form a full grid, and it narrows the interval."""
    overlap, whole = _interactions(noise, arms), added(noise)
    if not overlap or whole.variance + sum(term.variance for term in overlap) <= 0:
        return None
    net = _total(noise, overlap)
    # Below one degree of freedom, the variance is a small difference of large terms.
    return net if net.df >= 1 and net.reach < whole.reach else None


def _total(noise: list[Source], overlap: list[Spread]) -> Spread:
    terms = [Spread(source.variance, source.df) for source in noise]
    df = _satterthwaite(terms + overlap)
    if len({source.unit for source in noise}) > 1:
        weighted = [Spread(each * _WEIGHT_AT_FREEDOM.get(int(d), 1), d) for each, d in terms]
        df = min(df, _satterthwaite(weighted + overlap))
    return Spread(sum(term.variance for term in terms + overlap), df)


def _satterthwaite(terms: list[Spread]) -> float:
    total = sum(term.variance for term in terms)
    return 1 / sum((term.variance / total) ** 2 / term.df for term in terms)


def _interactions(noise: list[Source], arms: list[Sample]) -> list[Spread]:
    """Each interaction's mean square over the number of cells, signed as it enters the variance."""
    crossed = [source for source in noise if source.unit != DRAW]
    units = [source.unit for source in crossed]
    if len(units) < 2 or len(set(units)) < len(units):
        return []
    grids = [grid for arm in arms if (grid := arm.grid(units)) is not None]
    if len(grids) < len(arms):
        return []
    cells, axes = grids[0] - sum(grids[1:]), range(len(units))
    terms = []
    for own in (each for size in axes[1:] for each in combinations(axes, size + 1)):
        effects = cells.mean(axis=tuple(set(axes) - set(own)), keepdims=True)
        for axis in own:
            effects = effects - effects.mean(axis=axis, keepdims=True)
        square = float((effects**2).mean())
        for axis in own:
            if crossed[axis].groups is not None:
                clustered = crossed[axis].variances(np.moveaxis(effects, axis, -1))
                square = float(clustered.mean()) * (cells.shape[axis] - 1)
        variance = square / math.prod(cells.shape[axis] - 1 for axis in own)
        df = math.prod(crossed[axis].df for axis in own)
        terms.append(Spread(-((-1) ** len(own)) * variance, df))
    return terms
