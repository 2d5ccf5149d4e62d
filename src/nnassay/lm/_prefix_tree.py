"""The fast path for any items: a tree of tokens, in which each distinct prefix is computed once.

Each token of the tree has a slot, which holds its keys and values at every layer. A row of a batch
is a run of new tokens, and it attends to its ancestors' slots. Unedited tokens stay from call to
call, with their states where an edit may start from them. An edit branches off at the first token
that it changes, and runs only the blocks above it. Its tokens stay for the next step of its answer,
until other edits need their slots.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from nnassay.lm._edit_sets import BatchEdits, Case, Edits
from nnassay.lm._model import TOKENS_A_PASS, LanguageModel, columns_of, table_of
from nnassay.lm._stand_ins import Shortcuts
from nnassay.lm._text import Tokens, common_length

OTHER_STATE = "some of its blocks keep a state other than their own keys and values"

# Slot 0 is the root. It holds zeros, and stands for padding too.
_ROOT = 0
_SHARE_FOR_EDITS = 0.25


class Chunk(NamedTuple):
    """What the head needs to score some cases.

    Attributes:
        members: The cases, by index.
        places: For each of them, its rows of `features`, from the prompt's last token on.
    """

    members: list[int]
    features: Tensor
    places: list[Sequence[int]]


Step = Callable[[Sequence[Case]], Tensor]
"""The features of each case's last token. The cases may grow from one call to the next."""


class _Run(NamedTuple):
    """The tokens of a sequence from `start` on, which are new. `slots` are the whole sequence's."""

    case: int
    tokens: Tokens
    slots: list[int]
    start: int


class PrefixTree:
    """Holds at most about `model.memory` bytes, or one item if that is more."""

    def __init__(self, model: LanguageModel) -> None:
        self._model, self._shortcuts = model, Shortcuts(model)
        self._state_bytes = model.depth * model.width * model.dtype.itemsize
        self._slot_bytes = 2 * self._state_bytes
        self._has_run = False
        self.clear()

    def clear(self) -> None:
        self._unedited: dict[tuple[int, int, bool], int] = {}
        self._edited: dict[tuple[Any, ...], int] = {}
        self._top_rows: dict[int, int] = {}
        self._free_slots: list[int] = []
        self._state_rows: dict[int, int] = {}
        self._keys_and_values: dict[int, list[Tensor]] = {}
        self._states: dict[int, Tensor] = {}
        self._edited_top = torch.empty(0)
        self._held: tuple[int, int] | None = None

    def forget_edits(self) -> None:
        """Frees the edited tokens' slots, and lets go of the edits themselves."""
        self._free_slots += self._edited.values()
        self._edited, self._top_rows = {}, {}

    def hold(self, cases: Sequence[Case]) -> None:
        """Keeps these unedited cases if they fit, and forgets all else.

        Each call must give the same cases. What follows it then never depends on what came
        before it, even in rounding.
        """
        if self._held is not None:
            tokens, states = self._held
            self._unedited = dict(islice(self._unedited.items(), tokens))
            self._state_rows = dict(islice(self._state_rows.items(), states))
            self._edited, self._top_rows, self._free_slots = {}, {}, []
            return
        if not self._has_run and len(list(self.groups(cases))) > 1:
            # Only a pass shows how much memory a token takes.
            self._prefill([cases[0]._replace(prompt=cases[0].prompt[:1], more=())], skip=True)
        self.clear()
        if len(list(self.groups(cases))) == 1:
            self._prefill(cases, skip=True)
            self._held = len(self._unedited), len(self._state_rows)

    def logits(self, features: Tensor, among: Tensor | None = None) -> Tensor:
        return self._shortcuts.logits(features, among)

    def features(self, cases: Sequence[Case]) -> Iterator[Chunk]:
        """The last block's states, for the cases in any order."""
        groups = list(self.groups(cases))
        # A lone edit set pays for an unedited pass only if that can stay for the next call.
        skip = len(groups) == 1 or len({case.edits for case in cases}) > 1
        skip = skip and not self._are_a_few_strays(cases)
        for group in groups:
            own = [cases[i] for i in group]
            paths = self._prefill(own, skip=skip)
            if plain := [k for k, case in enumerate(own) if not case.edits.changes]:
                rows = [self._rows_of(paths[k][len(own[k].prompt) - 1 :]) for k in plain]
                yield chunk_of([group[k] for k in plain], self._states[self._model.depth - 1], rows)
            edited = [k for k, case in enumerate(own) if case.edits.changes]
            for chunk in self._edit_chunks(own, edited, by_layer=skip):
                needed = sum(_edited_tokens(own[k]) for k in chunk)
                if len(self._edited) + needed > self._most_edited:
                    self.forget_edits()
                layer = min(own[k].edits.unchanged for k in chunk) if skip else -1
                rows = self._branch([own[k] for k in chunk], [paths[k] for k in chunk], layer)
                rows = [row[-len(own[k].more) - 1 :] for k, row in zip(chunk, rows, strict=True)]
                yield chunk_of([group[k] for k in chunk], self._edited_top, rows)

    def states(self, cases: Sequence[Case]) -> Iterator[tuple[int, Tensor]]:
        """Each unedited case's index, and its states from the prompt's last token on."""
        for group in self.groups(cases):
            own = [cases[i] for i in group]
            for i, case, path in zip(group, own, self._prefill(own, skip=True), strict=True):
                rows = torch.tensor(self._rows_of(path[len(case.prompt) - 1 :]))
                yield i, torch.stack([self._states[k][rows] for k in range(self._model.depth)])

    def generating(self, cases: Sequence[Case], room: int) -> Iterator[tuple[list[int], Step]]:
        """Batches of cases that fit in memory with `room` more tokens each, and their step."""
        for group in self.groups(cases):
            own = [cases[i] for i in group]
            paths = self._prefill(own, skip=False, generating=True)
            known = {(c.prompt, c.edits): path for c, path in zip(own, paths, strict=True)}
            for chunk in self._edit_chunks(own, range(len(own)), by_layer=False, room=room):
                self.forget_edits()
                yield [group[k] for k in chunk], partial(self._step, known)

    def _step(self, known: dict[Any, list[int]], cases: Sequence[Case]) -> Tensor:
        rows = self._branch(cases, [known[case.prompt, case.edits] for case in cases], -1)
        return self._edited_top[torch.tensor([row[-1] for row in rows])]

    def groups(self, cases: Sequence[Case], room: int = 0) -> Iterator[list[int]]:
        """Cases whose unedited tokens fit in memory together, with `room` more tokens each."""
        spare = room * (self._slot_bytes + self._state_bytes)
        by_prompt = defaultdict(list)
        for i, case in enumerate(cases):
            by_prompt[case.prompt].append(i)
        group: list[int] = []
        used, before = 0, Tokens()
        for prompt in sorted(by_prompt):
            own = [cases[i] for i in by_prompt[prompt]]
            first = min(edits.first(len(prompt)) for edits in {case.edits for case in own})
            by_more = defaultdict(list)
            for i in by_prompt[prompt]:
                by_more[cases[i].more].append(i)
            # Texts all have the start token as their prompt, so even one prompt may be too much.
            for more in sorted(by_more):
                tokens = prompt + more
                cost = self._bytes(tokens, first, common_length(before, tokens)) + spare
                if group and used + cost > self._budget:
                    yield group
                    group, used, cost = [], 0, self._bytes(tokens, first, 0) + spare
                group += by_more[more]
                used, before = used + cost, tokens
        if group:
            yield group

    def _are_a_few_strays(self, cases: Sequence[Case]) -> bool:
        """Whether these are few edited tokens, of which some go on past a cached sequence.

        One pass through every block is then quicker than an unedited pass and an edited one.
        """
        if len(cases) > 2 * TOKENS_A_PASS or sum(map(_edited_tokens, cases)) > 2 * TOKENS_A_PASS:
            return False
        nodes, strays = self._unedited, False
        for prompt, more, edits in cases:
            slot = _ROOT
            for position, token in enumerate(prompt + more):
                slot = nodes.get((slot, token, False)) or nodes.get((slot, token, True)) or _ROOT
                if slot == _ROOT and position >= len(prompt):
                    strays = True
                    break
                if slot == _ROOT or not edits.changes:
                    return False
        return strays

    def _bytes(self, tokens: Tokens, first: int, shared: int) -> int:
        with_states = len(tokens) - max(first, shared)
        return (len(tokens) - shared) * self._slot_bytes + with_states * self._state_bytes

    @property
    def _budget(self) -> float:
        return (1 - _SHARE_FOR_EDITS) * self._model.memory

    @property
    def _most_edited(self) -> float:
        return _SHARE_FOR_EDITS * self._model.memory / self._slot_bytes

    @property
    def _slots(self) -> int:
        """How many there are, in use or free."""
        return 1 + len(self._unedited) + len(self._edited) + len(self._free_slots)

    def _new_slot(self) -> int:
        return self._free_slots.pop() if self._free_slots else self._slots

    def _edit_chunks(
        self, cases: Sequence[Case], members: Sequence[int], *, by_layer: bool, room: int = 0
    ) -> Iterator[list[int]]:
        """Cases whose edited tokens fit in memory together, and with `by_layer` start alike."""
        most = self._most_edited
        # Each edit set's cases stay together, and in order.
        of_edits, tokens = defaultdict(list), Counter[int]()
        for k in members:
            of_edits[cases[k].edits].append(k)
            tokens[cases[k].edits.unchanged] += _edited_tokens(cases[k])

        starts = self._starts(tokens)

        def layer(edits: Edits) -> int:
            return starts[edits.unchanged] if by_layer else -1

        for _, alike in groupby(sorted(of_edits, key=layer), key=layer):
            chunk: list[int] = []
            used = 0
            for edits in alike:
                before = Tokens()
                for k in of_edits[edits]:
                    prompt, alone = cases[k].prompt, _edited_tokens(cases[k]) + room
                    first, cost = edits.first(len(prompt)), alone
                    if (most_shared := len(prompt) - edits.reach) > first:
                        cost -= max(min(common_length(before, prompt), most_shared) - first, 0)
                    if chunk and used + cost > most:
                        yield chunk
                        chunk, used, cost = [], 0, alone
                    chunk.append(k)
                    used, before = used + cost, prompt
            yield chunk

    def _starts(self, tokens: Mapping[int, int]) -> dict[int, int]:
        """The layer that each layer's tokens start from: a lower one, if its passes are cheaper."""
        starts, start = {}, None
        for layer in sorted(tokens):
            own_pass = TOKENS_A_PASS * (self._model.depth - layer)
            if start is None or tokens[layer] * (layer - start) > own_pass:
                start = layer
            starts[layer] = start
        return starts

    def _prefill(
        self, cases: Sequence[Case], *, skip: bool, generating: bool = False
    ) -> list[list[int]]:
        """Computes the unedited tokens that each case needs, and returns their slots.

        Args:
            skip: Whether edits will start from the unedited states of the tokens they change.
        """
        firsts = [case.edits.first(len(case.prompt)) for case in cases]
        whole = [
            (skip and case.edits.unchanged >= 0) or not (case.edits.changes or generating)
            for case in cases
        ]
        kept_from = {case.prompt: len(case.prompt) for case in cases}
        for case, first, is_whole in zip(cases, firsts, whole, strict=True):
            if is_whole:
                kept_from[case.prompt] = min(kept_from[case.prompt], first)
        wanted = [
            (c.prompt + c.more if is_whole else c.prompt[:first], kept_from[c.prompt])
            for c, first, is_whole in zip(cases, firsts, whole, strict=True)
        ]
        # Longest first, a run is longer than all that branch off it, and so is batched before them.
        distinct = sorted(dict.fromkeys(wanted), key=lambda each: -len(each[0]))
        with self._cleared_on_failure():
            was_used = bool(self._unedited)
            runs = [self._insert(*each) for each in distinct]
            used = (
                len(self._unedited) * self._slot_bytes + len(self._state_rows) * self._state_bytes
            )
            if was_used and used > self._budget and any(r.start < len(r.tokens) for r in runs):
                self.clear()
                runs = [self._insert(*each) for each in distinct]
            for batch in self._batches(runs):
                self._run_unedited(batch)
        paths = {each: run.slots for each, run in zip(distinct, runs, strict=True)}
        return [paths[each] for each in wanted]

    @contextmanager
    def _cleared_on_failure(self) -> Iterator[None]:
        """Tokens get their slots before the pass that fills them."""
        try:
            yield
        except BaseException:
            self.clear()
            raise

    def _insert(self, tokens: Tokens, kept_from: int) -> _Run:
        """Gives each token a slot, and from `kept_from` on a row for its states too."""
        nodes, slots, slot, start = self._unedited, [], _ROOT, len(tokens)
        for position, token in enumerate(tokens):
            kept = position >= kept_from
            key = slot, token, kept
            slot = nodes.get(key) or nodes.get((slot, token, True)) or _ROOT
            if slot == _ROOT:
                slot = nodes[key] = self._new_slot()
                start = min(start, position)
                if kept:
                    self._state_rows[slot] = len(self._state_rows)
            slots.append(slot)
        return _Run(0, tokens, slots, start)

    def _rows_of(self, slots: Iterable[int]) -> list[int]:
        return [self._state_rows[slot] for slot in slots]

    def _run_unedited(self, batch: Sequence[_Run]) -> None:
        model = self._model
        places = [
            (r, column, self._state_rows[slot])
            for r, run in enumerate(batch)
            for column, slot in enumerate(run.slots[run.start :])
            if slot in self._state_rows
        ]
        rows, columns, targets = columns_of(places, 3)

        def keep(layer: int, hidden: Tensor) -> Tensor:
            taken = hidden[rows, columns].to(model.device)
            self._states[layer] = _with_room(self._states.get(layer), len(self._state_rows), taken)
            self._states[layer][targets] = taken
            return hidden

        with ExitStack() as stack:
            if not self._has_run:
                stack.enter_context(self._shortcuts.learning())
            stack.enter_context(model.editing({k: partial(keep, k) for k in range(model.depth)}))
            self._pass(batch)
        if len(self._keys_and_values) < model.depth:
            raise NotImplementedError(OTHER_STATE)
        self._has_run = True
        self._slot_bytes = sum(p[0].nbytes for both in self._keys_and_values.values() for p in both)

    def _branch(
        self, cases: Sequence[Case], paths: Sequence[list[int]], layer: int
    ) -> list[list[int]]:
        """Computes the edited tokens, and returns each case's rows of `_edited_top`.

        Args:
            paths: Each case's unedited slots.
            layer: The layer whose unedited states they start from; -1 to run every block.
        """
        nodes, tops = self._edited, self._top_rows
        runs, found = [], [list[int]() for _ in cases]
        for k in sorted(range(len(cases)), key=lambda k: -len(cases[k].prompt + cases[k].more)):
            prompt, more, edits = cases[k]
            tokens, first, back = prompt + more, edits.first(len(prompt)), -edits.reach - 1
            slots, start = paths[k][:first], len(tokens)
            for position in range(first, len(tokens)):
                # Near the prompt's end, an edit tells equal prefixes of two prompts apart.
                offset = max(position - len(prompt), back)
                key = slots[-1] if slots else _ROOT, tokens[position], offset, edits
                if key not in nodes:
                    nodes[key] = self._new_slot()
                    tops[nodes[key]] = len(tops)
                    start = min(start, position)
                slots.append(nodes[key])
            runs.append(_Run(k, tokens, slots, start))
            found[k] = [tops[slot] for slot in slots[first:]]
        with self._cleared_on_failure():
            for batch in self._batches(runs):
                top = self._run_edited(batch, cases, paths, layer).to(self._model.device)
                places = [
                    (r, column, tops[slot])
                    for r, run in enumerate(batch)
                    for column, slot in enumerate(run.slots[run.start :])
                ]
                rows, columns, targets = columns_of(places, 3)
                held = self._edited_top if len(self._edited_top) else None
                self._edited_top = _with_room(held, len(nodes), top[0])
                self._edited_top[targets] = top[rows, columns]
        return found

    def _run_edited(
        self, batch: Sequence[_Run], cases: Sequence[Case], paths: Sequence[list[int]], layer: int
    ) -> Tensor:
        edits = BatchEdits([(cases[run.case], run.start) for run in batch])
        with ExitStack() as stack:
            if layer >= 0:
                self._copy_unedited(batch, paths, layer)
                rows = [self._rows_of(paths[run.case][run.start :]) for run in batch]
                padded = [row + row[:1] * (len(rows[0]) - len(row)) for row in rows]
                states = edits.apply_now(layer, self._states[layer][table_of(padded, len(rows[0]))])
                if layer == self._model.depth - 1:
                    return states
                stack.enter_context(self._shortcuts.starting_from(layer, states))
            elif not self._has_run:
                stack.enter_context(self._shortcuts.learning())
            stack.enter_context(edits.hooks())
            return self._pass(batch)

    def _copy_unedited(self, batch: Sequence[_Run], paths: Sequence[list[int]], layer: int) -> None:
        """Fills the new slots at the blocks that are skipped, which a later token may run."""
        pairs = (
            pair
            for run in batch
            for pair in zip(paths[run.case][run.start :], run.slots[run.start :], strict=True)
        )
        sources, targets = columns_of(pairs, 2)
        for skipped in range(layer + 1):
            pools = self._keys_and_values[skipped]
            for i, pool in enumerate(pools):
                taken = pool.index_select(0, sources.to(pool.device))
                pools[i] = _with_room(pool, self._slots, taken)
                pools[i].index_copy_(0, targets.to(pool.device), taken)

    def _batches(self, runs: Iterable[_Run]) -> Iterator[list[_Run]]:
        model = self._model

        @cache
        def most(past: int, width: int) -> int:
            # Some models cut their mask from a table as wide as their window.
            if past + width > model.context:
                return 1
            return model.batch_size(width, extra=16 * model.width * (past + width))

        due = [run for run in runs if len(run.tokens) > run.start]
        pasts, lengths = [run.start for run in due], [len(run.tokens) - run.start for run in due]
        for batch in model.batches_after(pasts, lengths, most):
            yield [due[i] for i in batch]

    def _pass(self, batch: Sequence[_Run]) -> Tensor:
        """The last block's output. Ancestors are aligned on the right, for a sliding window."""
        model = self._model
        ids = model.pad([run.tokens[run.start :] for run in batch])
        past, width = max(run.start for run in batch), ids.shape[1]
        rows = [[_ROOT] * (past - run.start) + run.slots for run in batch]
        slots = table_of((row + [_ROOT] * (past + width - len(row)) for row in rows), past + width)
        stored = _SlotCache(self._keys_and_values, self._slots, slots, past)
        inputs = {"input_ids": ids, "use_cache": True, model.cache_argument: stored}
        if past:
            starts = torch.tensor([run.start for run in batch], device=model.device)[:, None]
            columns = torch.arange(past + width, device=model.device)
            inputs["attention_mask"] = (columns >= past - starts).long()
            inputs["position_ids"] = (starts + columns[:width]).clamp(max=model.context - 1)
        return model.run_blocks(model.depth - 1, **inputs)


class _SlotCache(DynamicCache):  # type: ignore[misc]
    """Stores a batch's keys and values in their slots, and serves each row those of its path.

    Storing comes first at each layer, so a row may follow another row of the same batch.

    Args:
        pools: Each layer's keys and values, as [slot, head, size].
        slots: [row, past + new], the slot of each place.
    """

    def __init__(self, pools: dict[int, list[Tensor]], size: int, slots: Tensor, past: int) -> None:
        super().__init__()
        self._pools, self._size, self._past = pools, size, past
        rows, columns = (slots[:, past:] != _ROOT).nonzero().T
        self._indices = [slots, rows, columns, slots[:, past:][rows, columns]]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._past

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self._past

    def get_mask_sizes(self, query: int | Tensor, layer_idx: int = 0) -> tuple[int, int]:
        return self._past + (query if isinstance(query, int) else len(query)), 0

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        self._indices = [each.to(keys.device) for each in self._indices]
        slots, rows, columns, targets = self._indices
        olds: Sequence[Tensor | None] = self._pools.get(layer_idx, [None, None])
        pools = []
        for old, new in zip(olds, (keys, values), strict=True):
            taken = new[rows, :, columns]
            pools.append(_with_room(old, self._size, taken).index_copy_(0, targets, taken))
        self._pools[layer_idx] = pools
        if not self._past:
            return keys, values
        gathered = (pool.index_select(0, slots.flatten()) for pool in pools)
        return tuple(each.unflatten(0, slots.shape).transpose(1, 2) for each in gathered)


def _edited_tokens(case: Case) -> int:
    return len(case.prompt) + len(case.more) - case.edits.first(len(case.prompt))


def _with_room(held: Tensor | None, size: int, like: Tensor) -> Tensor:
    """`held`, or a longer copy if it has fewer than `size` rows. A new one starts with zeros."""
    if held is not None and len(held) >= size:
        return held
    grown = like.new_empty(size + size // 8 + 1, *like.shape[1:])
    if held is None:
        grown[0] = 0
    else:
        grown[: len(held)] = held
    return grown


def chunk_of(members: list[int], states: Tensor, rows: Sequence[Sequence[int]]) -> Chunk:
    """Each distinct row goes to the head once."""
    places = {row: place for place, row in enumerate(dict.fromkeys(r for own in rows for r in own))}
    features = states[torch.tensor(list(places))]
    return Chunk(members, features, [[places[row] for row in own] for own in rows])
