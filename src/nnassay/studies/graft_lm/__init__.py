"""Task vectors between real language models: four tasks, across two families and within one."""

import os
from typing import Any

from nnassay.assays.graft import CLAIMS, graft_pairs
from nnassay.assays.graft._config import GraftConfig
from nnassay.runs import Result

__all__ = ["CLAIMS", "run"]

_GPT2, _SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_PAIRS = [(_GPT2, _SMOL), (_SMOL, _GPT2), (_GPT2, "distilbert/distilgpt2")]
_TASKS = ["morph", "capital", "antonym", "add-three"]
_SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "full": {"draws": 99, "vector_prompts": 64, "strengths": (0.5, 0.75, 1, 1.5, 2, 3, 4)},
}


def run(
    size: str, *, out: str | os.PathLike[str], workers: int, settings: dict[str, Any]
) -> Result:
    """`smoke` runs on two toy models, and downloads nothing."""
    if size != "smoke":
        settings = _SETTINGS[size] | settings
        return graft_pairs(
            _PAIRS, _TASKS, out=out, workers=workers, progress=True, settings=settings
        )

    config = GraftConfig.of(settings)
    import torch

    from nnassay.sites import usable_device
    from nnassay.studies.graft_lm import _toy

    wide, narrow = _toy.planted("toy-wide", code=24), _toy.planted("toy-narrow", code=16)
    for model, _ in (wide, narrow):
        model.to(usable_device(config.device), getattr(torch, config.dtype or "float32"))
    return graft_pairs(
        [(wide, narrow), (narrow, wide)],
        _toy.task(),
        out=out,
        workers=workers,
        progress=True,
        settings={"shots": _toy.SHOTS} | settings,
    )
