"""How far a network's gradient can be from its values' slope, in floating point."""

import os
from typing import Any

from nnassay.runs import Result, Runner
from nnassay.studies.floating_point._claims import CLAIMS, SIZES, StudyConfig

__all__ = ["CLAIMS", "run"]


def run(
    size: str, *, out: str | os.PathLike[str], workers: int, settings: dict[str, Any]
) -> Result:
    config = StudyConfig.of(SIZES[size] | settings)
    runner = Runner(out, workers)
    from nnassay.studies.floating_point._measure import run_study

    return run_study(config, runner)
