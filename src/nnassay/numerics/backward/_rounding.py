"""Finds gradients that rounding has spoiled, by holding them against a lock-step run's."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from nnassay.numerics._arithmetic import Float64, NoPreciseForm
from nnassay.numerics._causes import Blame, Cause, Diagnosis, Entry, Link, blame_of, diagnose, trail
from nnassay.numerics._distances import (
    Index,
    at_entry,
    dense,
    distance,
    gradient_tolerance,
    index_of,
    largest,
    relative_error,
    small_suspects,
    spacing,
    worst_entry,
)
from nnassay.numerics._tape import Tape
from nnassay.numerics.backward._flow import breaks_where_unused, first_departure
from nnassay.numerics.backward._lock_step import Flip, LockStep
from nnassay.numerics.backward._outcome import Fault, Outcome
from nnassay.numerics.backward._problem import GradientProblem

Gradients = Mapping[str, Tensor]


@dataclass(frozen=True)
class GradientError:
    """One tensor's gradient against its shadow.

    Attributes:
        doubted: Something is out of tolerance. A run with a tape either clears it or adds `fault`.
        cancels: Its terms cancel, to zero or to little beside the other gradients, so rounding
            is all that is left of it.
        drifts: It is past the tolerance, but too near it to tell a fault from ordinary rounding.
    """

    error: float
    tolerance: float
    doubted: bool = False
    cancels: bool = False
    drifts: bool = False
    fault: Fault | None = None


class RoundingCheck:
    """Makes the run, and reads each tensor's error.

    Attributes:
        true: The shadow of each gradient.
        outputs: The shadow of each output.
    """

    def __init__(self, problem: GradientProblem, arithmetic: Float64, *, taped: bool) -> None:
        self._problem, self.arithmetic = problem, arithmetic
        self.tape = Tape(problem.state.paths, arithmetic.readable) if taped else None
        self.lock_step = LockStep(arithmetic, self.tape)
        self.ran = problem.run(self.lock_step)
        self.true = {name: dense(self.lock_step.true(g)) for name, g in self.ran.gradients.items()}
        self.outputs = [self.lock_step.true(each) for each in self.ran.outputs]
        self.eps = spacing({*self.lock_step.dtypes, *(x.dtype for x in problem.leaves.values())})
        self.tolerance = gradient_tolerance(
            self.eps, self.lock_step.operations, self.lock_step.terms
        )
        self.readings = {name: self._read(name) for name in problem.leaves}
        self.lock_step.shadows.clear()

    @property
    def doubted(self) -> bool:
        return any(each.doubted for each in self.readings.values())

    @property
    def trusted(self) -> bool:
        """Whether the shadows are more precise than the run that they follow."""
        return self.arithmetic.eps < self.eps

    @property
    def working_size(self) -> float:
        """Of the terms behind the outputs: the last sum's, or as the outputs' errors suggest."""
        pairs = zip(self.ran.outputs, self.outputs, strict=True)
        error = sum((true - real).nan_to_num(0, 0, 0).norm().item() for real, true in pairs)
        return max(error / self.eps, self.lock_step.last_sum)

    def has_zeros(self) -> bool:
        return any(not self._real(name).all() for name in self._problem.plain.gradients)

    def has_bare_zeros(self) -> bool:
        """Whether some gradient is zero where both precisions could have lost it alike."""
        return any(
            not self._real(name).all()
            if gradient not in self.lock_step.sums
            else not self.readings[name].error and not self._real(name).any()
            for name, gradient in self.ran.gradients.items()
        )

    def _real(self, name: str) -> Tensor:
        return dense(self._problem.plain.gradients[name])

    @cached_property
    def _largest_gradient(self) -> float:
        return max(
            (size for size in map(largest, self.true.values()) if size < math.inf), default=0
        )

    @cached_property
    def _selects(self) -> bool:
        return breaks_where_unused(self._problem)

    def _read(self, name: str) -> GradientError:
        if name not in self.true or name not in self._problem.plain.gradients:
            return GradientError(0.0, self.tolerance)
        real, true = self._real(name), self.true[name]
        error = distance(real, true)
        if error > self.tolerance or not math.isfinite(largest(real)):
            return self._as_a_whole(name, real, true, max(error, not real.isfinite().all()))
        if self.ran.gradients[name] not in self.lock_step.sums:
            allowed = self.tolerance ** (1 / 3)
            for index in small_suspects(real, true, allowed):
                if not self.tape:
                    return GradientError(error, self.tolerance, doubted=True)
                links = self._trail(name, index)
                found = diagnose(links, self.eps) if links else None
                if found and _lost_by_itself(found, true[index].item()):
                    fault = self._fault(name, index, found.blame(self.tape))
                    missed = relative_error(fault.autograd, fault.true)
                    return GradientError(missed, allowed, doubted=True, fault=fault)
        return GradientError(error, self.tolerance)

    def _as_a_whole(self, name: str, real: Tensor, true: Tensor, error: float) -> GradientError:
        gap = largest(true - real)
        # The true value is rounding error too if it shrank in step with the precision.
        shrank = largest(true) <= min(1e3 * self.arithmetic.eps / self.eps, 1e-3) * gap < math.inf
        slight = gap <= self.tolerance * self._largest_gradient
        cleared = GradientError(
            gap / self._largest_gradient if slight else 0, self.tolerance, cancels=True
        )
        if shrank and slight:
            return cleared
        if not self.tape:
            return GradientError(error, self.tolerance, doubted=True)
        index = worst_entry(real, true, infinities=True)
        if links := self._trail(name, index):
            found = diagnose(links, self.eps, lambda: self._selects)
            if math.isfinite(gap) and self._terms_cancel(links, found, shrank, slight):
                return cleared
            if self._is_drift(links, error):
                return GradientError(error, self.tolerance, doubted=True, drifts=True)
            blame: Blame | None = found.blame(self.tape)
        else:
            blame = first_departure(self._problem, self.tolerance)
        fault = self._fault(name, index, blame) if blame else None
        return GradientError(error, self.tolerance, doubted=True, fault=fault)

    def _terms_cancel(
        self, links: list[Link], found: Diagnosis, shrank: bool, slight: bool
    ) -> bool:
        """Whether the error is the ordinary one of a sum, such as a batch's, that is near zero."""
        crossing = next((link for link in links if link.inherited <= self.tolerance), links[-1])
        if found.cause in (Cause.UNDERFLOW, Cause.OVERFLOW):
            return False
        backward = crossing.step.node is not None
        cancels = diagnose([crossing], self.eps).cause is Cause.CANCELLATION
        share = abs(crossing.out.true) / (crossing.terms or math.inf)
        if share > (1e4 if shrank else 256) * self.arithmetic.eps:
            # No chance meeting of terms leaves less than a billionth of them.
            return backward and cancels and slight and share > 1e-9
        if not (self.trusted or slight):
            return False
        return (shrank and (backward or cancels)) or (
            backward and (cancels or not crossing.entrywise)
        )

    def _is_drift(self, links: list[Link], error: float) -> bool:
        """Whether a long computation's ordinary rounding could have added up to this much."""
        long = self.lock_step.operations > 100 and not all(link.additive for link in links)
        return long and error <= 2 * self.tolerance

    def _trail(self, name: str, index: Index) -> list[Link]:
        """Empty if the lock-step run's own gradient is right at this entry."""
        assert self.tape
        gradient = self.ran.gradients[name]
        entry = Entry.at(self.tape.value(gradient, self.lock_step.shadows.of(gradient)), index)
        shares_it = entry.error > self.tolerance / 4 or not entry.finite
        return trail(entry, self.eps) if shares_it else []

    def _fault(self, name: str, index: Index, blame: Blame) -> Fault:
        real, true = self._real(name)[index].item(), self.true[name][index].item()
        return Fault(at_entry(index), real, true if math.isfinite(true) else math.nan, blame)


def _lost_by_itself(found: Diagnosis, true: float) -> bool:
    """Among many entries, some lose their digits by chance, where two values happen to meet."""
    link = found.link
    if found.cause is Cause.UNDERFLOW:
        return link.entrywise and abs(true) >= torch.finfo(link.out.value.real.dtype).tiny
    meeting = link.additive and len(link.inputs) == 2
    if meeting and all(abs(each.true) != 1 for each in link.inputs):
        return False
    return link.entrywise and found.cause is not Cause.CANCELLATION


def flipped_gradients(
    problem: GradientProblem, followed: RoundingCheck, independent: Callable[[], Gradients]
) -> dict[str, Outcome]:
    """The tensors whose gradient is another once the telling flips are undone."""
    telling = partial(_is_telling, eps=followed.eps)
    if not followed.trusted or not any(map(telling, followed.lock_step.flips)):
        return {}
    try:
        lock_step = LockStep(type(followed.arithmetic)(), departs=telling)
        gradients: Gradients = {
            name: dense(lock_step.true(each))
            for name, each in problem.run(lock_step).gradients.items()
        }
    except NoPreciseForm:
        gradients = independent()
    wrong = {}
    for name in problem.leaves:
        real, true = _both(
            problem.plain.gradients.get(name), gradients.get(name), problem.leaves[name]
        )
        error = distance(real, true)
        if (
            error > followed.tolerance
            and not followed.readings[name].cancels
            and true.isfinite().all()
        ):
            wrong[name] = real, true, error
    if not wrong:
        return {}
    taped = followed if followed.tape else RoundingCheck(problem, followed.arithmetic, taped=True)
    blame = _blame(next(filter(telling, taped.lock_step.flips)), taped)
    found = {}
    for name, (real, true, error) in wrong.items():
        index = worst_entry(real, true)
        fault = Fault(at_entry(index), real[index].item(), true[index].item(), blame)
        found[name] = Outcome.refuted(fault, error, followed.tolerance)
    return found


def _is_telling(flip: Flip, eps: float) -> bool:
    """Among many branches, a few lie within rounding of the boundary by chance."""
    return flip.guard or flip.count > flip.total * min(0.2, 1e5 * eps)


def _both(real: Tensor | None, true: Tensor | None, leaf: Tensor) -> tuple[Tensor, Tensor]:
    """On one of the two routes, the tensor may go unused."""
    unused = leaf.new_zeros(()).expand(leaf.shape)
    return (unused if real is None else dense(real)), (unused.double() if true is None else true)


def _blame(flip: Flip, taped: RoundingCheck) -> Blame:
    assert flip.step and taped.tape
    if flip.guard:
        # The test did its job. The fault is in the value that should not have met it.
        (tested,) = flip.step.inputs
        entry = Entry.at(tested, index_of(flip.first, tested.real))
        if entry.error > taped.tolerance and (links := trail(entry, taped.eps)):
            return diagnose(links, taped.eps).blame(taped.tape)
    return blame_of(flip.step, Cause.FLIP, taped.tape)


def erased_effect(problem: GradientProblem, compared: RoundingCheck) -> str | None:
    """The reason, if the value's error is as large as the tensors' whole effect, sum |g x|."""
    sides = problem.plain.outputs, compared.outputs
    real, true = (torch.cat([each.flatten() for each in side]) for side in sides)
    gaps = (true - real).abs().nan_to_num(0, 0)
    lost = gaps.sum().item()
    if lost <= compared.eps * true.abs().nan_to_num(0, 0).sum().item():
        return None
    # An output's weight is at most 1.5.
    most, effect = lost / 0.9 * (1 if len(real) == 1 else 1.5), 0.0
    for name, gradient in sorted(compared.true.items(), key=lambda pair: pair[1].numel()):
        if not compared.readings[name].cancels:
            effect += (gradient * problem.leaves[name].detach()).abs().nansum().item()
        if effect > most:
            return None
    if not effect:
        return None
    worst = gaps.argmax()
    return (
        "the gradient is that of the exact function, but not the slope of what is computed: "
        f"rounding erases the tensor's effect on the value, which is {real[worst]:.9g} where it "
        f"should be {true[worst]:.9g}"
    )
