"""Equal harm: finds the strength at which each of many edits does a given harm.

A random vector of the same norm does far less harm than a fitted one, and a large enough vector of
any kind moves a score by wrecking the model. So arms are compared at equal harm, not equal norm.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MOST_STEPS = 24
_LONGEST_STEP = math.log(8)
_FURTHEST = math.log(1e4)


class Scaled(NamedTuple):
    """A strength, and the log of the ratio of its harm to the budget."""

    strength: float
    miss: float


def to_budget(
    harm: Callable[[list[int], list[float]], NDArray[np.float64]],
    starts: Sequence[float],
    budgets: Sequence[float],
    tolerance: float,
) -> list[Scaled]:
    """For each of several vectors, the strength whose measured harm was nearest to its budget.

    Args:
        harm: The harm of the vectors with these indices, at these strengths. They share a call.
        tolerance: The miss at which a vector is done.
    """
    searches = [_Bracket(math.log(start)) for start in starts]
    going = {i: search.start for i, search in enumerate(searches)}
    for _ in range(_MOST_STEPS):
        if not going:
            break
        found = harm(list(going), [math.exp(at) for at in going.values()])
        for (i, at), value in zip(list(going.items()), found, strict=True):
            # Logits that are NaN come of too great a strength.
            miss = 50.0 if math.isnan(value) else math.log(max(value / budgets[i], 1e-20))
            going[i] = searches[i].after(at, miss)
            if abs(miss) <= tolerance or abs(going[i] - searches[i].start) > _FURTHEST:
                del going[i]
    best = (min(each.seen, key=lambda point: abs(point[1])) for each in searches)
    return [Scaled(math.exp(at), miss) for at, miss in best]


@dataclass
class _Bracket:
    """Closes in on a miss of 0, along the log of the strength.

    Harm grows as the square of a small strength, and then in no way that a formula could tell. So
    the secant only proposes a step, and bisection takes over wherever that would leave the bracket
    or has been slow.
    """

    start: float
    low: float = -math.inf
    high: float = math.inf
    seen: list[tuple[float, float]] = field(default_factory=list)

    def after(self, at: float, miss: float) -> float:
        """Where to measure next."""
        self.low, self.high = (at, self.high) if miss < 0 else (self.low, at)
        slope, slow = 2.0, False
        if self.seen and at != self.seen[-1][0]:
            before, missed = self.seen[-1]
            slope, slow = max((miss - missed) / (at - before), 0.1), abs(miss) > abs(missed) / 2
        self.seen.append((at, miss))
        proposed = at + min(max(-miss / slope, -_LONGEST_STEP), _LONGEST_STEP)
        if math.isfinite(self.high - self.low) and (slow or not self.low < proposed < self.high):
            return (self.low + self.high) / 2
        return proposed
