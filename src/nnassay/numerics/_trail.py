"""Follows one wrong entry back through the operations that made it."""

import cmath
import math
from dataclasses import dataclass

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
from nnassay.numerics._tape import Step, Value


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
