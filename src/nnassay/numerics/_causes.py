"""Reads the cause of a rounding error off the numbers along its trail."""

import cmath
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import torch

from nnassay.numerics._tape import Step, Tape
from nnassay.numerics._trail import Entry, Link, link_of

# An operation loses its input when a relative change there is this much smaller in its result.
_FLAT = 0.1


class Cause(StrEnum):
    """Why a computed number is wrong."""

    ABSORPTION = "absorption"
    CANCELLATION = "cancellation"
    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    SATURATION = "saturation"
    MASKED_NAN = "NaN through a mask"
    SINGULAR = "singular formula"
    FLIP = "branch flipped by rounding"
    KINK = "kink"
    WRONG_BACKWARD = "wrong backward"
    DETACHED = "detached path"
    UNKNOWN = "cause unknown"


@dataclass(frozen=True)
class Blame:
    """The operation at fault. A `remedy` stands in place of the usual one for its cause."""

    operation: str
    source: str
    cause: Cause
    remedy: str = ""

    def __str__(self) -> str:
        return self.operation + (f" ({self.source})" if self.source else "")


@dataclass(frozen=True)
class Diagnosis:
    """What went wrong on a trail.

    Attributes:
        link: Where the error grew most.
        step: Where the digits were lost, which can be a little earlier.
    """

    link: Link
    step: Step
    cause: Cause

    def blame(self, tape: Tape) -> Blame:
        return blame_of(self.step, self.cause, tape)


def blame_of(step: Step, cause: Cause, tape: Tape) -> Blame:
    """A step of the backward pass is named for the operation that it differentiates."""
    if step.node is None or step.node.name().endswith("AccumulateGrad"):
        return Blame(step.name, str(step.place), cause)
    name, place = tape.named(step.node)
    if step.place.file:
        return Blame(f"{step.name} in {name}", str(step.place), cause)
    return Blame(name, str(place), cause)


def diagnose(
    links: list[Link], eps: float, selects: Callable[[], bool] = lambda: True
) -> Diagnosis:
    """The operation on a trail that is at fault, and why.

    Args:
        selects: Confirms that a zero which looks like a selection's is one.
    """
    broken = [link for link in links if not link.out.finite]
    origin = _origin(broken)
    if origin and _masked(broken, selects):
        return Diagnosis(origin, origin.step, Cause.MASKED_NAN)
    if origin and (origin.inherited < 0.5 or origin is links[-1]):
        return Diagnosis(origin, origin.step, _why_not_finite(origin))
    link = max(links, key=lambda each: each.out.error / max(each.inherited, eps))
    if link.out.error < 4 * max(link.inherited, eps):
        # No one step did it. Many additions that each lose a little are absorption too.
        link = next((each for each in links if each.additive), link)
    if not link.out.finite:
        return Diagnosis(link, link.step, _why_not_finite(link))
    return Diagnosis(link, *_why_inexact(link))


def _origin(broken: list[Link]) -> Link | None:
    """The operation that made the first NaN or infinity. One that the user wrote is no fault."""
    computed = [link for link in broken if link.inputs]
    made = [link for link in computed if all(each.finite for each in link.inputs)]
    made = [link for link in made if link.step.traits.name != "masked_fill"]
    undefined = [link for link in computed if cmath.isnan(link.out.real)]
    return next(reversed(made or undefined or computed), None)


def _masked(broken: list[Link], selects: Callable[[], bool]) -> bool:
    """Whether a zero that a mask sent back met a slope that is not finite."""
    # A zero that is only added, as when the gradients of two slices are joined, does no harm.
    products = [link for link in broken if link.step.node and not link.additive]
    zeros = [each for link in products for each in link.inputs if each.real == 0]
    makers = [step for step in map(_masking_step, zeros) if step]
    multiplied = any(step.traits.name in ("mul", "_to_copy") and step.selects for step in makers)
    return multiplied or (bool(makers) and selects())


def _masking_step(zero: Entry | None) -> Step | None:
    """The operation that may have made this zero by a selection, or from a mask."""
    while zero and zero.true == 0 and (link := link_of(zero)):
        step = link.step
        if step.selects or (step.node and not link.entrywise):
            return step if step.node is not None or step.traits.name == "_to_copy" else None
        if step.node and step.traits.branch is not None:
            return step
        zero = next((each for each in link.inputs if each.real == 0), None)
    return None


def _why_not_finite(link: Link) -> Cause:
    out, limits = link.out, torch.finfo(link.out.value.real.dtype)
    if not cmath.isfinite(out.true):
        pole = any(abs(each.true) in (0, 1) for each in link.inputs) and link.terms < 1e30
        grew = cmath.isinf(out.real) and link.step.traits.pointwise and not pole
        return Cause.OVERFLOW if grew else Cause.SINGULAR
    if abs(out.true) > limits.max or link.terms > limits.max**0.25:
        return Cause.OVERFLOW
    small = any(0 < abs(each.true) < limits.tiny**0.5 for each in link.inputs)
    return Cause.UNDERFLOW if small else (_lost_earlier(link) or (None, Cause.SINGULAR))[1]


def _why_inexact(link: Link) -> tuple[Step, Cause]:
    step, out, terms = link.step, link.out, link.terms
    limits = torch.finfo(out.value.real.dtype)
    if lost := _lost_earlier(link):
        return lost
    cancels = link.additive or (not link.entrywise and abs(out.true) < terms / 4)
    if abs(out.true) < limits.tiny and not (cancels and terms > limits.tiny**0.5):
        return step, Cause.UNDERFLOW
    if link.additive:
        return step, Cause.CANCELLATION if abs(out.true) < terms / 4 else Cause.ABSORPTION
    if out.real == 0 and terms > limits.max**0.5:
        return step, Cause.OVERFLOW
    if out.real == 0 and link.entrywise and step.node:
        return step, Cause.SATURATION
    if link.entrywise or cancels:
        return step, Cause.CANCELLATION
    return step, Cause.UNDERFLOW if out.real == 0 else Cause.ABSORPTION


def _lost_earlier(link: Link, depth: int = 3) -> tuple[Step, Cause] | None:
    """An operation just before, whose result kept almost nothing of one of its inputs.

    Its own error is one rounding. The harm shows only when the rest is taken away again.
    """
    for entry in link.inputs if depth else ():
        # A float64 value's rounding is too fine to show in the record of its shadow.
        rounded = entry.error or entry.value.real.dtype is torch.float64
        before = link_of(entry) if rounded else None
        if before is None:
            continue
        if link.step.node and not link.additive and before.step.node:
            continue  # The incoming gradient only multiplies.
        if not link.entrywise:
            own = link.step.node and entry.value.real.grad_fn is link.step.node
            if (own and "softmax" in before.step.traits.name) or (
                link.out.real == 0 and abs(entry.real) == 1 and _is_flat(before)
            ):
                return before.step, Cause.SATURATION
        elif before.additive and _smallest_term(before) < _FLAT * abs(entry.true):
            return before.step, Cause.ABSORPTION
        elif _is_flat(before):
            far = abs(before.inputs[0].true) >= 1
            return before.step, Cause.SATURATION if far else Cause.ABSORPTION
        elif before.entrywise and (lost := _lost_earlier(before, depth - 1)):
            return lost
    return None


def _smallest_term(link: Link) -> float:
    constants = [each for each in link.step.plain[:2] if each is not None]
    terms = [*(each.true for each in link.inputs), *constants]
    return min((abs(term) for term in terms if term), default=cmath.inf)


def _is_flat(link: Link) -> bool:
    """Whether |x f'(x) / f(x)| is small, found by running the operation again."""
    step = link.step
    if not step.traits.pointwise or len(link.inputs) != 1 or step.selects or step.traits.moves:
        return False
    if step.plain[0] is not None or not isinstance(link.inputs[0].true, float):
        return False
    x = link.inputs[0].true * torch.tensor([1, 1.001], dtype=torch.float64)
    here, beside = step.op(x, *step.plain[1:], **step.options).tolist()
    return abs(beside - here) < _FLAT * 0.001 * abs(here)
