"""A language model with a key-value store: why it fails on new objects, and what cures it."""

import os
from typing import Any

from nnassay._errors import InputError
from nnassay.runs import Result, Runner
from nnassay.studies.store._claims import CLAIMS, SIZES, StoreConfig
from nnassay.studies.store._texts import LONGEST_STORY, FromFile, Generated

__all__ = ["CLAIMS", "run"]


def run(
    size: str, *, out: str | os.PathLike[str], workers: int, settings: dict[str, Any]
) -> Result:
    """Nothing is downloaded at any size. The setting `corpus` names a text to pretrain on."""
    config = StoreConfig.of(SIZES[size] | settings)
    if config.context < LONGEST_STORY:
        raise InputError(
            f"A story has up to {LONGEST_STORY} tokens, which is too long for a context of "
            f"{config.context}. Raise the setting context."
        )
    runner = Runner(out, workers)
    corpus = FromFile.read(config.corpus, config.context) if config.corpus else Generated()
    from nnassay.studies.store._study import run_study

    return run_study(config, corpus, runner)
