"""Does my model lean on its add-on, and does that hurt it?"""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnassay._errors import InputError
from nnassay.assays.reliance import _arms as arms
from nnassay.assays.reliance._claims import possible
from nnassay.assays.reliance._config import MAX_STRATA, LanguageConfig, RelianceConfig
from nnassay.assays.reliance._given import Given
from nnassay.assays.reliance._tasks import prompts_for
from nnassay.data.adapters import Adapter
from nnassay.runs import Result, Runner

if TYPE_CHECKING:
    from torch import nn

    from nnassay.assays.reliance._subject import Subject
    from nnassay.lm import ModelSource

__all__ = ["reliance", "reliance_of_adapter", "testable_claims"]

_Prepared = tuple[Callable[[], "Subject"], Sequence[str]]


def reliance(
    model: "nn.Module | ModelSource",
    strata: Any,
    metric: Callable[[Any, Any], Any] | None = None,
    switch: Any = None,
    *,
    adapter: str | os.PathLike[str] | None = None,
    oracle: Any = None,
    sham: Any = None,
    heads: Callable[[Any, Any], Mapping[str, Any]] | None = None,
    reference: "nn.Module | ModelSource | None" = None,
    no_injection: "nn.Module | ModelSource | None" = None,
    out: str | os.PathLike[str] | None = None,
    workers: int = 1,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Scores a model with its add-on on and off, and says where it helps and where it overrules.

    Each stratum gets the findings `helps` and `overrides`, paired by item. A `reference` adds
    `path-degraded`, and an `oracle` adds `interface-fails`. They hold for these checkpoints.

    Args:
        model: Any module; or a causal language model as a name, a folder or a
            `(model, tokenizer)` pair. A model that is given comes back as it was.
        strata: For a module, a mapping from each stratum's name to its items: a list, a tensor, a
            `Dataset`, a `DataLoader`, or a tuple or dictionary of those. For a language model,
            tasks as `nnassay.graft` takes them, or a mapping from names to tasks.
        metric: `metric(model, batch)` gives a score for each item, where higher is better, or a
            pair of the scores and what the model said. By default, accuracy.
        switch: What turns the add-on off: a context manager, a function that returns one, or the
            paths of modules whose output is to be zero. By default, the model's PEFT adapter.
        adapter: A PEFT adapter's folder, for a language model given by name or folder.
        oracle: A context in which the add-on has the right content. Like `switch` and `sham`, it
            is called with as many of `(model, batch)` as it requires.
        sham: A context in which it has another item's content; or True, for the oracle of other
            items.
        heads: `heads(model, batch)` maps each of the add-on's classifier heads to a pair: its
            outputs or logits, and the right ones.
        reference: A model trained without the add-on.
        no_injection: A model trained with the add-on's losses, and without its output.
        out: A folder to write the run to. The same call on it again resumes.
        workers: How many processes share the jobs. Each holds the models.
        progress: Whether to show progress on stderr.
        **settings: `margin`, `batch_size`, `seed`, `device` and `dtype`; for a language model also
            `shots`, `template`, `max_test`, `any_base`, `batch_mb` and `fast`.

    Raises:
        InputError: For a model, adapter, stratum, setting or folder that cannot serve, and for a
            switch or a metric that raises.
    """
    runner = Runner(out, workers, progress)
    given = Given(model, metric, switch, oracle, sham, heads, reference, no_injection)
    is_language = isinstance(model, str | os.PathLike | tuple | list)
    prepare = _prepare_language if is_language else _prepare_module
    make, notes = prepare(given, strata, adapter, settings)
    from nnassay.assays.reliance._assay import run_reliance

    return run_reliance(make, notes, runner)


def reliance_of_adapter(
    model: str, adapter: Path, tasks: Sequence[str], settings: Mapping[str, Any], **placed: Any
) -> Result:
    """For settings from a file, whose keys must never be taken for `reliance`'s own arguments."""
    checked = LanguageConfig.of(settings).model_dump()
    return reliance(model, tasks, adapter=adapter, **placed, **checked)


def testable_claims(*, reference: bool) -> list[str]:
    """The claims of a run on an adapter, with a reference model or without."""
    return possible([arms.ON.name, arms.OFF.name, *[arms.REFERENCE.name] * reference])


def _prepare_module(given: Given, strata: Any, adapter: Any, settings: dict[str, Any]) -> _Prepared:
    config = RelianceConfig.of(settings)
    _check_no_adapter(adapter)
    if not isinstance(strata, Mapping):
        raise InputError(
            "The strata must map names to items, as in {'all': items}. To score a language model "
            "on tasks, give the pair (model, tokenizer)."
        )
    named = {str(name): items for name, items in strata.items()}
    _check_count(named)
    from nnassay.assays.reliance._modules import module_subject

    return partial(module_subject, given, named, config), []


def _prepare_language(given: Given, tasks: Any, folder: Any, settings: dict[str, Any]) -> _Prepared:
    config = LanguageConfig.of(settings)
    for name in ("metric", "oracle", "sham", "heads"):
        if getattr(given, name) is not None:
            raise InputError(
                f"Tasks are scored by exact match, which takes no {name}. To use one, give the "
                "module alone, with a metric of your own."
            )
    prompts = prompts_for(tasks, config)
    _check_count(prompts.strata)
    adapter, notes = None, []
    if isinstance(given.model, tuple | list):
        _check_no_adapter(folder)
    elif folder is not None:
        adapter = Adapter.read(folder)
        notes = adapter.check_base(os.fspath(given.model), any_base=config.any_base)
        # Only now does torch load, so that the faults above are reported at once.
        notes += adapter.check_config()
    elif given.switch is None:
        raise InputError("There is nothing to switch off. Give an adapter's folder, or a switch.")
    from nnassay.assays.reliance._language import language_subject

    return partial(language_subject, given, adapter, prompts, config), notes


def _check_no_adapter(adapter: Any) -> None:
    if adapter is not None:
        raise InputError(
            "Loading an adapter would change the model that you gave. Give the model's name or "
            "folder, or load the adapter yourself with peft.PeftModel.from_pretrained."
        )


def _check_count(strata: Mapping[str, Any]) -> None:
    if not 1 <= len(strata) <= MAX_STRATA:
        raise InputError(f"There are {len(strata)} strata. Give 1 to {MAX_STRATA}.")
