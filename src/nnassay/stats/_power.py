"""The power of a study like a pilot, and the size that it needs.

Yes/no items get the normal approximation of their score test, which for paired items and a margin
of 0 is Connor's (1987) formula. All else gets the noncentral t. The pilot's spread is taken as
the truth.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from scipy import optimize, special

from nnassay.stats._estimate import TAIL, Estimate, Term
from nnassay.stats._variance import combined, paired_spread

POWER = 0.8
_MOST = 1e9


@dataclass(frozen=True)
class Study:
    """A fresh run of the pilot's design.

    Attributes:
        truth: The true value to plan for.
        bars: The run succeeds if it shows the truth to lie on its side of each.
        tail: The level of each one-sided test.
    """

    pilot: Estimate
    truth: float
    bars: tuple[float, ...]
    tail: float = TAIL

    @cached_property
    def sizes(self) -> dict[str, int]:
        """How many the pilot has of each unit that adds noise."""
        found: dict[str, int] = {}
        for term in self._terms:
            if term.n:
                found[term.units[0]] = max(int(term.n), found.get(term.units[0], 0))
        return found

    def power(self, unit: str, n: float) -> float:
        """The chance of success with `n` of this unit, and the others as in the pilot."""
        is_score = self.pilot.limits and self.pilot.student.df == math.inf
        one_sided = self._of_score_test if is_score else self._of_t_test
        return max(1 - sum(1 - one_sided(bar, unit, n) for bar in self.bars), 0)

    def size(self, unit: str) -> int | None:
        """The least number of this unit with 80% power; None if the other units' noise bars it."""

        def excess(log_n: float) -> float:
            return self.power(unit, math.exp(log_n)) - POWER

        ends = math.log(2), math.log(_MOST)
        if excess(ends[1]) < 0:
            return None
        if excess(ends[0]) >= 0:
            return 2
        n = round(math.exp(optimize.brentq(excess, *ends, xtol=1e-5)))
        return n if self.power(unit, n) >= POWER else n + 1

    @cached_property
    def _terms(self) -> list[Term]:
        pilot = self.pilot
        variance = pilot.variance(pilot.value)
        if not any(term.variance for term in pilot.terms):
            return [Term((pilot.unit,), variance, pilot.student.df, pilot.n)]
        # A rate's interval may have been widened to that of its items.
        floor = max(variance / sum(term.variance for term in pilot.terms if term.n), 1)
        return [term._replace(variance=term.variance * floor) for term in pilot.terms]

    def _of_score_test(self, bar: float, unit: str, n: float) -> float:
        pilot, distance = self.pilot, abs(self.truth - bar)
        if pilot.discordant:
            share = max(sum(pilot.discordant) / pilot.n, abs(self.truth))
            wins, losses = (share + self.truth) / 2, (share - self.truth) / 2
            at_bar = paired_spread(wins, losses, min(max(bar, -1), 1))
            at_truth = share - self.truth**2
        else:
            at_bar = pilot.variance(pilot.value + bar - self.truth) * pilot.n
            at_truth = pilot.variance(pilot.value) * pilot.n
        reach = pilot.student.critical(self.tail) * math.sqrt(max(at_bar, 0) / n)
        return float(special.ndtr((distance - reach) / math.sqrt(max(at_truth, 1e-300) / n)))

    def _of_t_test(self, bar: float, unit: str, n: float) -> float:
        terms = self._resized(unit, n)
        tested = combined(terms)
        true = max(sum(term.variance for term in terms), *(term.variance for term in terms))
        lead = abs(self.truth - bar) / math.sqrt(true)
        reach = tested.student.critical(self.tail) * math.sqrt(tested.variance / true)
        missed = float(special.nctdtr(min(tested.student.df, 1e6), lead, reach))
        # SciPy gives NaN far out in the tails.
        return 1 - missed if missed == missed else float(special.ndtr(lead - reach))

    def _resized(self, unit: str, n: float) -> list[Term]:
        """The terms to expect. A crossed unit's mean holds cells' noise, which shrinks too."""
        growth = n / self.sizes[unit]
        freedom = (n - 1) / (self.sizes[unit] - 1)
        terms = []
        for term in self._terms:
            if unit in term.units:
                df = max(term.df * freedom, 1)
                terms.append(Term(term.units, term.variance / growth, df, term.n * growth))
            elif term.n:
                pair = {unit, *term.units}
                cells = -sum(each.variance for each in self._terms if set(each.units) == pair)
                terms.append(term._replace(variance=max(term.variance - cells, 0) + cells / growth))
            else:
                terms.append(term)
        return terms
