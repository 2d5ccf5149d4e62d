"""How often nnassay's own verdicts are wrong, on simulated experiments with a known truth."""

import os
from typing import Any

from nnassay.runs import Result, Runner
from nnassay.studies.verdicts._claims import CLAIMS
from nnassay.studies.verdicts._config import SIZES, StudyConfig

__all__ = ["CLAIMS", "run"]


def run(
    size: str, *, out: str | os.PathLike[str], workers: int, settings: dict[str, Any]
) -> Result:
    config = StudyConfig.of(SIZES[size] | settings)
    from nnassay.studies.verdicts._plan import run_study

    return run_study(config, Runner(out, workers))
