"""Finds where two computations part, by their values, since their graphs need not be alike.

In float64, a number that both compute comes out the same to twelve digits, whatever the route and
wherever it stands in its tensor. An operation is *found* if the other side has its numbers too,
and *lost* if not. The fault is at the earliest lost one that the wrong outputs depend on.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnassay.numerics._distances import as_real, largest
from nnassay.numerics._internals import pytree
from nnassay.numerics._ops import tensors_in
from nnassay.numerics._tape import Step, Value
from nnassay.numerics.forward._computation import Run
from nnassay.numerics.forward._precise import telling

_DIGITS = 1e-12
_SAMPLE = 2048
_NEAR = 0.05
"""Two tensors that are closer than this are taken for the same quantity."""
SLIGHT = 3 * torch.finfo(torch.float32).eps
"""A difference that is no more than this, as from a constant typed to 8 digits, is no fault."""
# These can give the right result from a partly wrong input.
_FORGIVING = {"amax", "amin", "max", "min", "topk", "max_pool2d_with_indices"}


class _Status(Enum):
    FOUND = "found"
    LOST = "lost"
    UNCLEAR = "unclear"


@dataclass(frozen=True)
class Parting:
    """The operations of the two sides at which they part, and how far apart they are there.

    Attributes:
        rearranged: Both have all the same numbers, and `candidate` is only its last operation.
        setting: In words, the argument in which the two operations differ.
    """

    reference: Step | None
    candidate: Step | None
    gap: float = math.nan
    rearranged: bool = False
    setting: str = ""


class Trace:
    """A taped precise run, arranged to be searched.

    Attributes:
        movement: How far each step's result moves when the private operands are nudged.
    """

    def __init__(self, run: Run, wrong: Iterable[str]) -> None:
        assert run.mode.tape
        self.mode, self._tape = run.mode, run.mode.tape
        self.steps = [step for step in self._tape.steps if self.results(step)]
        self.ends = [step for name in wrong for step in _makers(run.ends[name])]
        self.movement: dict[Step, float] = {}
        self.parents = {
            step: [maker for value in step.inputs for maker in _makers(value)]
            for step in self.steps
        }
        self._link_opaque_steps()
        self.by_shape: dict[torch.Size, list[Step]] = defaultdict(list)
        for step in self.steps:
            self.by_shape[self.result(step).shape].append(step)

    def results(self, step: Step) -> list[Tensor]:
        values = self._tape.results.get(step, ())
        return [as_real(value.shadow) for value in values if value.shadow.numel()]

    def result(self, step: Step) -> Tensor:
        return self.results(step)[0]

    def compare_with(self, nudged: Run) -> None:
        moved = Trace(nudged, ())
        for step, other in zip(self.steps, moved.steps, strict=False):
            if step.op is not other.op:
                break
            if step in self.mode.tainted and self.result(step).shape == moved.result(other).shape:
                self.movement[step] = _apart(self.result(step), moved.result(other))

    @cached_property
    def numbers(self) -> np.ndarray[Any, Any]:
        """The sizes of all that it computed or read, sorted. Large weights are left out."""
        read = {
            value.shadow.untyped_storage(): as_real(value.shadow)
            for step in self.steps
            for value in step.inputs
            if not value.sources and value.shadow.numel() <= 2**16
        }
        tensors = [*read.values(), *(each for step in self.steps for each in self.results(step))]
        sizes = np.concatenate([[0, math.inf], *(x.abs().cpu().numpy().ravel() for x in tensors)])
        sizes.sort()
        return sizes

    @cached_property
    def samples(self) -> dict[torch.Size, Tensor]:
        """A row for each step of a shape: its result at some fixed places."""
        return {
            shape: torch.stack([_sample(self.result(step), 64) for step in steps])
            for shape, steps in self.by_shape.items()
        }

    def near(self, values: Tensor, within: float) -> list[tuple[Step, Tensor]]:
        """The steps whose result may be within this relative distance, entry for entry."""
        if values.shape not in self.by_shape:
            return []
        own, rows = _sample(values, 64), self.samples[values.shape]
        close = (rows - own).norm(dim=1) <= 3 * within * own.norm()
        steps = self.by_shape[values.shape]
        return [(steps[i], self.result(steps[i])) for i in close.nonzero().flatten().tolist()]

    def _link_opaque_steps(self) -> None:
        """What NumPy or a compiled kernel read is unknown, but no later operation used it."""
        used = {parent for parents in self.parents.values() for parent in parents}
        unused: list[Step] = []
        for step in self.steps:
            if step in self.mode.opaque and not step.inputs and self.result(step).numel() > 1:
                self.parents[step], unused = unused, []
            if step not in used:
                unused.append(step)


class _Search:
    """Sorts one side's operations by whether the other side has their numbers.

    Args:
        share: Of the outputs' entries that are wrong.
    """

    def __init__(self, own: Trace, other: Trace, share: float) -> None:
        self._own, self._other, self._share = own, other, share
        self._known: dict[Step, _Status] = {}
        self._most_moved = max(other.movement.values(), default=0.0)

    def lost(self) -> list[Step]:
        """Those that lead to a wrong output and whose difference nothing undoes, earliest first."""
        live, lost = set(self._own.ends), []
        for step in reversed(self._own.steps):
            if step in live and self._status(step) is not _Status.FOUND:
                live.update(self._own.parents[step])
                if self._status(step) is _Status.LOST:
                    lost.append(step)
        harmless = self._harmless(lost[-1]) if lost else set()
        return [step for step in lost[::-1] if step not in harmless] or lost[::-1]

    def _harmless(self, first: Step) -> set[Step]:
        """Steps from which a found result was computed, such as a table in another layout."""
        steps, harmless = self._own.steps, set[Step]()
        for step in reversed(steps[steps.index(first) :]):
            size, kind = self._own.result(step).numel(), step.traits
            if kind.name in _FORGIVING or kind.stepwise:
                continue
            if step in harmless or (
                not kind.moves and size >= 16 and self._status(step) is _Status.FOUND
            ):
                for value in step.inputs:
                    read = min(size, value.shadow.numel()) if kind.moves else value.shadow.numel()
                    harmless.update(
                        made.step
                        for made in value.sources
                        if made.step and made.shadow.numel() <= read
                    )
        return harmless

    def _status(self, step: Step) -> _Status:
        if step not in self._known:
            self._known[step] = self._judged(step)
        return self._known[step]

    def _judged(self, step: Step) -> _Status:
        values = self._own.result(step)
        missing = self._missing(_sample(values, _SAMPLE))
        if not missing and values.numel() > _SAMPLE:
            missing = self._missing(values.flatten())
        if missing is None or (step in self._own.mode.opaque and values.numel() == 1):
            return _Status.UNCLEAR
        if not missing:
            return _Status.FOUND
        own = self._own.movement.get(step, 0.0)
        ratios = [
            _apart(values, theirs) / (own + self._other.movement.get(each, 0.0) + SLIGHT / 3)
            for each, theirs in self._other.near(values, own + self._most_moved + SLIGHT)
        ]
        if min(ratios, default=math.inf) <= 3:
            return _Status.FOUND if min(ratios) <= 1 else _Status.UNCLEAR
        # Where only this side has a tensor of this shape, its other entries may be padding.
        peers = self._other.by_shape.get(values.shape, ())
        padded = all(each.traits.name != step.traits.name for each in peers)
        return _Status.FOUND if padded and missing < 0.75 * self._share else _Status.LOST

    def _missing(self, values: Tensor) -> float | None:
        """The share of them that the other side lacks. None if any computation would have them."""
        sizes = np.sort(values[telling(values)].abs().cpu().numpy())
        if not len(sizes):
            return None
        numbers, slack = self._other.numbers, _DIGITS * (sizes + sizes[len(sizes) // 2])
        return float(np.mean(numbers[np.searchsorted(numbers, sizes - slack)] > sizes + slack))


def first_parting(reference: Trace, candidate: Trace, share: float) -> Parting:
    """The earliest lost operation of each side. One that only leaves a step out may have none."""
    searches = _Search(reference, candidate, share), _Search(candidate, reference, share)
    theirs, ours = (next(iter(search.lost()), None) for search in searches)
    if theirs or ours:
        return Parting(theirs, ours)
    return Parting(None, candidate.ends[-1] if candidate.ends else None, rearranged=True)


def parting_under_noise(reference: Trace, candidate: Trace) -> Parting | None:
    """A fault that is smaller than the rounding of private operands, but cannot be due to it.

    One operation stands on both sides, and the two results are a little apart. Either nothing
    private came before it, or it has another setting, such as an epsilon, on each side.
    """
    theirs = set(_Search(reference, candidate, 0).lost())
    for step in _Search(candidate, reference, 0).lost():
        if step.traits.moves or step in candidate.mode.opaque:
            continue
        values = candidate.result(step)
        peers = [
            (gap, peer)
            for peer, result in reference.near(values, _NEAR)
            if peer.op is step.op and (gap := _apart(values, result, largest_too=False)) < _NEAR
        ]
        if not peers:
            continue
        gap, peer = min(peers, key=lambda pair: pair[0])
        if peer not in theirs or peer in reference.mode.opaque:
            continue
        if step in candidate.mode.tainted or peer in reference.mode.tainted:
            if any(not _other_settings(step, each) for _, each in peers):
                continue
            gap = _effect_of(_other_settings(step, peer), step, candidate)
        if gap > SLIGHT:
            return Parting(peer, step, gap)
    return None


def parting_by_setting(reference: Trace, candidate: Trace) -> Parting | None:
    """One operation on the same numbers, with clearly another setting, however small its effect.

    A wrong epsilon in one late block can move the outputs less than a constant typed to 8 digits.
    """
    live = set(candidate.ends)
    for step in reversed(candidate.steps):
        if step in live:
            live.update(candidate.parents[step])
    for step in candidate.steps:
        own = _settings(step)
        if step not in live or step.traits.moves or all(type(x) is int for x in own.values()):
            continue
        values = candidate.result(step)
        peers = [(peer, _apart(values, theirs)) for peer, theirs in reference.near(values, 1e-4)]
        if any(gap <= _DIGITS for _, gap in peers):
            continue
        for peer, gap in peers:
            if peer.op is not step.op or not _same_inputs(step, peer):
                continue
            for name, theirs in _other_settings(step, peer).items():
                if isinstance(theirs, str) or not math.isclose(own[name], theirs, rel_tol=0.01):
                    setting = f"one has {own[name]!r} and the other {theirs!r}"
                    return Parting(peer, step, gap, setting=setting)
    return None


def _same_inputs(step: Step, peer: Step) -> bool:
    return len(step.inputs) == len(peer.inputs) and all(
        a.shadow.shape == b.shadow.shape and _apart(as_real(a.shadow), as_real(b.shadow)) <= _DIGITS
        for a, b in zip(step.inputs, peer.inputs, strict=True)
    )


def _other_settings(step: Step, peer: Step) -> dict[str, Any]:
    """The peer's real-valued and named settings, where they are not the step's."""
    own, theirs = _settings(step), _settings(peer)
    return {
        name: theirs[name]
        for name in own.keys() & theirs.keys()
        if own[name] != theirs[name] and not all(isinstance(x[name], int) for x in (own, theirs))
    }


def _settings(step: Step) -> dict[str, Any]:
    given = {
        argument.name: step.plain[i]
        if i < len(step.plain)
        else step.options.get(argument.name, argument.default_value)
        for i, argument in enumerate(step.op._schema.arguments)
    }
    return {name: each for name, each in given.items() if type(each) in (int, float, str)}


def _effect_of(settings: dict[str, Any], step: Step, trace: Trace) -> float:
    """How far the step's result moves when it is run again with these settings."""
    args, options = trace.mode.calls[step]
    names = [argument.name for argument in step.op._schema.arguments]
    results = []
    for changes in ({}, settings):
        given = [changes.get(name, each) for name, each in zip(names, args, strict=False)]
        named = options | {k: v for k, v in changes.items() if k not in names[: len(args)]}
        if step.traits.written:
            given, named = pytree.tree_map_only(Tensor, Tensor.clone, (given, named))
        with torch.no_grad(), torch.random.fork_rng([]):
            results.append(as_real(next(tensors_in(step.op(*given, **named)))))
    return _apart(*results, largest_too=False)


def _makers(value: Value) -> list[Step]:
    return [made.step for made in value.sources if made.step]


def _sample(values: Tensor, count: int) -> Tensor:
    """Its entries at places that depend on its size alone. Fill values read as 0."""
    size = values.numel()
    places = torch.arange(min(size, count)) * (2_147_483_647 if size > count else 1) % size
    taken = values.take(places.to(values.device)).cpu()
    return taken.where(telling(taken) | (taken.abs() == 1), 0)


def _apart(first: Tensor, second: Tensor, *, largest_too: bool = True) -> float:
    """The relative distance, in the Euclidean norm or the maximum norm, apart from fill values."""
    first, second = (x.where(telling(x) | (x.abs() == 1), 0) for x in (first, second.to(first)))
    gap = first - second
    if not gap.any():
        return 0.0
    euclidean = (gap.norm() / torch.maximum(first.norm(), second.norm())).item()
    return (
        max(euclidean, largest(gap) / max(largest(first), largest(second)))
        if largest_too
        else euclidean
    )
