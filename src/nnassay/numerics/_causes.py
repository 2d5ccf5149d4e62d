"""Follows a wrong entry back through the operations that made it, and reads the cause there."""

import cmath
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor

from nnassay.numerics._distances import (
    Index,
    as_real,
    dense,
    distance,
    index_of,
    largest,
    relative_error,
    worst_entry,
)
from nnassay.numerics._tape import Step, Tape, Value

# An operation loses its input when a relative change there is this much smaller in its result.
_FLAT = 0.1
# The backward of each of these masks its own singular point. The function leaves nothing out.
_GUARDED = re.compile(
    r"(Sinc|Pow|Norm|Std|StdMean|Dist|dist|Xlogy|Xlog1Py|Angle|Atan2|Sgn)Backward"
)


@dataclass(frozen=True)
class Entry:
    """One number of a recorded tensor. Where it stands for the tensor, so does its `error`."""

    value: Value
    real: float
    true: float
    error: float

    @classmethod
    def at(cls, value: Value, index: Index, shape: torch.Size | None = None) -> "Entry":
        real, true = (
            dense(each).expand(value.real.shape if shape is None else shape)[index].item()
            for each in (value.real, value.shadow)
        )
        return cls(value, real, true, relative_error(real, true))

    @property
    def finite(self) -> bool:
        return cmath.isfinite(self.real)


@dataclass(frozen=True)
class Link:
    """The operation that made an entry, and the entries that it was made from.

    Attributes:
        entrywise: Whether those alone made it. If not, each is the worst of its tensor.
    """

    step: Step
    out: Entry
    inputs: list[Entry]
    entrywise: bool

    @property
    def additive(self) -> bool:
        return self.step.traits.name in ("add", "sub", "rsub")

    @property
    def carrier(self) -> Entry | None:
        """The input that brings most of the error."""
        broken = [each for each in self.inputs if not each.finite]
        if broken and not self.out.finite:
            return max(broken, key=lambda each: (cmath.isnan(each.real), each.error))
        if self.additive and not broken:
            return max(self.inputs, key=lambda each: abs(each.real - each.true), default=None)
        return max(self.inputs, key=lambda each: each.error, default=None)

    @property
    def inherited(self) -> float:
        return self.carrier.error if self.carrier else 0.0

    @property
    def terms(self) -> float:
        """The size of what went into the result."""
        if self.entrywise:
            constants = [each for each in self.step.plain if isinstance(each, int | float)]
            return max(map(abs, [*(each.true for each in self.inputs), *constants, 0]))
        sizes = [largest(dense(each.value.shadow)) for each in self.inputs]
        if self.step.traits.name.endswith(("mm", "mv", "dot")) and len(sizes) >= 2:
            return max([*sizes[:-2], sizes[-2] * sizes[-1]])
        # A derivative is linear in its first argument, the incoming gradient.
        return max(sizes[:1] if "backward" in self.step.traits.name else sizes, default=0.0)


def link_of(entry: Entry) -> Link | None:
    """None for a number that no operation made, such as an input's.

    The entry is looked up by its two values, which sees through every view.
    """
    for made in reversed(entry.value.sources):
        if made.step and (index := _find(made, entry)) is not None:
            alike = made.real.is_complex() == isinstance(entry.real, complex)
            return _link(made.step, made, index, entry if alike else Entry.at(made, index))
    return None


def trail(entry: Entry, eps: float) -> list[Link]:
    """From the entry back to an operation whose inputs were good, latest first."""
    links = []
    link = link_of(entry)
    while link:
        links.append(link)
        carrier = link.carrier
        if not carrier or (carrier.error <= 2 * eps and (carrier.finite or link.out.finite)):
            break
        link = link_of(carrier)
    return links


def _link(step: Step, made: Value, index: Index, entry: Entry) -> Link:
    values = [each for each in step.inputs if each.real.numel()]
    if step.traits.pointwise:
        inputs = [Entry.at(each, index, made.real.shape) for each in values]
        return Link(step, entry, inputs, entrywise=True)
    for value in values:
        if (found := _find(value, entry, exactly=not step.traits.moves)) is not None:
            return Link(step, entry, [Entry.at(value, found)], entrywise=True)
    inputs = []
    for value in values:
        real, true = dense(value.real), dense(value.shadow)
        worst = Entry.at(value, worst_entry(real, true, infinities=not entry.finite))
        inputs.append(Entry(value, worst.real, worst.true, distance(real, true)))
    return Link(step, entry, inputs, entrywise=False)


def _find(value: Value, entry: Entry, *, exactly: bool = True) -> Index | None:
    """Where the tensor holds this entry. A cast keeps only its true value."""
    real, true = dense(value.real), dense(value.shadow)
    given, wanted = entry.real, entry.true
    if isinstance(given, complex) and not real.is_complex():  # Its worse part stands for it.
        parts = (given.real, wanted.real), (given.imag, wanted.imag)
        given, wanted = max(parts, key=lambda part: (math.isnan(part[0]), relative_error(*part)))
    split = real.is_complex() and not isinstance(given, complex)
    same = _equal(as_real(true) if split else true, wanted)
    if exactly:
        same &= _equal(as_real(real) if split else real, given)
    same = same.any(-1) if split else same
    return index_of(int(same.byte().argmax()), same) if same.any() else None


def _equal(tensor: Tensor, number: float) -> Tensor:
    return tensor.isnan() if cmath.isnan(number) else tensor == number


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
        if step.selects and step.node and _GUARDED.search(step.node.name()):
            return None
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
