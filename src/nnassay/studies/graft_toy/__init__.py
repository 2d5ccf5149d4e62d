"""Does an operation that one small transformer learned carry over to another that never saw it?"""

import os
from typing import Any

from nnassay.assays.graft.activations._design import CLAIMS as _OF_THE_ASSAY
from nnassay.runs import Result, Runner
from nnassay.studies.graft_toy._design import SIZES, ToyConfig

__all__ = ["CLAIMS", "run"]

CLAIMS = (*_OF_THE_ASSAY, "trained")


def run(
    size: str, *, out: str | os.PathLike[str], workers: int, settings: dict[str, Any]
) -> Result:
    """Trains the donors and the recipients, and grafts every donor into every recipient."""
    config = ToyConfig.of(SIZES[size] | settings)
    runner = Runner(out, workers)
    from nnassay.studies.graft_toy._study import run_study

    return run_study(config, runner)
