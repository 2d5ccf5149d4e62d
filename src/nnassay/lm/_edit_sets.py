"""Reads a set of edits: which tokens it changes, from which block up, and whether it batches.

A function that treats every token alone may be handed any tokens in any batch, which is what lets
sequences share passes and prefixes. Each function is tried on random states to see if it does.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from nnassay._errors import InputError
from nnassay.lm._model import LanguageModel, columns_of
from nnassay.lm._text import Tokens
from nnassay.sites import Site, Span, capture, edit, find_module, place_of


@dataclass(frozen=True)
class Edit:
    """`state <- vector` or `state <- state + vector`, at a block's output and the prompt's end.

    Attributes:
        vector: [width], or [item, width] to give each item its own.
    """

    layer: int
    vector: Tensor
    replace: bool


EditSet = Edit | Mapping[Any, Callable[[Tensor], Tensor]] | None
"""No edit, a vector at the prompt's last token, or a mapping as `nnassay.edit` takes."""

Places = list[tuple[int, int]]
"""Rows and columns of a batch."""

_PROBE_SHAPE = (2, 7)


@dataclass(frozen=True)
class _Vector:
    """The function of an `Edit`. Those of one batch and layer are applied together."""

    vector: Tensor
    replace: bool

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.vector.to(hidden) if self.replace else hidden + self.vector.to(hidden)


class Change(NamedTuple):
    """One function at one site.

    Attributes:
        layer: The block whose output it edits, if it is one.
    """

    site: Site
    function: Callable[[Tensor], Tensor]
    module: nn.Module
    layer: int | None

    def covered(self, prompt: int, length: int) -> Sequence[int]:
        """Its positions in a sequence of this length. Negative ones count from the prompt's end."""
        given = self.site.positions
        if given is None:
            return range(length)
        if isinstance(given, Span):
            start, stop = (
                max(prompt + each, 0) if each is not None and each < 0 else each
                for each in (given.start, given.stop)
            )
            return range(length)[start:stop]
        found = (each if each >= 0 else prompt + each for each in self.listed)
        return [each for each in found if 0 <= each < length]

    @property
    def listed(self) -> Sequence[int]:
        """The positions that it names one by one."""
        given = self.site.positions
        if given is None or isinstance(given, Span | slice):
            return ()
        return [given] if isinstance(given, int) else given


@dataclass(eq=False)
class Edits:
    """An edit set, read.

    Attributes:
        unchanged: The highest layer whose unedited output it can start from; -1 for none.
        route: `shared` if it may use the prefix tree, `batched` if it needs plain hooks, and
            `alone` if it must also see each sequence whole and by itself.
    """

    changes: Sequence[Change] = ()
    unchanged: int = -1
    route: Literal["shared", "batched", "alone"] = "shared"
    _firsts: dict[int, int] = field(default_factory=dict, repr=False)

    def first(self, prompt: int) -> int:
        """The first position that it changes, or the prompt's last if that comes sooner."""
        if prompt not in self._firsts:
            covered = filter(None, (change.covered(prompt, prompt) for change in self.changes))
            firsts = (min(each[:1] if isinstance(each, range) else each) for each in covered)
            self._firsts[prompt] = min(firsts, default=prompt - 1)
        return self._firsts[prompt]

    @cached_property
    def reach(self) -> int:
        """How far back from the prompt's end it counts."""
        named: list[int | None] = [-1]
        for change in self.changes:
            given = change.site.positions
            named += [given.start, given.stop] if isinstance(given, Span) else change.listed
        return -min(each for each in named if each is not None)

    def check_positions(self, prompt: int, length: int, who: str) -> None:
        """Raises `InputError` for a position that this sequence lacks."""
        for change in self.changes:
            for position in change.listed:
                if not -prompt <= position < length:
                    raise InputError(
                        f"{who}: The site '{change.site.path}' has no position {position} there, "
                        f"in a prompt of {prompt} tokens and an answer of {length - prompt}. "
                        "Negative positions count from the prompt's end."
                    )


class Case(NamedTuple):
    """A prompt followed by more tokens, under some edits."""

    prompt: Tokens
    more: Tokens
    edits: Edits


class EditReader:
    """Reads edit sets for one model, and remembers the shape at each site.

    Args:
        longest: The most tokens that a sequence has.
    """

    def __init__(self, model: LanguageModel, longest: int) -> None:
        self._model, self._longest = model, max(longest, 3)
        self._block_of = {m: i for i, block in enumerate(model.blocks) for m in block.modules()}
        self._probes: dict[Site, Tensor | None] = {}

    def for_items(self, given: EditSet, indices: Sequence[int], count: int) -> list[Edits]:
        """The edits of each of these items, of `count` in all."""
        if not isinstance(given, Edit):
            return [self.read(given)] * len(indices)
        model, vector = self._model, given.vector
        if tuple(vector.shape) not in ((model.width,), (count, model.width)):
            raise InputError(
                f"An edit's vector has shape {tuple(vector.shape)}. For {model.name} it must be "
                f"({model.width},), or ({count}, {model.width}) to give each item its own."
            )
        if not 0 <= given.layer < model.depth:
            raise InputError(
                f"{model.name} has no layer {given.layer}; its layers are 0 to {model.depth - 1}."
            )
        if vector.ndim == 1:
            return [self._of_vector(given, vector)] * len(indices)
        return [self._of_vector(given, vector[index]) for index in indices]

    def read(self, given: Mapping[Any, Callable[[Tensor], Tensor]] | None) -> Edits:
        if given is None:
            return Edits()
        if not isinstance(given, Mapping) or not all(map(callable, given.values())):
            raise InputError(
                f"An edit set cannot be {given!r:.60}. Give None, or a dict from a module's path "
                "or a Site to a function, as nnassay.edit takes."
            )
        changes = [self._change(key, function) for key, function in given.items()]
        if not all(map(self._treats_tokens_alone, changes)):
            return Edits(changes, route="alone")
        if not all(change.module in self._block_of for change in changes):
            return Edits(changes, route="batched")
        below = (self._block_of[c.module] - 1 if c.layer is None else c.layer for c in changes)
        return Edits(changes, min(below, default=-1))

    def _of_vector(self, given: Edit, vector: Tensor) -> Edits:
        function = _Vector(vector, given.replace)
        site = Site(self._model.sites[given.layer], positions=-1)
        return Edits(
            [Change(site, function, self._model.blocks[given.layer], given.layer)], given.layer
        )

    def _change(self, key: str | Site, function: Callable[[Tensor], Tensor]) -> Change:
        site = key if isinstance(key, Site) else Site(key)
        module = find_module(self._model.outer, site.path)
        layer = self._block_of.get(module)
        is_block = layer is not None and self._model.blocks[layer] is module
        is_output = site.side == "output" and site.element in (None, 0) and site.call is None
        return Change(site, function, module, layer if is_block and is_output else None)

    def _treats_tokens_alone(self, change: Change) -> bool:
        probe = self._probe(change)
        if probe is None:
            return False
        given = change.site.positions
        if isinstance(given, int):
            probe = probe.flatten(0, 1)
            singly, flat = probe, probe
        else:
            if change.listed:
                probe = probe.flatten(0, 1)[: 2 * len(change.listed)].unflatten(0, (2, -1))
            flat = probe.flatten(0, 1)
            singly = flat[:, None]

        def result(states: Tensor) -> Tensor:
            new = change.function(states.clone()).expand_as(states)
            return new.reshape(-1, *flat.shape[1:]).float()

        # If it fails here, it runs alone, and there it works or its own error shows.
        with suppress(Exception):
            whole = result(probe)
            allowed = max(1e-5, 2 * torch.finfo(probe.dtype).eps) * (whole.abs().max() + 1)
            errors = [result(singly.flip(0)).flip(0) - whole, result(singly[:1]) - whole[:1]]
            return all(bool(error.abs().max() <= allowed) for error in errors)
        return False

    def _probe(self, change: Change) -> Tensor | None:
        """Random states as the site holds them; None unless those are [sequence, token, ...]."""
        site = replace(change.site, positions=None)
        if site.call is not None or self._model.virtual_tokens:
            return None
        if site not in self._probes:
            self._probes[site] = None
            if (seen := self._sample(site, change)) is not None:
                generator = torch.Generator().manual_seed(0)
                shape = (2, self._longest, *seen.shape[2:])
                self._probes[site] = torch.randn(shape, generator=generator).to(seen)
        return self._probes[site]

    def _sample(self, site: Site, change: Change) -> Tensor | None:
        model = self._model
        if change.layer is not None:
            device = place_of(change.module)[0]
            return torch.empty(*_PROBE_SHAPE, model.width, dtype=model.dtype, device=device)
        ids = torch.full(_PROBE_SHAPE, model.codec.start, device=model.device)
        try:
            with capture(model.outer, [site]) as seen:
                model.plain_logits(ids)
        except InputError:
            return None
        found = seen[site]
        by_token = found.shape[:2] == _PROBE_SHAPE and _PROBE_SHAPE[1] not in found.shape[2:]
        return found if by_token and found.is_floating_point() else None


class BatchEdits:
    """The edits of one padded batch, each at the tokens of its own rows.

    Args:
        rows: Each row's case, and the position in it at which the row starts.
    """

    def __init__(self, rows: Sequence[tuple[Case, int]]) -> None:
        members = defaultdict(list)
        for r, (case, start) in enumerate(rows):
            members[case.edits].append((r, len(case.prompt), len(case.prompt + case.more), start))
        self._at: dict[Any, list[tuple[Change, Places]]] = defaultdict(list)
        for edits, own in members.items():
            for change in edits.changes:
                if isinstance(change.function, _Vector):
                    places = [(r, end - 1 - start) for r, end, _, start in own if end > start]
                else:
                    places = [
                        (r, position - start)
                        for r, prompt, length, start in own
                        for position in change.covered(prompt, length)
                        if position >= start
                    ]
                if places:
                    inner = change.module, change.site.side, change.site.element
                    key = inner if change.layer is None else change.layer
                    self._at[key].append((change, places))

    def apply_now(self, layer: int, states: Tensor) -> Tensor:
        """Edits a layer whose block will be skipped, in place."""
        return _edited(self._at.pop(layer, []), states)

    @contextmanager
    def hooks(self) -> Iterator[None]:
        """For one forward pass."""
        with ExitStack() as stack:
            for changes in self._at.values():
                change = changes[0][0]
                site = replace(change.site, path="", positions=None)
                stack.enter_context(edit(change.module, {site: partial(_edited, changes)}))
            yield


def _edited(changes: Sequence[tuple[Change, Places]], hidden: Tensor) -> Tensor:
    if vectors := [(c.function, own) for c, own in changes if isinstance(c.function, _Vector)]:
        rows, columns, which, replaces = columns_of(
            ((*place, k, f.replace) for k, (f, own) in enumerate(vectors) for place in own), 4
        )
        new = torch.stack([function.vector.to(hidden) for function, _ in vectors])[which]
        replaces = replaces[:, None].to(hidden.device, torch.bool)
        hidden[rows, columns] = torch.where(replaces, new, hidden[rows, columns] + new)
    for change, places in changes:
        if isinstance(change.function, _Vector):
            continue
        rows, columns = columns_of(places, 2)
        taken = hidden[rows, columns]
        given = taken if isinstance(change.site.positions, int) else taken[:, None]
        new = change.function(given).expand_as(given)
        hidden[rows, columns] = new.reshape(taken.shape).to(hidden)
    return hidden


@contextmanager
def editing_alone(model: LanguageModel, case: Case) -> Iterator[None]:
    """`nnassay.edit` for a pass of this one sequence, with its positions made absolute."""
    with ExitStack() as stack:
        for change in case.edits.changes:
            site = change.site
            if site.positions is not None:
                found = list(change.covered(len(case.prompt), len(case.prompt + case.more)))
                if not found:
                    continue
                site = replace(
                    site, positions=found[0] if isinstance(site.positions, int) else found
                )
            stack.enter_context(edit(model.outer, {site: change.function}))
        yield
