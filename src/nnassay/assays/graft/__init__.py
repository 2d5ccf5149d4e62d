"""Does a skill carry over from this model to that one?"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nnassay._errors import InputError
from nnassay._settings import checks_keywords
from nnassay.assays.graft._design import CLAIMS, GraftConfig
from nnassay.assays.graft._prompts import prepare_tasks
from nnassay.data import Task, TaskSource, Template
from nnassay.evidence import MIN_DRAWS
from nnassay.runs import Result, Runner

if TYPE_CHECKING:
    from nnassay.lm import ModelSource

__all__ = ["CLAIMS", "GraftConfig", "graft"]


@checks_keywords
def graft(
    donor: "ModelSource | list[ModelSource]",
    recipient: "ModelSource | list[ModelSource]",
    task: TaskSource | Task,
    *,
    shots: int = 10,
    template: str = Template.DEFAULT,
    margin: float = 0.1,
    maps: str | Sequence[str] | None = None,
    strengths: float | Sequence[float] = (0.5, 1, 2, 4),
    donor_layers: int | Sequence[int] | None = None,
    recipient_layers: int | Sequence[int] | None = None,
    max_select: int = 50,
    max_test: int = 100,
    vector_prompts: int = 16,
    draws: int = MIN_DRAWS,
    full_grid: bool = False,
    fields: Mapping[str, str] | None = None,
    batch_mb: int = 512,
    fast: bool = True,
    seed: int = 0,
    device: Any = None,
    dtype: Any = None,
    out: str | os.PathLike[str] | None = None,
    workers: int = 1,
    progress: bool = True,
) -> Result:
    """Maps the donor's task vector into the recipient, and tests whether the skill came with it.

    The findings are `transfers`, `own-vector-works` and the estimate `share-recovered`, for each
    task. They hold for these two checkpoints, and this template. The manual's page on grafts
    describes each setting.

    Args:
        donor: A name on the Hugging Face hub, a folder, or a `(model, tokenizer)` pair. A model
            that is given comes back as it was.
        recipient: Likewise. Two lists of models are taken pair by pair, and corrected as one
            family for each task.
        task: `antonym`, `capital`, `morph`, `add-three` or a file; a list of those; or the pairs
            themselves, as a list or a mapping from input to output.
        out: A folder to write the run to. The same call on it again resumes.
        workers: How many processes share the jobs. Each holds a model.
        progress: Whether to show progress on stderr.

    Raises:
        InputError: Before any long work, for a model, task, setting or folder that cannot serve.
    """
    config = GraftConfig.from_arguments(locals())
    runner = Runner(out, workers, progress)
    donors, recipients = _listed(donor), _listed(recipient)
    if len(donors) != len(recipients) or not donors:
        raise InputError(
            f"There are {len(donors)} donors and {len(recipients)} recipients. Give one recipient "
            "for each donor."
        )
    tasks = prepare_tasks(task, config)
    # Only now does torch load, so that the faults above are reported at once.
    from nnassay.assays.graft._recipe import run_grafts

    return run_grafts(list(zip(donors, recipients, strict=True)), tasks, config, runner)


def _listed(given: Any) -> list[Any]:
    """`[model, tokenizer]` is one model."""
    sources = (str, os.PathLike, tuple, list)
    return (
        given if isinstance(given, list) and all(isinstance(e, sources) for e in given) else [given]
    )
