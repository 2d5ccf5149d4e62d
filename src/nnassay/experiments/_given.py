"""Takes the arguments of `nnassay.experiment`, in whatever form they came, to a run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from nnassay._errors import InputError
from nnassay._seeds import derive_seed, digest
from nnassay.data import Task, load_data_set, load_task
from nnassay.data.examples import read_examples
from nnassay.data.items import Items, described
from nnassay.evidence import DerivedNull, Role
from nnassay.experiments._design import MAX_KEEP_SETS, Design, ExperimentConfig
from nnassay.experiments._fitted import STAGES, Replicate, add_replicates
from nnassay.experiments._nulls import with_permuted_labels
from nnassay.experiments._page import layout
from nnassay.experiments._plan import Plan
from nnassay.experiments._scoring import ModuleCase, default_metric
from nnassay.experiments._search import halving
from nnassay.experiments._splits import (
    Cut,
    Splits,
    check_disjoint,
    check_sizes,
    is_split,
    labels_as_text,
    split_items,
    tagged_items,
    task_items,
    with_repeats_clustered,
    without_overlap,
)
from nnassay.models import Holder, code_hash, in_turn, is_language_model
from nnassay.runs import Manifest, Result, Runner
from nnassay.sites import preserved

ALL = "all"
"""The stratum of the items that are claimed on, unless they name strata of their own."""

_TEST_SHARE, _SELECT_SHARE = 0.4, 1 / 3
_MATCHES = ("contains", "f1")


def run_experiment(
    model: Any,
    data: Any,
    cluster: Sequence[Any] | None,
    keep: Any,
    metric: Any,
    design: Design,
    config: ExperimentConfig,
    runner: Runner,
) -> Result:
    if not (metric is None or callable(metric) or metric in _MATCHES):
        raise InputError(
            f"The metric cannot be {metric!r}. Give a function of (model, batch), or leave it out."
        )
    with preserved():
        holders = _holders(model, config)
        design = replace(
            design, one_model=len(holders) > 1 and holders[0] is holders[1] is not None
        )
        reader = _Reader(config, holders[0], callable(metric))
        sets = _sets(data, cluster, keep, reader, design, config)
        replicates = [
            Replicate(
                _scoring(holder, metric, reader, config, {"seed": i} if holders[1:] else {}),
                design,
                sets,
                derive_seed(config.seed, "replicate", i),
                config.retain_margin,
                config.halving,
            )
            for i, holder in enumerate(holders)
        ]
        name, strata = replicates[0].metric, _strata(sets)
        claims = [
            make(treatment, stratum, name, margin)
            for treatment in design.with_role(Role.TREATMENT)
            for make, among, margin in (
                (design.beats_controls, strata, config.margin),
                (design.retains, list(sets)[1:], config.retain_margin),
            )
            for stratum in among
        ]
        plan = Plan(*STAGES)
        replayed = add_replicates(plan, replicates)
        manifest = _manifest(replicates[0], holders, metric, reader.notes, config)
        try:
            return plan.run(
                runner,
                manifest=manifest,
                claims=claims,
                schema=design.schema(),
                layout=layout,
                replayed=replayed,
            )
        finally:
            for holder in filter(None, holders):
                holder.release()


def _holders(model: Any, config: ExperimentConfig) -> list[Holder | None]:
    """One for each replicate."""
    several = isinstance(model, list | tuple) and not is_language_model(model)
    if several and (not model or (config.seeds > 1 and len(model) not in (1, config.seeds))):
        raise InputError(
            f"There are {len(model)} models and {config.seeds} seeds. Each model of a list is a "
            "replicate with a seed of its own, so give at least one, and leave seeds out."
        )
    if model is None:
        return [None] * config.seeds
    holders = [_holder(each, config) for each in (model if several else [model])]
    in_turn(holders)
    weights = [digest(each.hashes()) for each in holders] if holders[1:] else []
    if len(set(weights)) < len(weights):
        raise InputError(
            "Two of the models have the same weights, so they are no replicates. Give models from "
            "different seeds, or one model with seeds=."
        )
    return [*holders] if holders[1:] else [holders[0]] * config.seeds


def _holder(model: Any, config: ExperimentConfig) -> Holder:
    if not is_language_model(model):
        return Holder.of(model, "model", config.device, config.dtype)
    # Only a language model is worth the time that transformers takes to load.
    from nnassay.experiments.language import LanguageHolder

    return LanguageHolder.named(model, "model", config.device, config.dtype, config.batch_mb << 20)


@dataclass
class _Reader:
    """Reads one set of items, and gathers what should be said of it."""

    config: ExperimentConfig
    holder: Holder | None
    has_metric: bool
    notes: list[str] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)

    def __call__(self, given: Any, name: str) -> Items:
        if self._is_text(given):
            self.tasks.append(task := load_task(given, self.config.fields))
            self.notes += task.notes
            return task_items(task, name)
        if isinstance(given, str | os.PathLike):
            raise InputError(f"The {name} items cannot be {given!r} here. Give them as (x, y).")
        source = given.dataset if isinstance(given, DataLoader) else given
        if isinstance(source, IterableDataset) or hasattr(source, "__next__"):
            stream = read_examples(given)
            given = stream.inputs, stream.labels
        items = tagged_items(given, name)
        items.check_steady()
        return items

    def opened(self, given: Any) -> Any:
        """A data set's name or file as its examples, with the test split that it has."""
        if self._is_text(given) or not isinstance(given, str | os.PathLike):
            return given
        found = load_data_set(given)
        self.notes += found.notes
        train, test = (
            each and tuple(map(torch.tensor, each)) for each in (found.train, found.test)
        )
        return {"fit": train, "test": test} if test else train

    def _is_text(self, given: Any) -> bool:
        if not hasattr(self.holder, "source"):
            return False
        if isinstance(given, str | os.PathLike | Task):
            return True
        columns = given.values() if isinstance(given, Mapping) else given
        columns = columns if isinstance(given, tuple | Mapping) else [given]
        numbers = any(isinstance(c, Tensor | np.ndarray | Dataset | DataLoader) for c in columns)
        return not numbers and not self.has_metric


def _sets(
    data: Any,
    cluster: Sequence[Any] | None,
    keep: Any,
    reader: _Reader,
    design: Design,
    config: ExperimentConfig,
) -> dict[str, Splits]:
    """The splits of the items that are claimed on, and then those of each `keep` set."""
    keep = {} if keep is None else keep
    if not isinstance(keep, Mapping) or len(keep) > MAX_KEEP_SETS or is_split(keep):
        raise InputError(
            f"keep must map up to {MAX_KEEP_SETS} names to items, as in {{'other digits': (x, y)}}."
        )

    def plain(given: Any, name: str) -> Items:
        return with_repeats_clustered(reader(given, name))

    def clustered(given: Any, name: str) -> Items:
        if cluster is None:
            return plain(given, name)
        items = reader(given, name)
        if is_split(data) or reader.tasks or len(cluster) != len(items):
            raise InputError(
                "cluster must hold one label for each item, in their order. For splits of your "
                "own, and for text items, give each item a field named 'cluster' instead."
            )
        labels = labels_as_text(cluster, "cluster", name)
        return with_repeats_clustered(items.tagged(cluster=labels))

    searched = any(design.size(arm) > 1 for arm in design.arms)
    fewest = {"select": int(searched), "test": 2}
    data = reader.opened(data)
    # Without a search, a split that the user gave is left whole.
    share = _SELECT_SHARE if searched or not is_split(data) else 0
    cuts = [Cut("test", _TEST_SHARE, config.max_test), Cut("select", share, config.max_select)]
    sets = {ALL: split_items(data, "data", cuts, config.seed, clustered)}
    check_sizes(sets[ALL], "data", fewest)
    check_disjoint(sets)
    cuts = [Cut("test", 2 / 3, config.max_test), Cut("select", 1, config.max_select)]
    for name, given in keep.items():
        if not isinstance(name, str) or name in (ALL, "data", *_strata(sets)):
            raise InputError(f"A keep set cannot be named {name!r}. Give it a name of its own.")
        splits = split_items(reader.opened(given), name, cuts, config.seed, plain).held_out()
        sets[name] = splits if is_split(given) else without_overlap(splits, sets.values())
        check_sizes(sets[name], f"'{name}'", fewest)
    if keep:
        check_disjoint(sets)
    fit = sets[ALL].fit
    if len(fit) and any(isinstance(a, DerivedNull) and a.way == "shuffled" for a in design.arms):
        with_permuted_labels(fit[:2].read(), 0)
    return sets


def _strata(sets: Mapping[str, Splits]) -> list[str]:
    return sorted({each or ALL for each in sets[ALL].test.tag("stratum")})


def _scoring(
    holder: Holder | None,
    metric: Any,
    reader: _Reader,
    config: ExperimentConfig,
    columns: dict[str, Any],
) -> ModuleCase:
    seed = derive_seed(config.seed, columns) if columns else config.seed
    options: dict[str, Any] = {"seed": seed, "batch_size": config.batch_size}
    options |= {"fast": config.fast, "columns": columns}
    if callable(metric):
        name = getattr(metric, "__name__", "")
        return ModuleCase(holder, metric, name if name.isidentifier() else "score", **options)
    if reader.tasks:
        from nnassay.experiments.language import language_case

        return language_case(holder, reader.tasks, metric, config, **options)
    if metric is not None:
        raise InputError(f"The metric '{metric}' is for a language model's text items.")
    return ModuleCase(holder, default_metric, "accuracy", **options)


def _manifest(
    first: Replicate,
    holders: Sequence[Holder | None],
    metric: Any,
    notes: Sequence[str],
    config: ExperimentConfig,
) -> Manifest:
    design, sets = first.design, first.sets
    models = list(dict.fromkeys(filter(None, holders)))
    hashes = {"code of the metric": code_hash(metric)}
    for arm in design.arms:
        hashes[f"code of the arm '{arm.name}'"] = code_hash([arm.fit, arm.apply])
        values = (each for axis in design.grids[arm.name] for each in axis.values.values())
        hashes[f"search of the arm '{arm.name}'"] = digest(
            [(code_hash(each), described(each)) for each in values]
        )
    for i, holder in enumerate(models):
        which = f"model {i + 1}" if models[1:] else "model"
        hashes |= {f"{kind} of the {which}": each for kind, each in holder.hashes().items()}
    called = {name: "data" if name == ALL else f"'{name}'" for name in sets}
    for name, splits in sets.items():
        parts = [(each.digest(), each.tag("cluster"), each.tag("stratum")) for _, each in splits]
        hashes[f"set of {called[name]} items"] = digest(parts)
    selected = len(sets[ALL].select)
    return Manifest(
        assay="experiment",
        config=config.model_dump(mode="json", exclude={"question", "batch_mb"})
        | {"model": [each.name for each in models], "replicates": len(holders)}
        | {"device": [each.device for each in models], "dtype": [each.dtype for each in models]}
        | {"metric": first.metric, "arms": design.described(), "keep": list(sets)[1:]},
        hashes=hashes,
        details={
            "question": config.question,
            "about": {arm.name: arm.about for arm in design.arms},
            "halved": [
                arm.name
                for arm in design.arms
                if config.halving and halving(design.size(arm), selected)[1:]
            ],
            "splits": [
                {"stratum": name, "split": split, "items": len(items)}
                for name, splits in sets.items()
                for split, items in splits
            ],
            "prompts": first.scoring.prompts(sets[ALL].test),
        },
        notes=[
            *dict.fromkeys(notes),
            *(each.note(None if name == ALL else called[name]) for name, each in sets.items()),
        ],
    )
