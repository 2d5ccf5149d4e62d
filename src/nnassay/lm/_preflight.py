"""Decides, by comparing logits with the model's own forward pass, whether a fast path may serve."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nnassay._errors import first_line, is_out_of_memory
from nnassay.lm._model import LanguageModel
from nnassay.lm._prefix_tree import OTHER_STATE
from nnassay.lm._text import Tokens
from nnassay.sites import dtype_name

TOLERANCES = {"float64": 1e-4, "float32": 1e-3, "float16": 0.05, "bfloat16": 0.3}
"""The RMS error always allowed in a position's centred logits, as a share of their spread."""

_TIMES_NOISE = 4
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


def fast_path_obstacle(
    model: LanguageModel, probes: Sequence[Tokens], error: Callable[[], float], *, longest: int
) -> str | None:
    """Why a fast path cannot serve the model, in words; None if it can.

    Args:
        error: Runs the fast path on the probes, and returns its `logit_error`.
        longest: The most tokens that a sequence will have.
    """
    if known := _unseen_by_probes(model, longest):
        return known
    try:
        worst = error()
    except Exception as raised:  # an architecture that it does not fit can fail in any way
        if is_out_of_memory(raised):
            raise
        if str(raised) == OTHER_STATE or _keeps_other_state(model):
            return OTHER_STATE
        return f"its forward pass does not take our key-value cache ({first_line(raised)})"
    # The noise costs passes of its own, so it is measured only where it decides.
    if worst <= _rounding(model) or worst <= tolerance_of(model, probes):
        return None
    wrapper = (
        "" if model.outer is model.module else f" from those of the {type(model.outer).__name__}"
    )
    return f"its logits were off by {worst:.2g} of their spread{wrapper}"


def tolerance_of(model: LanguageModel, prompts: Sequence[Tokens]) -> float:
    """The `logit_error` that rounding explains for this model, as it now runs.

    That is its dtype's (or that of autocast or TF32), or four times the difference between the
    prompts alone and in one batch, which quantized activations and experts' routing raise.
    """
    steps = min(3, *map(len, prompts))
    with model.running():
        return _tolerance(model, prompts, logits_alone(model, prompts, steps), steps)


def logit_error(found: Tensor, expected: Tensor) -> float:
    """The largest RMS error in a row's centred logits, as a share of their spread."""
    error = (found - expected).std(dim=1) / expected.std(dim=1).clamp(min=1e-12)
    return float(error.nan_to_num(nan=torch.inf).max())


def _tolerance(
    model: LanguageModel, sequences: Sequence[Tokens], alone: Tensor, steps: int
) -> float:
    rounding = _rounding(model)
    rows = [*sequences, sequences[0]] if len(sequences) == 1 else sequences
    batched = zip(sequences, model.plain_logits(model.pad(rows)), strict=False)
    together = torch.cat([each[len(ids) - steps : len(ids)] for ids, each in batched]).float()
    allowed = _TIMES_NOISE * logit_error(together, alone)
    # A model that differs from itself in the same shape is random, which excuses nothing.
    if allowed <= rounding or logit_error(logits_alone(model, sequences, steps), alone) > rounding:
        return rounding
    return min(allowed, max(TOLERANCES.values()))


def logits_alone(model: LanguageModel, sequences: Sequence[Tokens], steps: int) -> Tensor:
    """The last `steps` rows of logits of each sequence, from a pass of its own."""
    return torch.cat([model.plain_logits(model.pad([s]))[0, -steps:].float() for s in sequences])


def _rounding(model: LanguageModel) -> float:
    """The tolerance of the coarsest format that the model's products are computed in."""
    device = model.device.type
    kinds = [dtype_name(model.dtype)]
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        kinds.append(dtype_name(torch.get_autocast_dtype(device)))
    backend = torch.backends.cuda if device == "cuda" else torch.backends.mkldnn
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", "")
    if model.dtype == torch.float32 and precision in ("tf32", "bf16"):
        # TF32 has the significand of float16.
        kinds.append("float16" if precision == "tf32" else "bfloat16")
    return max(TOLERANCES.get(kind, TOLERANCES["bfloat16"]) for kind in kinds)


def _unseen_by_probes(model: LanguageModel, longest: int) -> str | None:
    """What depends on the whole sequence, and only on some sequences."""
    adapters = getattr(model.outer, "peft_config", {}).values()
    if model.virtual_tokens or any(getattr(a, "alora_invocation_tokens", None) for a in adapters):
        return "this kind of adapter works on the whole sequence"
    config = model.module.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    short = rope.get("original_max_position_embeddings", longest)
    if rope.get("rope_type") == "longrope" and longest > short:
        return f"past {short:,} tokens, its positions depend on the sequence's length"
    # Llama 4 counts a batch's padding as positions, and padding can double a sequence.
    if getattr(config, "attn_temperature_tuning", False) and 2 * longest >= config.floor_scale:
        return "in sequences this long, its attention depends on the batch's padding"
    return None


def _keeps_other_state(model: LanguageModel) -> bool:
    config = model.module.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    return getattr(model.module, "_is_stateful", False) or not set(kinds or ()) <= _ATTENTION
