"""Holds autograd's gradients against those of one shadow run."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nnassay.assays.gradients._claims import Blame, Cause, Fault
from nnassay.assays.gradients.rounding import errors
from nnassay.assays.gradients.rounding.causes import Diagnosis, diagnose
from nnassay.assays.gradients.rounding.detour import first_departure
from nnassay.assays.gradients.rounding.errors import Index, dense, largest
from nnassay.assays.gradients.rounding.trail import Entry, Link, trail
from nnassay.assays.gradients.runners.numbers import Float64
from nnassay.assays.gradients.runners.problem import Problem
from nnassay.assays.gradients.runners.shadow import Shadow
from nnassay.assays.gradients.runners.tape import Tape


@dataclass(frozen=True)
class Reading:
    """One tensor's gradient against its twin.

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


class Comparison:
    """Makes the run, and reads each tensor's error.

    Attributes:
        true: The twin of each gradient.
        outputs: The twin of each output.
    """

    def __init__(self, problem: Problem, numbers: Float64, *, taped: bool) -> None:
        self._problem, self.numbers = problem, numbers
        self.tape = Tape(problem.state.paths, numbers.readable) if taped else None
        self.shadow = Shadow(numbers, self.tape)
        self.ran = problem.run(self.shadow)
        self.true = {name: dense(self.shadow.true(g)) for name, g in self.ran.gradients.items()}
        self.outputs = [self.shadow.true(each) for each in self.ran.outputs]
        self.eps = errors.spacing(
            {*self.shadow.dtypes, *(x.dtype for x in problem.leaves.values())}
        )
        self.tolerance = errors.tolerance(self.eps, self.shadow.operations, self.shadow.terms)
        self.readings = {name: self._read(name) for name in problem.leaves}
        self.shadow.twins.clear()

    @property
    def doubted(self) -> bool:
        return any(each.doubted for each in self.readings.values())

    @property
    def trusted(self) -> bool:
        """Whether the twins are more precise than the run that they follow."""
        return self.numbers.eps < self.eps

    @property
    def working_size(self) -> float:
        """Of the terms behind the outputs: the last sum's, or as the outputs' errors suggest."""
        pairs = zip(self.ran.outputs, self.outputs, strict=True)
        error = sum((true - real).nan_to_num(0, 0, 0).norm().item() for real, true in pairs)
        return max(error / self.eps, self.shadow.last_sum)

    def has_zeros(self) -> bool:
        return any(not self._real(name).all() for name in self._problem.plain.gradients)

    def has_bare_zeros(self) -> bool:
        """Whether some gradient is zero where both precisions could have lost it alike."""
        return any(
            not self._real(name).all()
            if gradient not in self.shadow.sums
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

    def _read(self, name: str) -> Reading:
        if name not in self.true or name not in self._problem.plain.gradients:
            return Reading(0.0, self.tolerance)
        real, true = self._real(name), self.true[name]
        error = errors.distance(real, true)
        if error > self.tolerance or not math.isfinite(largest(real)):
            return self._as_a_whole(name, real, true, max(error, not real.isfinite().all()))
        if self.ran.gradients[name] not in self.shadow.sums:
            allowed = self.tolerance ** (1 / 3)
            for index in errors.small_suspects(real, true, allowed):
                if not self.tape:
                    return Reading(error, self.tolerance, doubted=True)
                links = self._trail(name, index)
                found = diagnose(links, self.eps) if links else None
                if found and _lost_by_itself(found, true[index].item()):
                    fault = self._fault(name, index, found.blame(self.tape))
                    missed = errors.relative(fault.autograd, fault.true)
                    return Reading(missed, allowed, doubted=True, fault=fault)
        return Reading(error, self.tolerance)

    def _as_a_whole(self, name: str, real: Tensor, true: Tensor, error: float) -> Reading:
        gap = largest(true - real)
        # The true value is rounding error too if it shrank in step with the precision.
        shrank = largest(true) <= min(1e3 * self.numbers.eps / self.eps, 1e-3) * gap < math.inf
        slight = gap <= self.tolerance * self._largest_gradient
        cleared = Reading(
            gap / self._largest_gradient if slight else 0, self.tolerance, cancels=True
        )
        if shrank and slight:
            return cleared
        if not self.tape:
            return Reading(error, self.tolerance, doubted=True)
        index = errors.worst_entry(real, true, infinities=True)
        if links := self._trail(name, index):
            found = diagnose(links, self.eps)
            if math.isfinite(gap) and self._terms_cancel(links, found, shrank, slight):
                return cleared
            if self._is_drift(links, error):
                return Reading(error, self.tolerance, doubted=True, drifts=True)
            blame: Blame | None = found.blame(self.tape)
        else:
            blame = first_departure(self._problem, self.tolerance)
        fault = self._fault(name, index, blame) if blame else None
        return Reading(error, self.tolerance, doubted=True, fault=fault)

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
        if share > (1e4 if shrank else 256) * self.numbers.eps:
            # No chance meeting of terms leaves less than a billionth of them.
            return backward and cancels and slight and share > 1e-9
        if not (self.trusted or slight):
            return False
        return (shrank and (backward or cancels)) or (
            backward and (cancels or not crossing.entrywise)
        )

    def _is_drift(self, links: list[Link], error: float) -> bool:
        """Whether a long computation's ordinary rounding could have added up to this much."""
        long = self.shadow.operations > 100 and not all(link.additive for link in links)
        return long and error <= 2 * self.tolerance

    def _trail(self, name: str, index: Index) -> list[Link]:
        """Empty if the shadow run's own gradient is right at this entry."""
        assert self.tape
        gradient = self.ran.gradients[name]
        entry = Entry.at(self.tape.value(gradient, self.shadow.twins.of(gradient)), index)
        shares_it = entry.error > self.tolerance / 4 or not entry.finite
        return trail(entry, self.eps) if shares_it else []

    def _fault(self, name: str, index: Index, blame: Blame) -> Fault:
        real, true = self._real(name)[index].item(), self.true[name][index].item()
        return Fault(errors.at_entry(index), real, true if math.isfinite(true) else math.nan, blame)


def _lost_by_itself(found: Diagnosis, true: float) -> bool:
    """Among many entries, some lose their digits by chance, where two values happen to meet."""
    link = found.link
    if found.cause is Cause.UNDERFLOW:
        return link.entrywise and abs(true) >= torch.finfo(link.out.value.real.dtype).tiny
    meeting = link.additive and len(link.inputs) == 2
    if meeting and all(abs(each.true) != 1 for each in link.inputs):
        return False
    return link.entrywise and found.cause is not Cause.CANCELLATION
