"""Central differences of the function in float64, each with what limits it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nnassay.assays.gradients.rounding.errors import pieces
from nnassay.assays.gradients.runners.double import Double
from nnassay.assays.gradients.runners.problem import Problem
from nnassay.assays.gradients.runners.tape import Tape

Direction = Mapping[str, Tensor]

ROUNDING = 32 * torch.finfo(torch.float64).eps
"""The relative error allowed to one float64 evaluation of a whole function."""


@dataclass(frozen=True)
class Quotient:
    """Attributes:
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
    generator = torch.Generator().manual_seed(seed)
    direction = leaf.detach().to(torch.promote_types(leaf.dtype, torch.float32), copy=True)
    factors = None
    # Each piece of a long tensor takes the same draws, which is much quicker.
    for (sizes,) in pieces(direction):
        if factors is None:
            draws = torch.rand(sizes.shape, generator=generator, device="cpu")
            factors = torch.where(draws < 0.5, draws - 1, draws).to(leaf.device)
        sizes.masked_fill_(sizes == 0, 1).nan_to_num_(0, 0, 0)
        sizes.mul_(factors if factors.shape == sizes.shape else factors[: len(sizes)])
    return direction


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
