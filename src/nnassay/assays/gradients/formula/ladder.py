"""Decides one slope from differences at several step sizes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from nnassay.assays.gradients.formula.differences import Quotient

STEPS = (1e-6, 1e-4, 1e-8, 1e-2, 1e-10)
SMOOTH = 1e-3
"""A bend below this share of the slope's size is curvature, or a kink too slight to matter."""


@dataclass(frozen=True)
class Slope:
    """How a predicted slope fared. `best` is the most trustworthy quotient, if any is finite."""

    status: Literal["agrees", "differs", "kinked", "unresolved"]
    best: Quotient | None


def settle(
    quotient_at: Callable[[float], Quotient], predicted: float, scale: float, tolerance: float
) -> Slope:
    """Tries steps until one agrees, or two agree with each other and not with `predicted`.

    A prediction that is NaN differs from any slope that the differences converge to.
    """
    found: list[Quotient] = []
    for step in STEPS:
        if not (quotient := quotient_at(step)).finite:
            continue
        found = sorted([*found, quotient], key=lambda each: each.step)
        if _agrees(quotient, predicted, scale, tolerance):
            return Slope("agrees", quotient)
        if step in (STEPS[1], STEPS[-1]) and (
            best := _converged(found, predicted, scale, tolerance)
        ):
            return Slope("differs", best)
    if len(found) < 2:
        return Slope("kinked", None)
    clear = [each for each in found if _gap(each, predicted) > 4 * each.noise]
    if len(clear) >= 2 and _gap(clear[0], predicted) < 0.5 * _gap(clear[1], predicted):
        closed = _gap(clear[0], predicted) < SMOOTH * max(scale, _gap(clear[-1], predicted))
        if closed:
            return Slope("agrees", clear[0])
    return Slope("kinked" if _kinked(found) else "unresolved", found[-1])


def _gap(quotient: Quotient, predicted: float) -> float:
    return abs(quotient.slope - predicted) + quotient.bend


def _agrees(quotient: Quotient, predicted: float, scale: float, tolerance: float) -> bool:
    resolved = quotient.noise <= 0.01 * scale or (scale == 0 and quotient.step == STEPS[0])
    close = abs(quotient.slope - predicted) <= tolerance * scale + quotient.noise
    return resolved and close and quotient.bend <= SMOOTH * scale + quotient.noise


def _converged(
    found: list[Quotient], predicted: float, scale: float, tolerance: float
) -> Quotient | None:
    """The quotient that two neighbouring steps vouch for, if it is far from the prediction."""
    if len(found) < 2:
        return None
    doubts = [(abs(a.slope - b.slope) + a.bend + a.noise, a, b) for a, b in pairwise(found)]
    doubt, best, beside = min(doubts, key=lambda each: each[0])
    if not math.isfinite(predicted):
        settled = (
            doubt <= 0.01 * abs(best.slope) or _gap(best, 0) <= 0.1 * _gap(beside, 0) + best.noise
        )
        return best if settled and not _kinked(found) else None
    miss = abs(best.slope - predicted)
    # Kinks of opposite signs can nearly cancel along one direction.
    margin = 1000 if _kinked(found) else 10
    nearest = min(abs(each.slope - predicted) for each in found)
    return best if miss > margin * doubt + tolerance * scale and nearest > 0.1 * miss else None


def _kinked(found: list[Quotient]) -> bool:
    """Whether the one-sided slopes stay apart, or the slope keeps growing, as the step shrinks."""
    bent = [each for each in found if each.bend > 4 * each.noise]
    if len(bent) >= 2 and bent[0].bend > 0.5 * bent[1].bend:
        return True
    return all(abs(a.slope) > 2 * (abs(b.slope) + a.noise) for a, b in pairwise(found))
