"""An estimate whose interval and test come from one statistic, and so never disagree."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

TAIL = 0.025
"""Each tail of a 95% interval, and so the level of every one-sided test."""

_LEAST_P = 1e-100


class VarianceTerm(NamedTuple):
    """What one unit, or the interaction of several, adds to an estimate's variance.

    Attributes:
        n: How many of the unit there are; 0 for an interaction.
    """

    units: tuple[str, ...]
    variance: float
    df: float
    n: float = 0


@dataclass(frozen=True)
class Student:
    """The distribution that a statistic is held against.

    Attributes:
        parts: For Cochran and Cox's rule, each term's share of the variance and its degrees of
            freedom. The critical value is then the weighted mean of the terms' own.
    """

    df: float = math.inf
    parts: tuple[tuple[float, float], ...] = ()

    def critical(self, tail: float = TAIL) -> float:
        parts = self.parts or ((1, self.df),)
        return -sum(share * float(special.stdtrit(df, tail)) for share, df in parts)

    def tail(self, t: float) -> float:
        """The level at which `t` is the critical value."""
        if not self.parts:
            return float(special.stdtr(self.df, -t))
        if t <= 0:
            return 1 - self.tail(-t) if t else 0.5
        # No term's weighted critical value can exceed the whole.
        bounds = (float(special.stdtr(df, -t / share)) for share, df in self.parts if share)
        least = max(*bounds, _LEAST_P)

        def excess(log_tail: float) -> float:
            return self.critical(math.exp(log_tail)) - t

        ends = math.log(least), math.log(0.5)
        if excess(ends[0]) * excess(ends[1]) >= 0:
            return least
        return math.exp(optimize.brentq(excess, *ends, xtol=1e-9))


@dataclass(frozen=True)
class Estimate:
    """A value, and the means to test it: `(value - h) / sqrt(variance_at(h))` follows `student`.

    Attributes:
        n: How many of `unit` there are, where `unit` is the largest source of noise.
        variance_at: The estimate's variance if the truth were `h`. It is constant for a t
            interval, and moves with `h` for a score interval. None: there is no interval, and
            `method` says why.
        limits: The range of a rate, or of a difference of rates.
        unanimous: Every unit gives this very value. There is no interval, and the sign test serves.
        terms: The variance by its sources, from which a study of another size is planned.
        discordant: For paired yes/no outcomes, how many only the first arm has right, and how
            many only the second.
        skew: The values' skewness, where it is enough to spoil a t interval.
    """

    value: float
    n: int
    unit: str
    method: str
    variance_at: Callable[[float], float] | None = None
    student: Student = Student()
    limits: tuple[float, float] | None = None
    unanimous: bool = False
    terms: tuple[VarianceTerm, ...] = ()
    discordant: tuple[int, int] | None = None
    skew: float | None = None

    def p_above(self, bar: float) -> float:
        """The one-sided p-value for "the truth is above `bar`"."""
        return self._p(bar, 1)

    def p_below(self, bar: float) -> float:
        """The one-sided p-value for "the truth is below `bar`"."""
        return self._p(bar, -1)

    @cached_property
    def interval(self) -> tuple[float, float] | tuple[None, None]:
        """The 95% interval: the values that neither test rejects."""
        if self.variance_at is None:
            return None, None
        critical = self.student.critical()
        if self.limits is None:
            half = critical * math.sqrt(self.variance_at(self.value))
            return self.value - half, self.value + half

        def edge(limit: float) -> float:
            if abs(self._t(limit)) <= critical:
                return limit
            return float(optimize.brentq(lambda h: abs(self._t(h)) - critical, self.value, limit))

        return edge(self.limits[0]), edge(self.limits[1])

    def variance(self, truth: float) -> float:
        """`variance_at` the possible value that is nearest to `truth`."""
        assert self.variance_at is not None
        inside = min(max(truth, self.limits[0]), self.limits[1]) if self.limits else truth
        return max(self.variance_at(inside), 1e-300)

    def _p(self, bar: float, side: int) -> float:
        if self.variance_at is not None:
            t = side * self._t(bar)
            p = self.student.tail(t) if t == t else math.nan
            # A NaN would slip through `max` and `>`.
            return p if p == p else 1.0
        return 0.5**self.n if self.unanimous and side * (self.value - bar) > 0 else 1.0

    def _t(self, truth: float) -> float:
        return (self.value - truth) / math.sqrt(self.variance(truth))


@dataclass(frozen=True, kw_only=True)
class WorstCase(Estimate):
    """An estimate from rows with gaps. Each one-sided test fills the gaps against itself."""

    lowest: Estimate
    highest: Estimate

    def p_above(self, bar: float) -> float:
        return self.lowest.p_above(bar)

    def p_below(self, bar: float) -> float:
        return self.highest.p_below(bar)

    @cached_property
    def interval(self) -> tuple[float, float] | tuple[None, None]:
        lowest, highest = self.lowest, self.highest
        # Where a filling leaves no spread, there is no test on that side, and no interval.
        low, high = lowest.interval[0], highest.interval[1]
        return (None, None) if low is None or high is None else (low, high)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjusted p-values, in the order given."""
    order = np.argsort(p_values, kind="stable")
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(scaled).clip(max=1)
    return adjusted.tolist()


def plural(unit: str) -> str:
    return "strata" if unit == "stratum" else f"{unit}s"
