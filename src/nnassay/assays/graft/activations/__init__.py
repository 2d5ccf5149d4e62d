"""Does a skill carry over in the activations, between any two networks?"""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nnassay._settings import checks_keywords
from nnassay.assays.graft.activations._design import ActivationsConfig
from nnassay.evidence import MIN_DRAWS
from nnassay.runs import Result, Runner

if TYPE_CHECKING:
    from torch import nn

    from nnassay.sites import Site

__all__ = ["graft_activations"]


@checks_keywords
def graft_activations(
    donor: "nn.Module",
    recipient: "nn.Module",
    *,
    site: "str | Site | tuple[str | Site, str | Site]",
    target: Any,
    control: Any,
    task_free: Any = None,
    unrelated: "nn.Module | None" = None,
    metric: Callable[[Any, Any], Any] | None = None,
    seen: Callable[[Any, Any], Any] | None = None,
    treatments: str | Sequence[str] | None = None,
    strength: float = 1.0,
    margin: float = 0.1,
    retain_margin: float = 0.05,
    rank: int | None = None,
    draws: int = MIN_DRAWS,
    feature_axis: int | None = None,
    weights_block: str | None = None,
    weights_mlp: str | None = None,
    ablate: str | None = None,
    skip: str | Sequence[str] = (),
    strengths: float | Sequence[float] = (0, 0.25, 0.5, 0.75, 1, 1.5, 2),
    donor_layers: str | Sequence[str] = (),
    recipient_layers: str | Sequence[str] = (),
    adapter_width: int = 64,
    adapter_steps: int = 400,
    adapter_items: int = 1024,
    max_select: int = 100,
    max_test: int = 500,
    batch_size: int = 64,
    fast: bool = True,
    seed: int = 0,
    device: Any = None,
    dtype: Any = None,
    out: str | os.PathLike[str] | None = None,
    workers: int = 1,
    progress: bool = True,
) -> Result:
    """Blends the donor's mapped state into the recipient's, and tests what came with it.

    The graft is `h ← h + α·(map(h_donor) - h)`. Each treatment gets the findings `transfers`, on
    the target stratum, and `retains`, on the control stratum. Those of `procrustes-task-free`
    come first and are primary; the others are exploratory. The models come back as they were.
    The manual's page on grafts of activations describes each setting.

    Args:
        donor: The network that has the skill.
        recipient: The network that lacks it. Both take the same inputs.
        site: A module's path or a `Site`: one for both networks, or the donor's and the
            recipient's.
        target: Items that need the skill: `(inputs, labels)`, a `Dataset` or a `DataLoader`; or
            a dict of those under `fit`, `test` and, if you like, `select`.
        control: Items that the recipient should still get right, likewise.
        task_free: Inputs without the skill to fit maps on. By default the control's fit split.
        unrelated: A network like the donor with another skill, as a null for every treatment.
        metric: `metric(output, labels)` gives a score for each item of a batch, higher being
            better. By default an item is right when the top class is, at every labelled position.
        seen: `seen(inputs, labels)` marks the target items of a batch that a second fit may see.
            It adds `generalizes`, judged on the others.
        out: A folder to write the run to. The same call on it again resumes.
        workers: How many processes share the jobs. Each holds the models and the data.
        progress: Whether to show progress on stderr.

    Raises:
        InputError: Before any long work, for a model, site, stratum, setting or folder that
            cannot serve. An arm that cannot run is left out, and the notes say why.
    """
    config = ActivationsConfig.from_arguments(locals())
    runner = Runner(out, workers, progress)
    from nnassay.assays.graft.activations._recipe import run_pair

    models = {"donor": donor, "recipient": recipient, "unrelated donor": unrelated}
    return run_pair(models, site, (target, control, task_free), metric, seen, config, runner)
