"""Where each sequence's real tokens are, through padding and the steps of generation."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, wraps
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nnassay._errors import InputError

Flags = NDArray[np.bool_]
Counts = NDArray[np.int64]

GIVE_THE_MASK = (
    "Pass the model an attention_mask, or pass capture or edit a mask=, of shape (batch, tokens) "
    "with 1 for a real token and 0 for padding"
)
_TORCH_STACKS = (nn.TransformerEncoder, nn.TransformerDecoder)
_TORCH_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_OFFSETS = ("cache_position", "input_pos", "start_pos")


@dataclass(frozen=True)
class Tokens:
    """What one forward pass was fed.

    Attributes:
        sequence: Stays the same through the steps of one generation.
        shape: The batch's size and this pass's tokens, if the input shows them.
        cached: How many tokens, padding included, came before this pass.
        real: For those and this pass's, which are no padding. None if all are.
        prompt: How many real tokens each prompt has. None if this pass ends the prompt.
        named: Whether the input was given as tokens, so that a tensor without them is an error.
        strict: Whether a tensor with another number of tokens is one too.
        doubt: An argument that looks like a mask and is not known to be one, with what it says.
        last: How many of the last tokens the model's head is run on; 0 for all.
        reordered: Whether rows change places between steps, as in beam search.
    """

    sequence: object
    shape: tuple[int, int] | None = None
    cached: int = 0
    real: Flags | None = None
    prompt: Counts | None = None
    named: bool = False
    strict: bool = False
    doubt: tuple[str, Flags] | None = None
    last: int = 0
    reordered: bool = False


@dataclass
class _Generation:
    """One call of `generate`, which alone knows where the prompt ends."""

    width: int | None
    mask: Flags | None
    beams: bool
    started: bool = False


def token_reader(chain: list[nn.Module], model: nn.Module) -> nn.Module:
    """Of the modules down to a site, the innermost that is handed whole sequences and their mask.

    So a decoder's tokens are not taken for its encoder's, nor an image's patches for text.
    """
    for kinds in (_TORCH_STACKS, _TORCH_LAYERS):
        if found := [each for each in chain if isinstance(each, kinds)]:
            return found[-1]
    for module in reversed(chain):
        names = _parameters(module)
        if _is_transformers(module) or {"input_ids", "attention_mask"} <= set(names):
            return module
    return model


def tokens_come_first(chain: list[nn.Module]) -> bool:
    """Whether the site is in one of torch's layers that take (tokens, batch, features)."""
    for module in reversed(chain):
        layer = module.layers[0] if isinstance(module, _TORCH_STACKS) else module
        layer = layer.self_attn if isinstance(layer, _TORCH_LAYERS) else layer
        if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
            return not layer.batch_first
    return False


class Follower:
    """Follows the passes of a `token_reader`, and notices when one continues the one before.

    Generation with a cache feeds the new token alone, and without one the whole sequence again.
    Either way a position must name the same token as it did in the prompt.

    Attributes:
        tokens: Of the pass that is running, if one is.
    """

    def __init__(self, reader: nn.Module, mask: Any, *, tokens_first: bool) -> None:
        self.tokens: Tokens | None = None
        self._reader, self._tokens_first = reader, tokens_first
        self._given = None if mask is None else _given_mask(mask)
        self._generation: _Generation | None = None
        self._sequence = object()
        self._length = self._prompt_width = 0
        self._prompt: Tensor | None = None
        self._virtual = 0

    def watch(self, stack: ExitStack, chain: list[nn.Module]) -> None:
        stack.enter_context(self._reader.register_forward_pre_hook(self._begin, with_kwargs=True))
        generators = [m for m in chain if _is_transformers(m) and hasattr(type(m), "generate")]
        # A decoder's prompt is its start token, and an encoder has no steps.
        if generators and not getattr(generators[0].config, "is_encoder_decoder", False):
            stack.enter_context(_around_generate(generators[0], self._generating))
        for adapted in filter(_learns_a_prompt, chain):
            stack.enter_context(adapted.register_forward_pre_hook(self._enter_adapter))
            stack.enter_context(
                adapted.register_forward_hook(self._leave_adapter, always_call=True)
            )

    def _enter_adapter(self, adapted: Any, *_: Any) -> None:
        """A learned prompt's virtual tokens are none of the user's, so they count as padding."""
        if adapted.has_active_enabled_adapter:
            self._virtual = adapted.active_peft_config.num_virtual_tokens

    def _leave_adapter(self, *_: Any) -> None:
        self._virtual = 0

    def watch_the_end(self, stack: ExitStack) -> None:
        stack.enter_context(self._reader.register_forward_hook(self._end, always_call=True))

    @contextmanager
    def _generating(self, model: Any, given: Mapping[str, Any]) -> Iterator[None]:
        # PEFT generates with the base model, to which it lends a method that adds the prompt.
        lender = getattr(getattr(model, "prepare_inputs_for_generation", None), "__self__", None)
        virtual = self._virtual
        if _learns_a_prompt(lender):
            self._enter_adapter(lender)
        mask = self._behind_virtual(_flags(given.get("attention_mask")))
        names = ("attention_mask", "inputs_embeds", "input_ids", "inputs")
        fed = next((given[name] for name in names if _is_sequences(given.get(name))), None)
        configs = (given.get("generation_config"), getattr(model, "generation_config", None))
        beams = [given.get("num_beams"), *(getattr(each, "num_beams", None) for each in configs)]
        width = None if fed is None else self._virtual + fed.shape[1]
        # An assistant may be the model itself, and then generates inside its own `generate`.
        outer = self._generation
        self._generation = outer or _Generation(width, mask, next(filter(None, beams), 1) > 1)
        try:
            yield
        finally:
            self._generation, self._virtual = outer, virtual

    def _behind_virtual(self, mask: Flags | None) -> Flags | None:
        return None if mask is None else np.pad(mask, ((0, 0), (self._virtual, 0)))

    def _end(self, *_: Any) -> None:
        self.tokens = None

    def _begin(self, reader: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = _parameters(reader)
        given = dict(zip(names, args, strict=False)) | kwargs
        if len(args) == 1 and isinstance(args[0], Mapping):
            given |= args[0]
        side = "decoder_" if "decoder_input_ids" in names else ""
        fed, named = _input_of(reader, given, args, side)
        mask, doubt = _mask_of(given, side)
        shape = None if fed is None else (fed.shape[0], fed.shape[1])
        if shape and self._tokens_first:
            shape = shape[1], shape[0]
        cached = self._cached(reader, given, shape[1] if shape else 0, mask)
        step = self._is_step(given, fed, cached, cached + (shape[1] if shape else 0))
        generation = self._generation
        if self._given is not None:
            mask, doubt, named = self._behind_virtual(self._given), None, True
            if mask is not None and not step and not generation:
                shape = len(mask), max(mask.shape[1] - cached, 1)
        elif generation and generation.mask is not None and named:
            mask, doubt = generation.mask, None
        elif mask is not None and not named and not mask.all():
            shape, named = (len(mask), mask.shape[1] - cached), True
        elif not named:
            mask = None
        elif not (step or generation or cached) and given.get(f"{side}attention_mask") is None:
            _check_not_packed(given.get("position_ids"))
            doubt = doubt or _unmasked_padding(reader, given.get(f"{side}input_ids"))
        real = prompt = None
        if shape and (mask is not None or step or generation or self._virtual):
            length = cached + shape[1]
            whole = _fitted(mask, shape[0], max(length, self._prompt_width))
            whole[:, : self._virtual] = False
            real = None if whole[:, :length].all() else whole[:, :length]
            prompt = whole[:, : self._prompt_width].sum(1) if step or generation else None
        last = given.get("logits_to_keep")
        self.tokens = Tokens(
            self._sequence,
            shape,
            cached,
            real,
            prompt,
            named=named,
            strict=named and (real is not None or cached > 0 or _is_transformers(reader)),
            doubt=doubt,
            last=last if isinstance(last, int) else 0,
            reordered=bool(step and generation and generation.beams),
        )

    def _cached(
        self, reader: nn.Module, given: Mapping[str, Any], width: int, mask: Flags | None
    ) -> int:
        """How many tokens came before this pass."""
        for cache in given.values():
            # A recurrent model's cache has this method, and no length to give.
            with suppress(AttributeError, ValueError, IndexError):
                if cache is not None and (length := int(cache.get_seq_length())):
                    return length
        for name in _OFFSETS:
            if given.get(name) is not None:
                return int(torch.as_tensor(given[name]).flatten()[0])
        caches = [v for k, v in given.items() if ("cache" in k or "past" in k) and k != "use_cache"]
        if any(each is not None for each in caches) and width == 1:
            if mask is not None and mask.shape[1] > 1:
                return mask.shape[1] - 1
            return 0 if self._generation and not self._generation.started else self._length
        if width == 1 < self._length and not _is_transformers(reader):
            raise InputError(
                "The model got one token after a longer input, and shows no cache, so a position "
                "could mean this token or one of the prompt. Use a with block for each pass."
            )
        return 0

    def _is_step(
        self, given: Mapping[str, Any], fed: Tensor | None, cached: int, length: int
    ) -> bool:
        """Whether this pass goes on with the last one's sequences. If not, new ones begin."""
        # A loop without a cache says use_cache=False. A prompt that merely starts like the one
        # before it is a prompt of its own.
        whole = fed if given.get("use_cache") is False else None
        if generation := self._generation:
            step, generation.started = generation.started, True
        else:
            step = length == self._length + 1 and self._length > 0
            step = step and (cached > 0 or self._extends(whole))
        if not step:
            self._sequence = object()
            self._prompt = None if whole is None else whole.detach().clone()
            self._prompt_width = (generation and generation.width) or length
        self._length = length
        return step

    def _extends(self, fed: Tensor | None) -> bool:
        prompt = self._prompt
        return fed is not None and prompt is not None and fed[:, : prompt.shape[1]].equal(prompt)


def _input_of(
    reader: nn.Module, given: Mapping[str, Any], args: tuple[Any, ...], side: str
) -> tuple[Tensor | None, bool]:
    """The input that may hold sequences, and whether its name says that it does."""
    for name in (f"{side}input_ids", f"{side}inputs_embeds", *(["labels"] if side else [])):
        if _is_sequences(given.get(name)):
            return given[name], True
    first = next(iter(args or given.values()), None)
    if not _is_sequences(first) or first.is_nested or _is_transformers(reader):
        return None, False
    is_ids = first.ndim == 2 and not first.is_floating_point()
    return first if is_ids or first.ndim == 3 else None, False


def _mask_of(given: Mapping[str, Any], side: str) -> tuple[Flags | None, tuple[str, Flags] | None]:
    """Which tokens are real; or else an argument that may say so, with its likeliest meaning."""
    mask = given.get(f"{side}attention_mask")
    if (real := _flags(mask)) is not None:
        return real, None
    for name in ("src_key_padding_mask", "tgt_key_padding_mask"):
        if (padding := _flags(given.get(name))) is not None:
            return ~padding, None
    mask = next(iter(mask.values()), None) if isinstance(mask, Mapping) else mask
    if isinstance(mask, Tensor) and mask.ndim == 4:
        row = mask[:, 0, -1]
        seen = row == row.amax(1, keepdim=True) if row.is_floating_point() else row != 0
        return None, ("attention_mask", seen.cpu().numpy())
    for name, each in given.items() if not side else ():
        if "mask" in name and "encoder" not in name and (flags := _flags(each)) is not None:
            return None, (name, ~flags if "pad" in name else flags)
        if name.endswith(("lengths", "lens")) and isinstance(each, Tensor) and each.ndim == 1:
            lengths = each.cpu().numpy()
            return None, (name, np.arange(lengths.max()) < lengths[:, None])
    return None, None


def _check_not_packed(position_ids: Any) -> None:
    if _is_sequences(position_ids) and position_ids.ndim == 2 and (position_ids.diff() < 0).any():
        raise InputError(
            "The position_ids start again within a row, as when sequences are packed into one, so "
            "a site's positions could count from either. Give each sequence a row of its own, or "
            "drop the positions and index the tensor yourself."
        )


def _unmasked_padding(reader: nn.Module, ids: Any) -> tuple[str, Flags] | None:
    """One pad token at a row's edge may be a start or end token. Two are padding."""
    pad = getattr(getattr(reader, "config", None), "pad_token_id", None)
    if not isinstance(pad, int) or not _is_sequences(ids) or ids.ndim > 2 or min(ids.shape) < 2:
        return None
    real = (ids != pad).cpu().numpy()
    return None if (real[:, :2].any(1) & real[:, -2:].any(1)).all() else ("input_ids", real)


def _flags(mask: Any) -> Flags | None:
    return (mask != 0).cpu().numpy() if isinstance(mask, Tensor) and mask.ndim == 2 else None


def _given_mask(mask: Any) -> Flags:
    with suppress(TypeError, ValueError, RuntimeError):
        held = torch.as_tensor(mask)
        if (flags := _flags(held)) is not None and ((held == 0) | (held == 1)).all():
            return flags
    raise InputError(
        "The mask must have the shape (batch, tokens), with 1 for a real token and 0 for padding."
    )


def _fitted(mask: Flags | None, batch: int, length: int) -> Flags:
    """The mask for each beam or sample of its prompts, and with what has been generated."""
    whole = np.ones((batch, length), bool)
    if mask is not None:
        if batch % len(mask):
            raise InputError(f"The mask has {len(mask)} rows, and the batch has {batch}.")
        whole[:, : mask.shape[1]] = mask[:, :length].repeat(batch // len(mask), axis=0)
    return whole


def _is_sequences(held: Any) -> TypeGuard[Tensor]:
    return isinstance(held, Tensor) and held.ndim > 1


def _learns_a_prompt(module: Any) -> bool:
    """Whether it is a PEFT model that puts virtual tokens before each sequence of one stack."""
    if not hasattr(type(module), "active_peft_config"):
        return False
    is_one_stack = not getattr(module.config, "is_encoder_decoder", False)
    return module.active_peft_config.is_prompt_learning and is_one_stack


def _is_transformers(module: nn.Module) -> bool:
    return hasattr(type(module), "main_input_name")


def _parameters(module: nn.Module) -> tuple[str, ...]:
    return _names_after_self(type(module).forward)


@lru_cache(256)
def _names_after_self(method: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)[1:]


@contextmanager
def _around_generate(model: Any, around: Callable[..., Any]) -> Iterator[None]:
    """Runs each call of `generate` inside `around(model, arguments)`, as no hook can."""
    method, slots = model.generate, vars(model)
    own = {"generate": method} if "generate" in slots else {}

    @wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with around(model, dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs):
            return method(*args, **kwargs)

    slots["generate"] = wrapped
    try:
        yield
    finally:
        slots.pop("generate", None)
        slots.update(own)
