"""An estimate whose interval and test come from one statistic, and so never disagree."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from scipy import optimize, special

TAIL = 0.025
"""Each tail of a 95% interval, and so the level of every one-sided test."""


@dataclass(frozen=True)
class Estimate:
    """A value, and the means to test it: `(value - h) / sqrt(variance_at(h))` follows t(df).

    Attributes:
        n: How many of `unit` there are, where `unit` is the largest source of noise.
        variance_at: The estimate's variance if the truth were `h`. It is constant for a t
            interval, and moves with `h` for a score interval. None: there is no interval, and
            `method` says why.
        limits: The range of a rate, or of a difference of rates.
        unanimous: Every unit gives this very value. There is no interval, and the sign test serves.
    """

    value: float
    n: int
    unit: str
    method: str
    variance_at: Callable[[float], float] | None = None
    df: float = math.inf
    limits: tuple[float, float] | None = None
    unanimous: bool = False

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
        critical = float(special.stdtrit(self.df, 1 - TAIL))
        if self.limits is None:
            half = critical * math.sqrt(self.variance_at(self.value))
            return self.value - half, self.value + half

        def edge(limit: float) -> float:
            if abs(self._t(limit)) <= critical:
                return limit
            return float(optimize.brentq(lambda h: abs(self._t(h)) - critical, self.value, limit))

        return edge(self.limits[0]), edge(self.limits[1])

    def _p(self, bar: float, side: int) -> float:
        if self.variance_at is not None:
            return float(special.stdtr(self.df, -side * self._t(bar)))
        return 0.5**self.n if self.unanimous and side * (self.value - bar) > 0 else 1.0

    def _t(self, truth: float) -> float:
        assert self.variance_at is not None
        inside = min(max(truth, self.limits[0]), self.limits[1]) if self.limits else truth
        return (self.value - truth) / math.sqrt(max(self.variance_at(inside), 1e-300))
