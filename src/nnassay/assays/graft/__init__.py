"""Does a skill carry over from this model to that one?"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nnassay.assays.graft._claims import CLAIMS
from nnassay.assays.graft._config import GraftConfig
from nnassay.assays.graft._prompts import prepare_tasks
from nnassay.data import Task, TaskSource
from nnassay.runs import Result, Runner

if TYPE_CHECKING:
    from nnassay.lm import ModelSource

__all__ = ["CLAIMS", "graft", "graft_pairs"]

Tasks = TaskSource | Sequence[str | os.PathLike[str]]


def graft(
    donor: "ModelSource",
    recipient: "ModelSource",
    task: Tasks,
    *,
    out: str | os.PathLike[str] | None = None,
    workers: int = 1,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Maps the donor's task vector into the recipient, and tests whether the skill came with it.

    The findings are `transfers`, `own-vector-works` and the estimate `share-recovered`, for each
    task. They hold for these two checkpoints, and this template.

    Args:
        donor: A name on the Hugging Face hub, a folder, or a `(model, tokenizer)` pair. A model
            that is given comes back as it was.
        recipient: Likewise.
        task: `antonym`, `capital`, `morph`, `add-three` or a file; a list of those; or the pairs
            themselves, as a list or a mapping from input to output.
        out: A folder to write the run to. The same call on it again resumes.
        workers: How many processes share the jobs. Each holds a model.
        progress: Whether to show progress on stderr.
        **settings: `seed`, `device`, `dtype`, `shots`, `template`, `margin`, `maps`, `strengths`,
            `donor_layers`, `recipient_layers`, `max_select`, `max_test`, `vector_prompts`,
            `draws`, `batch_mb` and `fast`, as the manual describes them.

    Raises:
        InputError: Before any long work, for a model, task, setting or folder that cannot serve.
    """
    pairs = [(donor, recipient)]
    return graft_pairs(pairs, task, out=out, workers=workers, progress=progress, settings=settings)


def graft_pairs(
    pairs: Sequence[tuple["ModelSource", "ModelSource"]],
    task: Tasks | Task,
    *,
    out: str | os.PathLike[str] | None,
    workers: int,
    progress: bool,
    settings: dict[str, Any],
) -> Result:
    """`graft` for several donors and recipients in one run, corrected as one family a task."""
    config = GraftConfig.of(settings)
    runner = Runner(out, workers, progress)
    tasks = prepare_tasks(task, config)
    # Only now does torch load, so that the faults above are reported at once.
    from nnassay.assays.graft._assay import run_grafts

    return run_grafts(pairs, tasks, config, runner)
