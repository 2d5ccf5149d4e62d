"""Central differences of the function in float64, each with what limits it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from nnassay.assays.gradients.rounding.errors import PIECE, pieces
from nnassay.assays.gradients.runners.double import Double
from nnassay.assays.gradients.runners.problem import Problem
from nnassay.assays.gradients.runners.tape import Tape

Direction = Mapping[str, Tensor]

ROUNDING = 32 * torch.finfo(torch.float64).eps
"""The relative error allowed to one float64 evaluation of a whole function."""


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
        self, problem: Problem, draws: Sequence[Tensor], centre: list[Tensor], working_size: float
    ) -> None:
        self.problem, self.draws, self.centre = problem, draws, centre
        self.working_size = working_size

    def outputs(self, direction: Direction, step: float, tape: Tape | None = None) -> list[Tensor]:
        mode = Double(self.draws, tape)
        for name, each in direction.items():
            twin = mode.twins.own(self.problem.leaves[name])
            for values, moves in pieces(twin, each):
                values.add_(moves, alpha=step)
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
