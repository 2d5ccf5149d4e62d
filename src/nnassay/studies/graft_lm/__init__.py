"""Task vectors between real language models: four tasks, across two families and within one."""

import os
from typing import Any

import nnassay
from nnassay.studies import keywords

CLAIMS = ("transfers", "own-vector-works")

_GPT2, _SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_DONORS, _RECIPIENTS = [_GPT2, _SMOL, _GPT2], [_SMOL, _GPT2, "distilbert/distilgpt2"]
_TASKS = ["morph", "capital", "antonym", "add-three"]
_SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "full": {"draws": 99, "vector_prompts": 64, "strengths": (0.5, 0.75, 1, 1.5, 2, 3, 4)},
}


def run(
    size: str, *, out: str | os.PathLike[str], workers: int, settings: dict[str, Any]
) -> nnassay.Result:
    """`smoke` runs on two toy models, and downloads nothing."""
    if size == "smoke":
        from nnassay.studies.graft_lm import _toy

        place = settings.get("device"), settings.get("dtype")
        wide, narrow = _toy.placed("toy-wide", 24, *place), _toy.placed("toy-narrow", 16, *place)
        models = {"donor": [wide, narrow], "recipient": [narrow, wide], "task": _toy.task()}
        sized = {"shots": _toy.SHOTS}
    else:
        models, sized = (
            {"donor": _DONORS, "recipient": _RECIPIENTS, "task": _TASKS},
            _SETTINGS[size],
        )
    return nnassay.graft(**keywords(sized | settings, **models, out=out, workers=workers))
