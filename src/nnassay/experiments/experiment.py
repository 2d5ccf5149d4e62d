"""Does my intervention beat its controls?"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nnassay._settings import checks_keywords
from nnassay.evidence import Arm
from nnassay.experiments._design import Design, ExperimentConfig
from nnassay.runs import Result, Runner


@checks_keywords
def experiment(
    model: Any,
    data: Any,
    arms: Sequence[Arm],
    *,
    metric: Callable[[Any, Any], Any] | str | None = None,
    search: Mapping[str, Iterable[Any]] | None = None,
    keep: Mapping[str, Any] | None = None,
    margin: float = 0.1,
    retain_margin: float = 0.05,
    seeds: int = 1,
    seed: int = 0,
    question: str | None = None,
    cluster: Sequence[Any] | None = None,
    max_select: int = 500,
    max_test: int = 10_000,
    batch_size: int = 128,
    batch_mb: int = 512,
    halving: bool = True,
    fast: bool = True,
    fields: Mapping[str, str] | None = None,
    chat: bool = True,
    system: str | None = None,
    template: str | None = None,
    device: Any = None,
    dtype: Any = None,
    out: str | os.PathLike[str] | None = None,
    workers: int = 1,
    progress: bool = True,
) -> Result:
    """Tests whether your intervention beats its controls, when they get the same search.

    Each arm is fitted on the fit split, takes its best setting on the select split, and is scored
    once on the test split. Each treatment gets the finding `beats-controls`, and `retains` for each
    set in `keep`. The model comes back as it was given.

    Args:
        model: A module; a causal language model as a name, a folder or a `(model, tokenizer)`
            pair; a list of either, which are replicates; or None, if the arms build their own.
        data: Items, such as `(x, y)`, a `Dataset` or a task's file; or a dict of them under `fit`,
            `select` and `test`.
        arms: The treatments and their controls. Without a baseline, `untouched` is added.
        metric: `metric(model, batch)` gives a score for each item, higher being better. By default
            accuracy; for text items, their kind's score, or `contains` or `f1`.
        search: Names with their values. The grid is their product.
        keep: Named sets of other items, which the treatment must not harm.
        margin: The smallest gain that is worth the claim, in the metric's units.
        retain_margin: The largest loss on a `keep` set that counts as no harm.
        seeds: How often to repeat each arm's `fit` and `apply`, for arms that train.
        seed: Sets the splits and every trial's seed.
        question: The report's title.
        cluster: A label for each item. Items with one label stay in one split, and count as one.
        max_select: The most items to select on.
        max_test: The most items to test on.
        batch_size: How many items the metric gets at once.
        batch_mb: For a language model, about how much memory batches and cached prompts may take.
        halving: Whether a grid of over 16 settings is searched by successive halving.
        fast: Whether work that edits cannot change is done only once.
        fields: For a file of text items, the field that holds each part of an item.
        chat: For text items, whether to use the tokenizer's chat template.
        system: For text items, the system prompt.
        template: For text items, how a prompt is written, as in `"Q: {input}\\nA: {output}"`.
        device: Where to load a model that is given by name.
        dtype: Likewise.
        out: A folder to write the run to. The same call on it again resumes.
        workers: How many processes share the jobs. Each holds the model and the data.
        progress: Whether to show progress on stderr.

    Raises:
        InputError: For a model, items, arm, setting or folder that cannot serve. An exception in
            your own code passes as it is, with a note that names the arm and the setting.
    """
    config = ExperimentConfig.from_arguments(locals())
    runner = Runner(out, workers, progress)
    design = Design.of(arms, search, has_model=model is not None, keeps=keep is not None)
    from nnassay.experiments._given import run_experiment

    return run_experiment(model, data, cluster, keep, metric, design, config, runner)
