"""Does my model lean on its add-on, and does that hurt it?"""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from nnassay._errors import InputError
from nnassay._settings import checks_keywords
from nnassay.assays.reliance._claims import Given, LanguageConfig, RelianceConfig
from nnassay.assays.reliance._tasks import read_tasks
from nnassay.data.adapters import Adapter
from nnassay.runs import Result, Runner

if TYPE_CHECKING:
    from torch import nn

    from nnassay.lm import ModelSource

__all__ = ["reliance"]


@checks_keywords
def reliance(
    model: "nn.Module | ModelSource",
    strata: Any,
    metric: Callable[[Any, Any], Any] | str | None = None,
    switch: Any = None,
    *,
    adapter: str | os.PathLike[str] | None = None,
    base: "nn.Module | ModelSource | None" = None,
    context: bool = False,
    keep: Any = None,
    oracle: Any = None,
    sham: Any = None,
    heads: Callable[[Any, Any], Mapping[str, Any]] | None = None,
    reference: "nn.Module | ModelSource | None" = None,
    no_injection: "nn.Module | ModelSource | None" = None,
    margin: float = 0.1,
    retain_margin: float = 0.05,
    batch_size: int | None = None,
    seed: int = 0,
    device: Any = None,
    dtype: Any = None,
    fields: Mapping[str, str] | None = None,
    shots: int = 0,
    template: str | None = None,
    chat: bool | None = None,
    system: str | None = None,
    per_length: bool = False,
    max_new_tokens: int = 32,
    max_test: int = 1000,
    any_base: bool = False,
    batch_mb: int = 512,
    fast: bool = True,
    out: str | os.PathLike[str] | None = None,
    workers: int = 1,
    progress: bool = True,
) -> Result:
    """Scores a model with its add-on on and off, and says where it helps and where it overrules.

    The add-on is an `adapter`, a fine-tune of a `base`, each item's `context`, or whatever a
    `switch` turns off. Each stratum gets the findings `helps` and `overrides`, paired by item, and
    each set in `keep` gets `retains`. They hold for these checkpoints. The arguments from `fields`
    to `fast` are for a language model's tasks.

    Args:
        model: Any module; or a causal language model as a name, a folder or a
            `(model, tokenizer)` pair. A model that is given comes back as it was.
        strata: For a module, a mapping from each stratum's name to its items: a list, a tensor, a
            `Dataset`, a `DataLoader`, or a tuple or dictionary of those. For a language model, a
            task, a list of names and files, or a mapping from names to tasks.
        metric: For a module, `metric(model, batch)` gives a score for each item, higher being
            better, or a pair of the scores and what the model said; by default, accuracy. For
            tasks, `contains`, `f1` or `metric(item, text)` scores the generated text; by default,
            each kind of item has its own score.
        switch: What turns the add-on off: a context manager, a function that returns one, or the
            paths of modules whose output is to be zero. By default, the model's PEFT adapter.
        adapter: A PEFT adapter's folder, for a language model given by name or folder.
        base: The model that `model` was fine-tuned from, which is then the arm `off`.
        context: Whether the add-on is each item's `context`, such as a retrieved passage.
        keep: Other strata, given likewise, which the add-on must not harm.
        oracle: A context manager in which the add-on has the right content. Like `switch` and
            `sham`, it is called with as many of `(model, batch)` as it requires.
        sham: One in which it has another item's content; or True, for the oracle of other items.
        heads: `heads(model, batch)` maps each of the add-on's classifier heads to a pair: its
            outputs or logits, and the right ones.
        reference: A model trained without the add-on.
        no_injection: A model trained with the add-on's losses, and without its output.
        margin: The smallest gain that is worth a claim, in the metric's units.
        retain_margin: The largest loss on a `keep` set that counts as no harm.
        batch_size: How many items are scored at once: by default 64, and 256 of a task.
        seed: Sets the sample, the examples, the sham and the metric's random numbers.
        device: Where to load a model that is given by name.
        dtype: Likewise.
        fields: The field of a task's file that holds each part of an item.
        shots: How many examples a prompt has.
        template: How a prompt is written, as in `"Q: {input}\\nA: {output}"`.
        chat: Whether to use the tokenizer's chat template. By default it is used, except for
            pairs under an adapter or a switch.
        system: The system prompt.
        per_length: Whether a choice's log-probability is divided by its length.
        max_new_tokens: The longest text to generate for a `metric`.
        max_test: The most items to score in a stratum.
        any_base: Whether to go on although the adapter names another base model.
        batch_mb: About how much memory a forward pass may take.
        fast: False keeps to plain forward passes.
        out: A folder to write the run to. The same call on it again resumes.
        workers: How many processes share the jobs.
        progress: Whether to show progress on stderr.

    Raises:
        InputError: For a model, adapter, stratum, setting or folder that cannot serve, and for a
            switch or a metric that raises.
    """
    config = LanguageConfig.from_arguments(locals())
    runner = Runner(out, workers, progress)
    given = Given(model, metric, switch, base, oracle, sham, heads, reference, no_injection)
    add_ons = {"adapter": adapter, "switch": switch, "base": base, "context": context or None}
    named = [name for name, each in add_ons.items() if each is not None]
    if named[1:] and named != ["adapter", "switch"]:
        raise InputError(
            f"A run has one add-on, and {' and '.join(named)} each name one. Drop one."
        )
    by_name = isinstance(model, str | os.PathLike)
    if by_name and not named:
        raise InputError(
            "There is nothing to switch off. Give an adapter's folder, a base, context=True, or a "
            "switch."
        )
    if adapter is not None and not by_name:
        raise InputError(
            "Loading an adapter would change the model that you gave. Give the model's name or "
            "folder, or load the adapter yourself with peft.PeftModel.from_pretrained."
        )
    if by_name or isinstance(model, tuple | list):
        return _of_language_model(given, strata, keep, adapter, config, runner)
    settings = config.model_dump(exclude_defaults=True) | {"batch_size": batch_size or 64}
    from nnassay.assays.reliance._measure import reliance_of_module

    return reliance_of_module(given, strata, keep, RelianceConfig.of(settings), runner)


def _of_language_model(
    given: Given, tasks: Any, keep: Any, folder: Any, config: LanguageConfig, runner: Runner
) -> Result:
    """All that can be checked without torch comes first, so that a fault is reported at once."""
    strata = read_tasks(tasks, keep, given, config)
    adapter, notes = None, []
    if folder is not None:
        adapter = Adapter.read(folder)
        notes = adapter.check_base(os.fspath(given.model), any_base=config.any_base)
        notes += adapter.check_config()
    from nnassay.assays.reliance._language import reliance_of_language_model

    return reliance_of_language_model(given, strata, adapter, notes, config, runner)
