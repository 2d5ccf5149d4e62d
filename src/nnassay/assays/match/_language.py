"""What should hold for any causal language model, each as a pair of computations."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from nnassay._errors import InputError, blamed_on, first_line
from nnassay.assays.match._check import match, notes_on, result_of
from nnassay.assays.match._claims import Match, ModelConfig, Outcome
from nnassay.data.adapters import Adapter
from nnassay.experiments.language import LanguageHolder
from nnassay.lm import ModelSource, Source
from nnassay.models import evaluating
from nnassay.numerics import check_torch, undisturbed
from nnassay.numerics.forward import Computation, Pair, Workspace
from nnassay.runs import Manifest, Result, Runner, progress

_TEXTS = (
    "The river rose in the night, and by morning the lower fields had become a shallow lake. ",
    "To find the area of a circle, square its radius and then multiply the result by pi. ",
)
_DECODED = 4
"""The tokens that go through the cache one at a time."""
_PADDING = 3
# The two sides' inputs differ here, so the first operation where they part would say nothing.
_CAUSES = {"pad-token": "the attention mask does not hide the padding from the other tokens"}
_CACHES = ("cache", "past_key_values", "cache_params", "state")


@dataclass(frozen=True)
class _Calls:
    """Ways to compute the logits of two texts of one length. Each gives a row for each token."""

    model: Any

    def logits(self, ids: Tensor, **options: Any) -> Tensor:
        return self.model(input_ids=ids, use_cache=False, **options).logits

    def rows(self, ids: Tensor) -> Tensor:
        return torch.cat([self.logits(row[None])[0] for row in ids])

    def batch(self, ids: Tensor) -> Tensor:
        return self.logits(ids).flatten(0, 1)

    def unpadded(self, ids: Tensor) -> Tensor:
        return torch.cat([self.logits(row[None])[0] for row in _ragged(ids)])

    def padded(self, ids: Tensor, *, left: bool, token: int) -> Tensor:
        """With the mask and the positions that `generate` passes."""
        batch, mask = _padded(ids, left=left, token=token)
        options = {"attention_mask": mask}
        if left and "position_ids" in inspect.signature(self.model.forward).parameters:
            options["position_ids"] = (mask.cumsum(-1) - 1).clamp(min=0)
        return self.logits(batch, **options)[mask.bool()]

    def masked(self, ids: Tensor, *, token: int) -> Tensor:
        """With no positions, from which transformers would infer a mask that had been dropped."""
        batch, mask = _padded(ids[:1], left=True, token=token)
        return self.logits(batch, attention_mask=mask)[mask.bool()]

    def one_pass(self, ids: Tensor) -> Tensor:
        return self.logits(ids[:1])[0]

    def cached(self, ids: Tensor) -> Tensor:
        prompt = max(2, ids.shape[1] - _DECODED)
        out = self.model(input_ids=ids[:1, :prompt], use_cache=True)
        logits = [out.logits[0]]
        for token in ids[:1, prompt:].split(1, dim=1):
            kinds = [name for name in list(out) if name in _CACHES]
            if not kinds:
                raise LookupError("the model returns no cache")
            out = self.model(input_ids=token, use_cache=True, **{kinds[0]: out[kinds[0]]})
            logits.append(out.logits[0])
        return torch.cat(logits)

    def start_alone(self, ids: Tensor) -> Tensor:
        return self.one_pass(ids[:, : ids.shape[1] // 2])

    def start_of_whole(self, ids: Tensor) -> Tensor:
        return self.one_pass(ids)[: ids.shape[1] // 2]

    def attending(self, ids: Tensor, *, kernel: str) -> Tensor:
        with _attention(self.model, kernel):
            return self.one_pass(ids)


def run_model(
    model: ModelSource,
    adapter: Adapter | None,
    config: ModelConfig,
    runner: Runner,
    notes: list[str],
) -> Result:
    check_torch()
    holder = LanguageHolder.named(model, "model", config.device, config.dtype)
    source = holder.source
    if config.tokens + _PADDING > source.context:
        raise InputError(
            f"{source.name} takes {source.context} tokens, and the texts need {_PADDING} more for "
            f"padding. Set tokens to {source.context - _PADDING} or fewer."
        )
    module = holder.language.module
    if any(each.is_meta for each in module.parameters()):
        raise InputError(f"{source.name} is partly offloaded. Give it one device, such as cpu.")
    merged = _merged(adapter, module, source.name) if adapter else None
    ids = _texts(source, config.tokens).to(module.get_input_embeddings().weight.device)
    rows: list[dict[str, Any]] = []
    with undisturbed(), evaluating(module, *([merged] if merged else [])):
        workspace = Workspace(config.seed)
        for each in filter(None, (module, merged)):
            workspace.state.watch(each)

        @cache
        def side(role: str, fn: Callable[..., Tensor]) -> Computation:
            return Computation(role, fn, (ids,), workspace)

        checks = _checks(module, merged, source, notes)
        with progress(0, len(checks), shown=runner.progress) as advance:
            for name, (reference, candidate) in checks.items():
                first = side("reference", reference)
                try:
                    pair = Pair(first, Computation("candidate", candidate, (ids,), workspace))
                except InputError as error:
                    why = Outcome(
                        f"the model cannot be run this way: {first_line(error.__cause__ or error)}"
                    )
                    rows += Match(why, why).rows(name)
                else:
                    rows += _with_top_token(match(pair, _CAUSES.get(name, "")).rows(name), pair)
                    notes += [each for each in notes_on(pair) if each not in notes]
                advance(name)
    window = getattr(source.config, "sliding_window", None)
    if isinstance(window, int) and window >= config.tokens:
        notes.append(f"The texts end before the sliding window of {window} tokens. Raise tokens.")
    placed = {"device": source.device, "dtype": source.dtype}
    named = {"model": source.name, "adapter": str(adapter.folder) if adapter else None}
    manifest = Manifest(
        assay="match",
        config=named | config.model_dump() | placed,
        hashes=holder.hashes(),
        notes=notes,
    )
    return runner.saved(result_of(manifest, rows))


def _checks(
    module: Any, merged: Any, source: Source, notes: list[str]
) -> dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]]:
    """Each check's reference and candidate."""
    calls, tokenizer = _Calls(module), source.tokenizer
    token = next(x for x in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if x is not None)
    vocabulary = len(module.get_input_embeddings().weight)
    token = token if token < vocabulary else 0
    other = (token + vocabulary // 2) % vocabulary
    checks: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
        "batch": (calls.rows, calls.batch),
        "left-padding": (calls.unpadded, partial(calls.padded, left=True, token=token)),
        "right-padding": (calls.unpadded, partial(calls.padded, left=False, token=token)),
        "pad-token": (partial(calls.masked, token=token), partial(calls.masked, token=other)),
        "kv-cache": (calls.one_pass, calls.cached),
        "causal": (calls.start_alone, calls.start_of_whole),
    }
    try:
        for kernel in ("eager", "sdpa"):
            with _attention(module, kernel):
                pass
    except ValueError:
        notes.append("The model cannot switch between eager attention and SDPA, so no check does.")
    else:
        eager, sdpa = (partial(calls.attending, kernel=each) for each in ("eager", "sdpa"))
        checks["sdpa"] = eager, sdpa
    if merged:
        checks["merged-adapter"] = calls.one_pass, _Calls(merged).one_pass
    return checks


@contextmanager
def _attention(model: Any, kernel: str) -> Iterator[None]:
    """Raises `ValueError` if the model has no such attention."""
    before = model.config._attn_implementation
    try:
        model.set_attn_implementation(kernel)
        if model.config._attn_implementation != kernel:
            raise ValueError(kernel)
        yield
    finally:
        model.set_attn_implementation(before)


def _merged(adapter: Adapter, module: Any, name: str) -> Any:
    """Puts the adapter into the module, and returns a copy with its weights merged."""
    adapted = adapter.put_on(module, name)
    fix = "Check the model with no adapter, or give one that can be merged, such as LoRA."
    with blamed_on(f"Merging {adapter.folder}", fix):
        return copy.deepcopy(adapted).merge_and_unload()


def _texts(source: Source, tokens: int) -> Tensor:
    """Each begins as the tokenizer begins a text, and is repeated to the length."""
    encoded = (source.tokenizer(text * tokens, verbose=False)["input_ids"] for text in _TEXTS)
    return torch.tensor([ids[:tokens] for ids in encoded])


def _ragged(ids: Tensor) -> list[Tensor]:
    return [ids[0], *ids[1:, : ids.shape[1] // 2]]


def _padded(ids: Tensor, *, left: bool, token: int) -> tuple[Tensor, Tensor]:
    """A batch of the ragged texts, and its attention mask."""
    width = ids.shape[1] + _PADDING
    batch = ids.new_full((len(ids), width), token)
    mask = torch.zeros_like(batch)
    for i, row in enumerate(_ragged(ids)):
        span = slice(width - len(row), None) if left else slice(len(row))
        batch[i, span], mask[i, span] = row, 1
    return batch, mask


def _with_top_token(rows: list[dict[str, Any]], pair: Pair) -> list[dict[str, Any]]:
    """Adds how often the most likely token differs, which is what a user notices."""
    first, second = (pair.plain(side)[0].argmax(-1) for side in pair.sides)
    if first.shape != second.shape:
        return rows
    count = int((first != second).sum())
    rows[0]["note"] += f"; the top token differs at {count} of {len(first)} positions"
    return [row | {"top_token_differs": count / len(first)} for row in rows]
