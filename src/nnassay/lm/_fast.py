"""The fast path: of each row, only the edited token and its draft, above the edited layer.

An edit at a prompt's last position changes nothing before that position and nothing below its
layer. So the keys and values before it, and the unedited states from it on, are computed once.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from nnassay.lm._engine import Row, changes
from nnassay.lm._model import LanguageModel
from nnassay.lm._stand_ins import (
    PrefixCache,
    Prefixes,
    PrefixRecorder,
    ShortHead,
    SkippedBlock,
    swapped,
)
from nnassay.lm._states import Texts, batch_states, batched
from nnassay.lm._text import Tokens

TOKENS_A_PASS = 32
"""Reading the weights once costs about as much as computing this many tokens."""

_SHORTEST_OPENING = 3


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
        accepted = inspect.signature(model.module.forward).parameters
        self._cache_argument = "cache" if "cache" in accepted else "past_key_values"
        self._skipped = [SkippedBlock(block) for block in model.blocks]
        self._short_head: ShortHead | None = None
        head = model.module.get_output_embeddings()
        self._head_path = next(path for path, each in model.module.named_modules() if each is head)
        self._lengths = torch.tensor([len(prompt) - 1 for prompt in prompts], device=model.device)
        # Prefixes are aligned on the right, so that a sliding window sees the right tokens.
        longest = int(self._lengths.max())
        columns = torch.arange(longest, device=model.device) - (longest - self._lengths[:, None])
        self._mask = (columns >= 0).long()
        self._starts = [0, *accumulate(len(draft) + 1 for draft in expected)]
        shape = (model.depth, self._starts[-1], model.width)
        self._states = torch.empty(shape, dtype=model.dtype, device=model.device)
        self._prefixes: dict[int, list[Tensor]] = {}
        with ExitStack() as stack:
            for block, skipped in zip(model.blocks, self._skipped, strict=True):
                stack.enter_context(block.register_forward_hook(skipped.learn_form))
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
                stack.enter_context(self._starting_from(layer, states))
            stack.enter_context(model.editing(edits))
            return model.run_blocks(top, **self._tail_inputs(rows))

    def logits(self, features: Tensor, tokens: Tensor | None = None) -> Tensor:
        model = self._model
        head = model.module.get_output_embeddings()
        can_shorten = tokens is not None and type(head) is nn.Linear and not head._forward_hooks
        with ExitStack() as stack:
            stack.enter_context(self._starting_from(model.depth - 1, features[:, None]))
            if tokens is not None and can_shorten:
                if self._short_head is None or self._short_head.tokens is not tokens:
                    self._short_head = ShortHead(head, tokens)
                parent, _, name = self._head_path.rpartition(".")
                holder = model.module.get_submodule(parent)
                stack.enter_context(swapped(holder, {name: self._short_head}))
            ids = torch.full((len(features), 1), model.codec.start, device=model.device)
            logits = model.run(input_ids=ids, use_cache=False).logits[:, 0]
        return (logits if tokens is None or can_shorten else logits[:, tokens]).float()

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
                    each.take_along_dim(columns[batch, None, :, None], dim=2) for each in made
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
        inputs = {self._cache_argument: cache, "use_cache": True}
        if known:
            start = cache.get_seq_length()
            times = torch.arange(start + max(len(ids) for ids, _ in texts), device=model.device)
            times = times.expand(len(texts), -1)
            inputs |= {"attention_mask": torch.ones_like(times), "position_ids": times[:, start:]}
        states = batch_states(model, texts, **inputs)
        if len(cache.seen) < model.depth:
            raise NotImplementedError("some blocks keep a state other than keys and values")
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
            self._cache_argument: PrefixCache(self._prefixes, prompts),
        }

    @contextmanager
    def _starting_from(self, layer: int, states: Tensor) -> Iterator[None]:
        """Makes the blocks up to `layer` return `states` at no cost."""
        skipped = self._skipped[: layer + 1]
        try:
            for block in skipped:
                block.state = states
            with swapped(self._model.blocks, {str(i): block for i, block in enumerate(skipped)}):
                yield
        finally:
            for block in skipped:
                block.state = None


def _shared_opening(prompts: Sequence[Tokens]) -> Tokens:
    """What all prompts begin with, such as an instruction, if it is worth a pass of its own."""
    first, last = min(prompts), max(prompts)
    most = min(map(len, prompts)) - 1
    length = next((i for i in range(most) if first[i] != last[i]), most)
    return first[:length] if len(prompts) > 1 and length >= _SHORTEST_OPENING else ()
