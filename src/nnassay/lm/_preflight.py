"""Decides, by comparing logits, whether the fast path may serve a model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nnassay._errors import first_line
from nnassay.lm._engine import Edit, Engine, Row
from nnassay.lm._fast import FastEngine
from nnassay.lm._model import LanguageModel
from nnassay.lm._plain import PlainEngine
from nnassay.lm._states import states_at
from nnassay.lm._text import Tokens
from nnassay.sites import dtype_name

TOLERANCES = {"float64": 1e-4, "float32": 1e-3, "float16": 0.05, "bfloat16": 0.3}
"""The RMS error allowed in a position's centred logits, as a share of their spread."""


@dataclass(frozen=True)
class Preflight:
    """How the engines did.

    Attributes:
        no_op_error: How far edits that change nothing moved the logits, in the engine chosen,
            from those of the untouched model on each prompt alone.
        obstacle: Why the fast path cannot serve the model; None if it can.
    """

    no_op_error: float
    obstacle: str | None


def preflight(
    model: LanguageModel, prompts: Sequence[Tokens], draft: Tokens, *, try_fast: bool = True
) -> Preflight:
    """Runs these prompts, which should differ in length, under real edits and idle ones."""
    layers = sorted({0, model.depth // 2, model.depth - 1})
    own = states_at(model, [(prompt, [len(prompt) - 1]) for prompt in prompts])
    real = [Edit(layer, own[layer].roll(1, 0), i % 2 == 0) for i, layer in enumerate(layers)]
    idle = [Edit(layer, own[layer], True) for layer in layers]
    idle.append(Edit(0, torch.zeros(model.width), False))

    def logits(engine: Engine, edit: Edit, tokens: Tensor | None = None, start: int = 0) -> Tensor:
        features = engine.features([Row(i, draft, edit) for i in range(start, len(prompts))])
        return engine.logits(features.flatten(0, 1), tokens)

    engine: Engine = PlainEngine(model, prompts)
    obstacle: str | None = "it was switched off"
    if try_fast:
        expected = [logits(engine, edit) for edit in real]
        some = torch.arange(0, model.codec.vocabulary, 2, device=model.device)
        try:
            # The first prompt does not expect the draft. Passes with it run every block, and
            # passes without it skip the lower ones.
            fast = FastEngine(model, prompts, [(), *[draft] * (len(prompts) - 1)])
            errors = [
                _error(logits(fast, edit, start=1), wanted[len(draft) + 1 :])
                for edit, wanted in zip(real, expected, strict=True)
            ]
            worst = max(*errors, _error(logits(fast, real[0], some), expected[0][:, some]))
        except Exception as error:  # an architecture that it does not fit can fail in any way
            obstacle = f"it raised {type(error).__name__}: {first_line(error)}"
        else:
            obstacle = f"its logits were off by {worst:.2g} of their spread"
            if worst <= TOLERANCES[dtype_name(model.dtype)]:
                engine, obstacle = fast, None
    alone = [model.plain_logits(model.pad([prompt + draft]))[0] for prompt in prompts]
    untouched = torch.cat([each[-len(draft) - 1 :] for each in alone]).float()
    return Preflight(max(_error(logits(engine, edit), untouched) for edit in idle), obstacle)


def _error(found: Tensor, expected: Tensor) -> float:
    error = (found - expected).std(dim=1) / expected.std(dim=1).clamp(min=1e-12)
    return float(error.nan_to_num(nan=torch.inf).max())
