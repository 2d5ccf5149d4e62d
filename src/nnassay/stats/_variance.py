"""The variance of a mean: over several sources of noise, and for rates.

The sources' variances add, with Satterthwaite's degrees of freedom. Where units are crossed, that
counts the noise of single cells once for each unit. The quasi-F statistic takes the overlap out,
and pays in degrees of freedom. Whichever gives the narrower interval is used.

A rate's variance is a function of its true value, and on yes/no outcomes gives the textbook score
interval. Outcomes that are means over seeds, draws or repeats vary less than yes/no ones, so
Wilson's and Tango's start from the variance that was seen, and add what the model gains on the way
to the value under test. Where the model loses variance, they lose it in proportion.
"""

import math
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import special

from nnassay.stats._design import DRAW, Floats, NoiseSource, Sample
from nnassay.stats._estimate import TAIL, Student, VarianceTerm

Variance = Callable[[float], float]

# Where the variance of 2 or 3 seeds comes out low by chance, Satterthwaite's rule also gives them
# too little say in the degrees of freedom: beside many items, coverage falls to 87% and 92%.
# Cochran and Cox's rule mends that. The first edition of the rules weighted those variances.
_FEW_DF = 3
_FIRST_EDITION_WEIGHTS = {1: 8.0, 2: 1.7}

# The least of 1, 1.25, 1.5 and 2 at which 5 seeds with Beta(4.5, 0.5) rates gave at most 5% false
# support, in 100,000 simulated tables. Higher powers cost over 5 points of power.
_SKEW = 1.25


class Spread(NamedTuple):
    """A variance and its reference distribution.

    Attributes:
        net: Whether the overlap of crossed units was taken out.
    """

    variance: float
    student: Student
    net: bool = False

    @property
    def reach(self) -> float:
        """Half the width of the 95% interval."""
        return self.student.critical() * math.sqrt(self.variance)


def combined(terms: Sequence[VarianceTerm], *, first_edition: bool = False) -> Spread:
    """The variance of an estimate that has these terms."""
    main = [term for term in terms if term.n]
    total = sum(term.variance for term in main)
    several = len({term.units for term in main}) > 1
    if several and not first_edition and any(term.df < _FEW_DF for term in main):
        parts = tuple((term.variance / total, term.df) for term in main)
        return Spread(total, Student(_satterthwaite(main), parts))

    def spread(own: Sequence[VarianceTerm]) -> Spread:
        df = _satterthwaite(own)
        if several and first_edition:
            df = min(df, _satterthwaite([_weighted(term) if term.n else term for term in own]))
        return Spread(sum(term.variance for term in own), Student(df), len(own) > len(main))

    whole = spread(main)
    if len(terms) == len(main) or sum(term.variance for term in terms) <= 0:
        return whole
    net = spread(terms)
    # Below one degree of freedom, the variance is a small difference of large terms.
    return net if net.student.df >= 1 and net.reach < whole.reach else whole


def _satterthwaite(terms: Sequence[VarianceTerm]) -> float:
    total = sum(term.variance for term in terms)
    inverse = sum((term.variance / total) ** 2 / term.df for term in terms)
    return 1 / inverse if inverse else math.inf


def _weighted(term: VarianceTerm) -> VarianceTerm:
    return term._replace(variance=term.variance * _FIRST_EDITION_WEIGHTS.get(int(term.df), 1))


def interactions(noise: list[NoiseSource], arms: Sequence[Sample]) -> list[VarianceTerm]:
    """Each interaction's mean square over the number of cells, signed as it enters the variance.

    There are none unless the units form a full grid.
    """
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
                moves = crossed[axis].cr2(np.moveaxis(effects, axis, -1))
                square = float((moves**2).sum(axis=1).mean()) * (cells.shape[axis] - 1)
        variance = square / math.prod(cells.shape[axis] - 1 for axis in own)
        df = math.prod(crossed[axis].df for axis in own)
        names = tuple(crossed[axis].name for axis in own)
        terms.append(VarianceTerm(names, -((-1) ** len(own)) * variance, df))
    return terms


def wilson(outcomes: Floats) -> Variance:
    """`p(1 - p) / n`."""
    return _from_seen(outcomes, lambda rate: rate * (1 - rate))


def over_seeds(rate: float, variance: float) -> Variance:
    """In proportion to `p(1 - p)`, from the variance seen, and somewhat faster where that grows.

    Near 0 or 1, seeds' rates are skewed. A few seeds often miss the rare bad one, and then show
    both too good a mean and too small a spread.
    """

    def at(truth: float) -> float:
        ratio = truth * (1 - truth) / (rate * (1 - rate))
        return variance * max(ratio, ratio**_SKEW)

    return at


def tango(differences: Floats) -> Variance:
    """`paired_spread / n`."""
    wins = float(differences.clip(min=0).mean())
    losses = float((-differences).clip(min=0).mean())
    return _from_seen(differences, lambda lead: paired_spread(wins, losses, lead))


def paired_spread(wins: float, losses: float, lead: float) -> float:
    """`2q + d(1 - d)`, with `q` the likeliest rate of losses when wins lead by `d`."""
    b = (2 - wins + losses) * lead - wins - losses
    q = (math.sqrt(max(b * b + 8 * losses * lead * (1 - lead), 0)) - b) / 4
    return 2 * q + lead * (1 - lead)


def newcombe(first: Floats, second: Floats) -> Variance:
    """For unpaired rates: each arm's variance at the end of its Wilson interval that matters."""
    z = float(special.ndtri(1 - TAIL))

    def reach(outcomes: Floats, side: int) -> float:
        rate, n = float(outcomes.mean()), len(outcomes)
        half = z * math.sqrt(rate * (1 - rate) / n + (z / n) ** 2 / 4)
        return (rate + z * z / (2 * n) + side * half) / (1 + z * z / n) - rate

    seen = float(first.mean() - second.mean())
    below, above = ((reach(first, s) ** 2 + reach(second, -s) ** 2) / z**2 for s in (-1, 1))
    return lambda truth: below if truth < seen else above


def _from_seen(values: Floats, spread: Variance) -> Variance:
    seen, modelled = float(values.var()), spread(float(values.mean()))
    share = seen / modelled if modelled > 0 else 1.0

    def variance(truth: float) -> float:
        change = spread(truth) - modelled
        return max(seen + (change if change > 0 else share * change), 0) / len(values)

    return variance
