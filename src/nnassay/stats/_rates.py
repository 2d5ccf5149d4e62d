"""The variance of a rate, or of a difference of rates, as a function of its true value.

On yes/no outcomes each function gives the textbook score interval. Outcomes that are means
over seeds or draws vary less than yes/no ones, so Wilson's and Tango's start from the variance
that was seen, and add what the model gains on the way to the value under test. Where the
model loses variance, they lose it in proportion.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import special

from nnassay.stats._estimate import TAIL

Variance = Callable[[float], float]

# The least of 1, 1.25, 1.5 and 2 at which 5 seeds with Beta(4.5, 0.5) rates gave at most 5% false
# support, in 100,000 simulated tables. Higher powers cost over 5 points of power.
_SKEW = 1.25


def wilson(outcomes: NDArray[np.float64]) -> Variance:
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


def tango(differences: NDArray[np.float64]) -> Variance:
    """`(2q + d(1 - d)) / n`, with `q` the likeliest rate of losses when wins lead by `d`."""
    wins = float(differences.clip(min=0).mean())
    losses = float((-differences).clip(min=0).mean())

    def spread(lead: float) -> float:
        b = (2 - wins + losses) * lead - wins - losses
        q = (math.sqrt(max(b * b + 8 * losses * lead * (1 - lead), 0)) - b) / 4
        return 2 * q + lead * (1 - lead)

    return _from_seen(differences, spread)


def newcombe(first: NDArray[np.float64], second: NDArray[np.float64]) -> Variance:
    """For unpaired rates: each arm's variance at the end of its Wilson interval that matters."""
    z = float(special.ndtri(1 - TAIL))

    def reach(outcomes: NDArray[np.float64], side: int) -> float:
        rate, n = float(outcomes.mean()), len(outcomes)
        half = z * math.sqrt(rate * (1 - rate) / n + (z / n) ** 2 / 4)
        return (rate + z * z / (2 * n) + side * half) / (1 + z * z / n) - rate

    seen = float(first.mean() - second.mean())
    below, above = ((reach(first, s) ** 2 + reach(second, -s) ** 2) / z**2 for s in (-1, 1))
    return lambda truth: below if truth < seen else above


def _from_seen(values: NDArray[np.float64], spread: Variance) -> Variance:
    seen, modelled = float(values.var()), spread(float(values.mean()))
    share = seen / modelled if modelled > 0 else 1.0

    def variance(truth: float) -> float:
        change = spread(truth) - modelled
        return max(seen + (change if change > 0 else share * change), 0) / len(values)

    return variance
