"""Central differences of a function in float64, and the slope that several step sizes agree on."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from nnassay.numerics._distances import PIECE, pieces
from nnassay.numerics._tape import Tape
from nnassay.numerics.backward._lock_step import Float64Run
from nnassay.numerics.backward._problem import GradientProblem

Direction = Mapping[str, Tensor]

ROUNDING = 32 * torch.finfo(torch.float64).eps
"""The relative error allowed to one float64 evaluation of a whole function."""


STEPS = (1e-6, 1e-4, 1e-8, 1e-2, 1e-10)
SMOOTH = 1e-3
"""A bend below this share of the slope's size is curvature, or a kink too slight to matter."""


@dataclass(frozen=True)
class Quotient:
    """One difference, with the step h along the direction d.

    Attributes:
        slope: (f(x + hd) - f(x - hd)) / 2h.
        bend: Half the gap between the two one-sided slopes. It shrinks with h, except at a kink.
        noise: How far rounding alone could move either.
    """

    step: float
    slope: float
    bend: float
    noise: float

    @property
    def finite(self) -> bool:
        return math.isfinite(self.slope + self.bend + self.noise)


class Differences:
    """Moves the inputs and weights, and watches the outputs.

    Attributes:
        centre: The outputs in float64, at the point itself.
        working_size: Of the terms behind the outputs, which set the noise when they cancel.
    """

    def __init__(
        self,
        problem: GradientProblem,
        draws: Sequence[Tensor],
        centre: list[Tensor],
        working_size: float,
    ) -> None:
        self.problem, self.draws, self.centre = problem, draws, centre
        self.working_size = working_size

    def moved(self, direction: Direction, step: float, tape: Tape | None = None) -> Float64Run:
        """A mode under which the function sees x + hd in place of x."""
        mode = Float64Run(self.draws, tape)
        for name, each in direction.items():
            shadow = mode.shadows.own(self.problem.leaves[name])
            for values, moves in pieces(shadow, each):
                values.add_(moves, alpha=step)
        return mode

    def outputs(self, direction: Direction, step: float, tape: Tape | None = None) -> list[Tensor]:
        mode = self.moved(direction, step, tape)
        return [mode.true(each) for each in self.problem.run(mode, backward=False).outputs]

    def quotient(self, direction: Direction, step: float, spread: float) -> Quotient:
        """`spread` is the size of the slope that is expected, which rounding of x + hd disturbs."""
        ahead, behind = self.outputs(direction, step), self.outputs(direction, -step)
        return self.quotient_of(ahead, behind, step, spread)

    def quotient_of(
        self, ahead: list[Tensor], behind: list[Tensor], step: float, spread: float
    ) -> Quotient:
        rise = fall = size = 0.0
        for weight, up, at, down in zip(
            self.problem.weights, ahead, self.centre, behind, strict=True
        ):
            # Outputs that did not move add no noise, and may be infinite, as masked logits are.
            moved = (up != at) | (down != at)
            rise += (weight * (up - at))[moved].sum().item()
            fall += (weight * (at - down))[moved].sum().item()
            counted = torch.maximum(up.abs(), down.abs())[moved if moved.any() else at.isfinite()]
            size += _norm(counted)
        noise = ROUNDING * (max(size, self.working_size) + spread) / step
        return Quotient(step, (rise + fall) / (2 * step), abs(rise - fall) / (2 * step), noise)


def random_direction(leaf: Tensor, seed: int) -> Tensor:
    """Each entry moves in proportion to its size, and so keeps its sign. Zeros move by up to 1."""
    direction = torch.empty_like(
        leaf,
        dtype=torch.promote_types(leaf.dtype, torch.float32),
        memory_format=torch.contiguous_format,
    )
    draws = _draws(leaf.device)
    for i, (values, moves) in enumerate(pieces(leaf.detach().reshape(-1), direction.view(-1))):
        start = (seed + 7919 * i) % (len(draws) - len(moves))
        sizes = values.nan_to_num(0, 0, 0) + (values == 0)
        torch.mul(sizes, draws[start : start + len(moves)], out=moves)
    return direction


@cache
def _draws(device: torch.device) -> Tensor:
    """Of either sign, between 1/2 and 1 in size. Slices of these are quicker than fresh draws."""
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(2 * PIECE, generator=generator, dtype=torch.float32, device="cpu")
    return torch.where(draws < 0.5, draws - 1, draws).to(device)


def along(gradient: Tensor | None, direction: Tensor) -> tuple[float, float]:
    """The slope that a gradient predicts, and its usual size over random signs."""
    if gradient is None:
        return 0.0, 0.0
    total = size = 0.0
    for slopes, moves in pieces(gradient, direction):
        terms = slopes * moves
        if not math.isfinite(part := terms.sum().item()):
            terms = terms[moves != 0]
            part = terms.sum().item()
        total, size = total + part, math.hypot(size, _norm(terms))
    return total, size


def _norm(values: Tensor) -> float:
    size = torch.linalg.vector_norm(values).item()
    return size if 0 < size < math.inf else values.abs().sum().item()


@dataclass(frozen=True)
class Slope:
    """How a predicted slope fared. `best` is the most trustworthy quotient, if any is finite."""

    status: Literal["agrees", "differs", "kinked", "unresolved"]
    best: Quotient | None


def settle_slope(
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
