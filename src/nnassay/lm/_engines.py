"""Two ways to run prompts with a vector put at their last token: plain hooks, and the fast path.

An edit at a prompt's last position changes nothing before that position and nothing below its
layer. So the fast path computes the keys and values before it, and the unedited states from it
on, once, and then runs only the edited token and its draft, above the edited layer.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nnassay.lm._model import TOKENS_A_PASS, LanguageModel, Texts, batch_states, batched
from nnassay.lm._stand_ins import OTHER_STATE, PrefixCache, Prefixes, PrefixRecorder, Shortcuts
from nnassay.lm._text import Tokens, common_length

_SHORTEST_OPENING = 3


@dataclass(frozen=True)
class Edit:
    """`state <- vector` or `state <- state + vector`, at one block's output.

    Attributes:
        vector: [width], or [prompt, width] to give each prompt its own.
    """

    layer: int
    vector: Tensor
    replace: bool


class Row(NamedTuple):
    """A prompt, by its index, followed by draft tokens, under an edit or none.

    A start token in the draft is padding: the results from there on mean nothing.
    """

    prompt: int
    draft: Tokens
    edit: Edit | None


class Engine(Protocol):
    """The rows of one call have drafts of one length."""

    def batch_size(self, draft_length: int) -> int:
        """How many rows one call may take."""

    def features(self, rows: Sequence[Row]) -> Tensor:
        """[row, 1 + draft length, any]: what `logits` needs, from the prompt's last token on."""

    def logits(self, features: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Float32 logits from [n, any] features, over these tokens or over all."""


def changes(rows: Sequence[Row], positions: Tensor) -> dict[int, Callable[[Tensor], Tensor]]:
    """For each edited layer, what applies its rows' edits in place, each at its own position."""
    by_layer = defaultdict(list)
    for i, row in enumerate(rows):
        if row.edit:
            by_layer[row.edit.layer].append((i, row.edit, row.prompt))

    def change(layer: int, hidden: Tensor) -> Tensor:
        own = by_layer[layer]
        index = torch.tensor([i for i, _, _ in own])
        where = index, positions[index]
        vectors = [e.vector if e.vector.ndim == 1 else e.vector[prompt] for _, e, prompt in own]
        new = torch.stack(vectors).to(hidden)
        replace = torch.tensor([e.replace for _, e, _ in own], device=hidden.device)
        hidden[where] = torch.where(replace[:, None], new, hidden[where] + new)
        return hidden

    return {layer: partial(change, layer) for layer in by_layer}


class PlainEngine:
    """The whole sequence through the whole model. Slow, and right for any causal LM."""

    def __init__(self, model: LanguageModel, prompts: Sequence[Tokens]) -> None:
        self._model, self._prompts = model, prompts

    def batch_size(self, draft_length: int) -> int:
        tokens = max(map(len, self._prompts)) + draft_length
        return self._model.batch_size(tokens, extra=8 * tokens * self._model.codec.vocabulary)

    def features(self, rows: Sequence[Row]) -> Tensor:
        model = self._model
        batch = torch.arange(len(rows))
        last = torch.tensor([len(self._prompts[row.prompt]) - 1 for row in rows])
        ids = model.pad([self._prompts[row.prompt] + row.draft for row in rows])
        with model.editing(changes(rows, last)):
            logits = model.plain_logits(ids)
        return logits[batch[:, None], last[:, None] + torch.arange(len(rows[0].draft) + 1)]

    def logits(self, features: Tensor, tokens: Tensor | None = None) -> Tensor:
        return (features if tokens is None else features[:, tokens]).float()


class FastEngine:
    """Holds the prompts' keys and values, and their unedited states.

    Args:
        expected: For each prompt, the draft that it will most often be run with. States along
            any other draft cost one more pass through the lower layers.
    """

    def __init__(
        self, model: LanguageModel, prompts: Sequence[Tokens], expected: Sequence[Tokens]
    ) -> None:
        self._model, self._prompts, self._expected = model, prompts, expected
        self._shortcuts = Shortcuts(model)
        self._lengths = torch.tensor([len(prompt) - 1 for prompt in prompts], device=model.device)
        # Prefixes are aligned on the right, so that a sliding window sees the right tokens.
        longest = int(self._lengths.max())
        columns = torch.arange(longest, device=model.device) - (longest - self._lengths[:, None])
        self._mask = (columns >= 0).long()
        self._starts = [0, *accumulate(len(draft) + 1 for draft in expected)]
        shape = (model.depth, self._starts[-1], model.width)
        self._states = torch.empty(shape, dtype=model.dtype, device=model.device)
        self._prefixes: dict[int, list[Tensor]] = {}
        with self._shortcuts.learning():
            self._prefill(columns.clamp(min=0))

    def batch_size(self, draft_length: int) -> int:
        model, tokens = self._model, draft_length + 1
        keys_and_values = 16 * model.width * (self._mask.shape[1] + tokens)
        return model.batch_size(tokens, extra=keys_and_values)

    def features(self, rows: Sequence[Row]) -> Tensor:
        model, top = self._model, self._model.depth - 1
        edits = changes(rows, torch.zeros(len(rows), dtype=torch.long))
        layer = min(edits, default=top)
        strays = [i for i, row in enumerate(rows) if not self._is_expected(row)]
        with ExitStack() as stack:
            # With few rows, one pass through every block beats a pass of its own for the strays.
            if not strays or len(rows) * (len(rows[0].draft) + 1) > 2 * TOKENS_A_PASS:
                states = self._unedited(rows, strays, layer)
                states = edits.pop(layer)(states) if edits else states
                if layer == top:
                    return states
                stack.enter_context(self._shortcuts.starting_from(layer, states))
            stack.enter_context(model.editing(edits))
            return model.run_blocks(top, **self._tail_inputs(rows))

    def logits(self, features: Tensor, tokens: Tensor | None = None) -> Tensor:
        return self._shortcuts.logits(features, tokens)

    def _prefill(self, columns: Tensor) -> None:
        """`columns` holds the position that each place of a right-aligned prefix takes."""
        model = self._model
        opening = _shared_opening(self._prompts)
        known = self._record([(opening, [])], {})[1] if opening else {}
        rests = [prompt[len(opening) :] for prompt in self._prompts]
        texts = [
            (rest + draft, range(len(rest) - 1, len(rest + draft)))
            for rest, draft in zip(rests, self._expected, strict=True)
        ]
        for batch, rows in batched(model, texts, before=len(opening)):
            self._states[:, rows], seen = self._record([texts[i] for i in batch], known)
            for layer, made in seen.items():
                aligned = [
                    each.take_along_dim(columns[batch, None, :, None].to(each.device), dim=2)
                    for each in made
                ]
                if layer not in self._prefixes:
                    self._prefixes[layer] = [a.new_empty(len(texts), *a.shape[1:]) for a in aligned]
                for whole, part in zip(self._prefixes[layer], aligned, strict=True):
                    whole[batch] = part

    def _record(self, texts: Texts, known: Prefixes) -> tuple[Tensor, Prefixes]:
        """The texts' states, keys and values, where each follows the one prefix that is known."""
        model = self._model
        cache = PrefixRecorder(
            known, torch.zeros(len(texts), dtype=torch.long, device=model.device)
        )
        inputs: dict[str, Any] = {self._model.cache_argument: cache, "use_cache": True}
        if known:
            start = cache.get_seq_length()
            times = torch.arange(start + max(len(ids) for ids, _ in texts), device=model.device)
            times = times.expand(len(texts), -1)
            inputs |= {"attention_mask": torch.ones_like(times), "position_ids": times[:, start:]}
        states = batch_states(model, texts, **inputs)
        if len(cache.seen) < model.depth:
            raise NotImplementedError(OTHER_STATE)
        return states, cache.seen

    def _unedited(self, rows: Sequence[Row], strays: list[int], layer: int) -> Tensor:
        """[row, 1 + draft length, width] at this layer, before any edit."""
        steps = len(rows[0].draft) + 1
        starts = torch.tensor([self._starts[row.prompt] for row in rows])
        index = (starts[:, None] + torch.arange(steps)).clamp(max=self._starts[-1] - 1)
        states = self._states[layer][index]
        if strays:
            plain = [rows[i]._replace(edit=None) for i in strays]
            places = {row: place for place, row in enumerate(dict.fromkeys(plain))}
            found = self._model.run_blocks(layer, **self._tail_inputs(list(places)))
            states[strays] = found[[places[row] for row in plain]]
        return states

    def _is_expected(self, row: Row) -> bool:
        draft, start = row.draft, self._model.codec.start
        meant = draft[: draft.index(start)] if start in draft else draft
        return meant == self._expected[row.prompt][: len(meant)]

    def _tail_inputs(self, rows: Sequence[Row]) -> dict[str, Any]:
        device = self._model.device
        prompts = torch.tensor([row.prompt for row in rows], device=device)
        ids = torch.tensor([self._prompts[r.prompt][-1:] + r.draft for r in rows], device=device)
        return {
            "input_ids": ids,
            "attention_mask": torch.cat([self._mask[prompts], torch.ones_like(ids)], dim=1),
            "position_ids": self._lengths[prompts, None]
            + torch.arange(ids.shape[1], device=device),
            "use_cache": True,
            self._model.cache_argument: PrefixCache(self._prefixes, prompts),
        }


def _shared_opening(prompts: Sequence[Tokens]) -> Tokens:
    """What all prompts begin with, such as an instruction, if it is worth a pass of its own."""
    first = min(prompts)
    length = min(common_length(first, max(prompts)), min(map(len, prompts)) - 1)
    return first[:length] if len(prompts) > 1 and length >= _SHORTEST_OPENING else ()
