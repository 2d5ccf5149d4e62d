"""The power of a study like a pilot, and the size that it needs.

Yes/no items get the normal approximation of their score test, which for paired items and a margin
of 0 is Connor's (1987) formula. All else gets the noncentral t. The pilot's spread is taken as
the truth, unless the analysis is cautious.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import optimize, special

from nnassay.stats._design import Floats
from nnassay.stats._estimate import TAIL, Estimate, VarianceTerm
from nnassay.stats._variance import combined, paired_spread

POWER = 0.8
_MOST = 1e9
_QUANTILES = (np.arange(50) + 0.5) / 50


@dataclass(frozen=True)
class PowerAnalysis:
    """The power of a fresh run of the pilot's design, at any size.

    Attributes:
        truth: The true value to plan for.
        bars: The run succeeds if it shows the truth to lie on its side of each.
        tail: The level of each one-sided test.
        cautious: Whether a t test's power is averaged over the variances that the pilot's could
            have come from, by its chi-squared distribution.
    """

    pilot: Estimate
    truth: float
    bars: tuple[float, ...]
    tail: float = TAIL
    cautious: bool = False

    @cached_property
    def sizes(self) -> dict[str, int]:
        """How many the pilot has of each unit that adds noise."""
        found: dict[str, int] = {}
        for term in self._terms:
            if term.n:
                found[term.units[0]] = max(int(term.n), found.get(term.units[0], 0))
        return found

    def power(self, **sizes: float) -> float:
        """The chance of success with so many of these units, and of the others as in the pilot."""
        is_score = self.pilot.limits and self.pilot.student.df == math.inf
        one_sided = self._of_score_test if is_score else self._of_t_test
        return max(1 - sum(1 - one_sided(bar, sizes) for bar in self.bars), 0)

    def size(self, unit: str) -> int | None:
        """The least number of this unit with 80% power; None if the other units' noise bars it."""

        def suffices(n: int) -> bool:
            return n >= 2 and self.power(**{unit: n}) >= POWER

        # The normal approximation is seldom more than a few short, so the search starts there.
        distance = min(abs(self.truth - bar) for bar in self.bars)
        reach = float(special.ndtri(POWER) - special.ndtri(self.tail))
        spread = reach**2 * self.pilot.variance(self.pilot.value) * self.sizes[unit]
        low = int(min(spread / max(distance * distance, 1e-300), _MOST))
        high, step = low + 2, 2
        while not suffices(high):
            if high >= _MOST:
                return None
            low, high, step = high, high + step, step * 8
        return bisect_left(range(high), True, 0 if suffices(low) else low + 1, key=suffices)

    def together(self) -> dict[str, int]:
        """The sizes with 80% power, when all units grow by one factor. Empty if there are none."""

        def grown(factor: float) -> dict[str, float]:
            return {unit: n * factor for unit, n in self.sizes.items()}

        factor = _least(lambda factor: self.power(**grown(factor)), 2 / min(self.sizes.values()))
        return {unit: math.ceil(n) for unit, n in grown(factor).items()} if factor else {}

    @cached_property
    def _terms(self) -> list[VarianceTerm]:
        pilot = self.pilot
        variance = pilot.variance(pilot.value)
        if not any(term.variance for term in pilot.terms):
            return [VarianceTerm((pilot.unit,), variance, pilot.student.df, pilot.n)]
        # A rate's interval may have been widened to that of its items.
        floor = max(variance / sum(term.variance for term in pilot.terms if term.n), 1)
        return [term._replace(variance=term.variance * floor) for term in pilot.terms]

    def _of_score_test(self, bar: float, sizes: dict[str, float]) -> float:
        pilot, distance = self.pilot, abs(self.truth - bar)
        n = pilot.n * math.prod(size / self.sizes[unit] for unit, size in sizes.items())
        if pilot.discordant and pilot.unit != "cluster":
            share = max(sum(pilot.discordant) / pilot.n, abs(self.truth))
            wins, losses = (share + self.truth) / 2, (share - self.truth) / 2
            at_bar = paired_spread(wins, losses, min(max(bar, -1), 1))
            at_truth = share - self.truth**2
        else:
            at_bar = pilot.variance(pilot.value + bar - self.truth) * pilot.n
            at_truth = pilot.variance(pilot.value) * pilot.n
        reach = pilot.student.critical(self.tail) * math.sqrt(max(at_bar, 0) / n)
        return float(special.ndtr((distance - reach) / math.sqrt(max(at_truth, 1e-300) / n)))

    def _of_t_test(self, bar: float, sizes: dict[str, float]) -> float:
        terms = self._terms
        for unit, n in sizes.items():
            terms = _resized(terms, unit, self.sizes[unit], n)
        tested = combined(terms)
        true = max(sum(term.variance for term in terms), *(term.variance for term in terms))
        lead = abs(self.truth - bar) / math.sqrt(true)
        reach = tested.student.critical(self.tail) * math.sqrt(tested.variance / true)
        df = min(tested.student.df, 1e6)
        leads = lead * self._spreads
        # The upper tail of the noncentral t. SciPy gives NaN far out in it.
        missed = special.nctdtr(df, leads, reach)
        return float(np.where(np.isnan(missed), special.ndtr(leads - reach), 1 - missed).mean())

    @cached_property
    def _spreads(self) -> Floats:
        """The pilot's spread over each true one that the power is averaged over."""
        known = min(self.pilot.student.df, 1e6)
        return np.sqrt(special.chdtri(known, _QUANTILES) / known) if self.cautious else np.ones(1)


def _resized(terms: list[VarianceTerm], unit: str, had: int, n: float) -> list[VarianceTerm]:
    """The terms to expect. A crossed unit's mean holds cells' noise, which shrinks too."""
    growth, freedom = n / had, (n - 1) / (had - 1)
    found = []
    for term in terms:
        if unit in term.units:
            df = max(term.df * freedom, 1)
            found.append(VarianceTerm(term.units, term.variance / growth, df, term.n * growth))
        elif term.n:
            cells = -sum(each.variance for each in terms if set(each.units) == {unit, *term.units})
            found.append(term._replace(variance=max(term.variance - cells, 0) + cells / growth))
        else:
            found.append(term)
    return found


def _least(power: Callable[[float], float], start: float) -> float | None:
    """The least size from `start` at which the power is 80%."""

    def excess(log_size: float) -> float:
        return power(math.exp(log_size)) - POWER

    ends = math.log(start), math.log(_MOST)
    if excess(ends[1]) < 0:
        return None
    return start if excess(ends[0]) >= 0 else math.exp(optimize.brentq(excess, *ends, xtol=1e-6))
