"""Finds gradients that are wrong at any precision, by central differences in float64."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from nnassay._seeds import derive_seed
from nnassay.numerics._arithmetic import NoPreciseForm
from nnassay.numerics._causes import Blame, Cause
from nnassay.numerics._distances import at_entry, dense
from nnassay.numerics.backward._differences import (
    SMOOTH,
    STEPS,
    Differences,
    Quotient,
    Slope,
    along,
    random_direction,
    settle_slope,
)
from nnassay.numerics.backward._flow import GradientFlow
from nnassay.numerics.backward._lock_step import Float64Run
from nnassay.numerics.backward._outcome import Fault, Outcome
from nnassay.numerics.backward._problem import GradientProblem
from nnassay.numerics.backward._rounding import RoundingCheck

MOST_SINGLE_ENTRIES = 128
"""A function of no more numbers than this is differenced entry by entry when it is in doubt."""

KINKED = "the function is not differentiable: its one-sided slopes differ or do not settle"
_UNRESOLVED = "the gradient is beyond the precision of float64 differences, which cannot confirm it"
_ASSUMES = (
    "give it only what its backward assumes, by making that step part of the function: "
    "log_softmax before ctc_loss, or (a + a.mT) / 2 before cholesky or eigh"
)


class FormulaCheck:
    """Starts from a lock-step run's gradients, and takes an independent run's if those fail."""

    def __init__(self, problem: GradientProblem, shadowed: RoundingCheck) -> None:
        self._problem, self._gradients = problem, shadowed.true
        self._differences = Differences(
            problem, shadowed.lock_step.draws, shadowed.outputs, shadowed.working_size
        )
        self._independent = False
        self._few = sum(each.numel() for each in problem.leaves.values()) <= MOST_SINGLE_ENTRIES
        self.tolerance = max(1e-4, shadowed.eps / 4)

    def independent(self) -> Mapping[str, Tensor]:
        """The gradients of a run in float64 that takes its own branches."""
        if not self._independent:
            mode = Float64Run(self._differences.draws)
            ran = self._problem.run(mode)
            self._gradients = {name: dense(mode.true(g)) for name, g in ran.gradients.items()}
            self._differences.centre = [mode.true(each) for each in ran.outputs]
            self._independent = True
        return self._gradients

    def unsettled(self, names: list[str], cancelled: set[str]) -> list[str]:
        """The tensors that one difference, along a direction in all of them, cannot clear."""
        direction = {name: self._direction(name) for name in names}
        for step in (STEPS[0], STEPS[2]):
            ahead, behind = (self._differences.outputs(direction, h) for h in (step, -step))
            while True:
                parts = {name: along(self._gradients.get(name), direction[name]) for name in names}
                spread = math.hypot(*(size for _, size in parts.values()))
                quotient = self._differences.quotient_of(ahead, behind, step, spread)
                miss = abs(quotient.slope - sum(slope for slope, _ in parts.values()))
                least = 0 if self._few else min(size for _, size in parts.values())
                close = miss <= quotient.noise + self.tolerance * least / 10
                if close and quotient.bend <= quotient.noise + SMOOTH * spread:
                    faint = [n for n, (_, size) in parts.items() if 0 < size < 100 * quotient.noise]
                    return [name for name in faint if name not in cancelled]
                if self._independent:
                    break
                self.independent()
            # In a large ReLU network the step may cross a kink, which a smaller one will miss.
            if self._few or not miss <= 2 * quotient.bend:
                break
        return names

    def examine(self, name: str, cancelled: bool) -> Outcome | None:
        """None if the tensor's gradient agrees with differences."""
        gradient = self.independent().get(name)
        if not all(each.isfinite().all() for each in self._differences.centre):
            return Outcome("some outputs are infinite, and have no slope; return the finite ones")
        problems = []
        for where, direction, minor in self._probes(name, gradient):
            predicted, size = along(gradient, direction)
            slope = self._settle(name, direction, predicted, 0.0 if cancelled else size)
            if slope.status == "unresolved" and math.isfinite(predicted):
                # An entry near zero barely moves by a share of itself.
                direction = direction.sign()
                predicted, size = along(gradient, direction)
                slope = self._settle(name, direction, predicted, size)
            if slope.status == "differs" and (found := self._fault(name, where, direction, slope)):
                return found
            if slope.status != "agrees" and not (minor and slope.status == "unresolved"):
                problems.append(f"{where} " + (KINKED if slope.status == "kinked" else _UNRESOLVED))
        return Outcome(problems[0]) if problems else None

    def true_slope(self, name: str, index: tuple[int, ...]) -> float | None:
        """Of one entry for which autograd has no finite answer. None if it has no slope."""
        self.independent()
        direction = self._basis(name, index)
        try:
            slope = self._settle(name, direction, math.nan, 0.0)
        except NoPreciseForm:  # The step changed a shape, as when it crosses a boolean index.
            return None
        if slope.status != "differs" or not slope.best:
            return None
        return _tidy(slope.best) / direction[index].item()

    def _probes(self, name: str, gradient: Tensor | None) -> Iterator[tuple[str, Tensor, bool]]:
        """Directions to try: where each points, and whether it holds little of the gradient."""
        leaf = self._problem.leaves[name]
        if not self._few:
            yield "along a random direction", self._direction(name), False
            return
        sizes = torch.zeros_like(leaf) if gradient is None else gradient.abs()
        for index in map(tuple, self._direction(name).nonzero().tolist()):
            minor = bool(sizes[index] < 0.01 * sizes.max())
            yield at_entry(index), self._basis(name, index), minor

    def _direction(self, name: str) -> Tensor:
        """Leaves out an embedding's padding row, which PyTorch defines to be a constant."""
        leaf = self._problem.leaves[name]
        direction = random_direction(leaf, derive_seed(self._problem.seed, name))
        if leaf in self._padding_rows:
            direction[self._padding_rows[leaf]] = 0
        return direction

    @cached_property
    def _padding_rows(self) -> dict[Tensor, int]:
        return {
            module.weight: module.padding_idx
            for module in self._problem.state.paths
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.padding_idx is not None
        }

    def _basis(self, name: str, index: tuple[int, ...]) -> Tensor:
        leaf = self._problem.leaves[name]
        direction = torch.zeros_like(leaf, dtype=torch.float64)
        direction[index] = abs(leaf[index].item()) or 1.0
        return direction

    def _settle(self, name: str, direction: Tensor, predicted: float, size: float) -> Slope:
        def quotient_at(step: float) -> Quotient:
            return self._differences.quotient({name: direction}, step, size)

        return settle_slope(quotient_at, predicted, size, self.tolerance)

    @cached_property
    def _graph(self) -> GradientFlow:
        return GradientFlow(self._differences)

    def _fault(self, name: str, where: str, direction: Tensor, slope: Slope) -> Outcome | None:
        assert slope.best
        predicted, size = along(self._gradients.get(name), direction)
        miss = abs(slope.best.slope - predicted)
        blame = self._graph.culprit({name: direction}, slope.best.step, miss)
        if blame is None:
            return None
        if blame.cause is Cause.SINGULAR:
            blame = self._tried_nearby(blame, name, direction, miss)
        given = self._problem.plain.gradients.get(name)
        real = along(None if given is None else dense(given).double(), direction)[0]
        length = direction.double().norm().item()
        fault = Fault(where, real / length, _tidy(slope.best) / length, blame)
        return Outcome.refuted(fault, miss / max(size, miss), self.tolerance)

    def _tried_nearby(self, blame: Blame, name: str, direction: Tensor, miss: float) -> Blame:
        """A singular formula is right a little way off the point. A wrong backward is not."""
        problem, step = self._problem, STEPS[0]
        shift = {
            each: random_direction(leaf, derive_seed(problem.seed, each, "nearby")).double() / 100
            for each, leaf in problem.leaves.items()
        }
        mode = self._differences.moved(shift, 1)
        try:
            gradient = problem.run(mode).gradients.get(name)
            ahead, behind = (
                self._differences.outputs(shift | {name: shift[name] + h * direction.double()}, 1)
                for h in (step, -step)
            )
        except NoPreciseForm:
            return replace(blame, cause=Cause.UNKNOWN)
        ends = zip(problem.weights, ahead, behind, strict=True)
        slope = sum((w * (up - down))[up != down].sum().item() for w, up, down in ends) / (2 * step)
        predicted, _ = along(None if gradient is None else dense(mode.true(gradient)), direction)
        if abs(slope - predicted) < 0.01 * miss:
            return blame
        if abs(slope - predicted) > 0.1 * miss:
            return replace(blame, cause=Cause.WRONG_BACKWARD, remedy=_ASSUMES)
        return replace(blame, cause=Cause.UNKNOWN)


def _tidy(quotient: Quotient) -> float:
    """A slope that cannot be told from zero is zero."""
    return quotient.slope if abs(quotient.slope) > quotient.bend + quotient.noise else 0.0
