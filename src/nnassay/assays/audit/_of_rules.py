"""Audits rules: trains each over seeds, beside backprop and a baseline with frozen blocks."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nnassay._errors import InputError, blamed_on
from nnassay._seeds import derive_seed, digest
from nnassay.assays.audit._claims import SCHEMA, Subject, claims_for
from nnassay.assays.audit._config import MIN_EXAMPLES, RuleConfig
from nnassay.assays.audit._diagnostics import (
    accuracy_rows,
    credit_rows,
    history_rows,
    shuffled,
    stability_rows,
)
from nnassay.assays.audit._page import layout
from nnassay.data import DataSet, Examples, load_data_set
from nnassay.data.examples import data_set_from
from nnassay.models import code_hash
from nnassay.runs import Dispatcher, Job, Manifest, Needs, Output, Result, Runner, Stage, slug
from nnassay.sites import preserved, usable_device, weights_hash
from nnassay.training import (
    Batches,
    Recipe,
    Rule,
    RuleSource,
    Step,
    Training,
    check_training,
    credits_of,
    fingerprint,
    rule_of,
    spread,
)

GivenRule = RuleSource | tuple[RuleSource, Mapping[str, Any]]

MAX_SIZE = 1 << 28
"""Of depth × width², where the MLP has half a billion parameters."""

_OWN_SETTINGS = ("architecture", "depth", "width", "epochs", "rate", "penalties")
_CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class _Treatment:
    """One rule on one network, with one penalty."""

    subject: Subject
    rule: Rule
    recipe: Recipe
    penalty: float


@dataclass(frozen=True)
class _Context:
    """What the jobs share. A worker makes its own batches."""

    data: DataSet
    config: RuleConfig
    treatments: Sequence[_Treatment]

    @cached_property
    def batches(self) -> Batches:
        return _batches(self.data, self.config)

    @cached_property
    def order(self) -> Tensor:
        return shuffled(self.batches.test_size, self.config.seed)

    def start(self, job: Job) -> tuple[_Treatment, Training]:
        own, frozen = self.treatments[job.params["treatment"]], job.params["frozen"]
        return own, Training(own.rule, self.batches, own.recipe, job.seed, frozen=frozen)


def audit_rules(given: Any, data: Any, test: Any, config: RuleConfig, runner: Runner) -> Result:
    networks = _rules_by_network(given, config)
    data = _data_set(data, test, config.seed).with_test()
    treatments, configs, probes = [], {}, {}
    hashes, notes = {"data": data.digest}, list(data.notes)
    with preserved(), torch.inference_mode(False), torch.enable_grad():
        for network, rules in networks.items():
            own = configs[network] = _resolved(rules[0][1], data)
            recipe = Recipe(**{each.name: getattr(own, each.name) for each in fields(Recipe)})
            few = _batches(_few_of(data), own)
            on = f" on the {network}" if len(networks) > 1 else ""
            for rule, settings in rules:
                fix = f"Check that rule and network fit examples of shape {few.shape}."
                with blamed_on(f"A training step by the rule {rule.name}", fix):
                    check_training(rule, few, recipe, own.seed, max(settings.penalties))
                    fresh = Training(rule, few, recipe, own.seed)
                    built = digest(str(fresh.network), weights_hash(fresh.network))
                    outputs, credits = fresh.probe()
                hashes[f"rule {rule.name}{on}"] = code_hash(rule)
                probes[f"rule {rule.name}{on}"] = fingerprint(credits)
                for penalty in settings.penalties:
                    subject = _subject(
                        rule.name, penalty, network, len(fresh.network) - 2, bool(on)
                    )
                    treatments.append(_Treatment(subject, rule, recipe, penalty))
            if callable(own.architecture):
                hashes["network"], probes["architecture"] = built, fingerprint(outputs)
                first_weights = {weights_hash(recipe.network(few, seed)) for seed in range(2)}
                if own.seeds > 1 and len(first_weights) == 1:
                    notes.append(
                        "The architecture gives every seed the same first weights, so the findings "
                        "hold for those weights only. Let it build a new network, and set no seed."
                    )
        context = _Context(data, own, treatments)
        return runner.run(
            _plan(context),
            Dispatcher(context),
            manifest=_manifest(context, configs, hashes=hashes, probes=probes, notes=notes),
            claims=[c for each in treatments for c in claims_for(each.subject, config.thresholds)],
            schema=SCHEMA,
            layout=layout,
        )


def _subject(rule: str, penalty: float, network: str, depth: int, several: bool) -> Subject:
    """A rule's penalties share one baseline, since frozen blocks feel no penalty."""
    where = {"rule": rule} | ({"penalty": f"{penalty:g}"} if penalty else {})
    where |= {"architecture": network} if several else {}
    name = f"{rule}, penalty {penalty:g}" if penalty else rule
    # Backprop's credit is the gradient itself, so there is nothing to claim about their cosine.
    layers = () if rule == "bp" else tuple(range(depth + 1))
    return Subject(name, network, where, f"{rule}, blocks frozen", layers)


def _plan(context: _Context) -> list[Stage]:
    trainings: dict[str, Job] = {}
    first = context.config.seed
    for index, each in enumerate(context.treatments):
        subject = each.subject
        for frozen in (False, True):
            variant = "frozen" if frozen else f"penalty {each.penalty:g}"
            title = f"{subject.network}, {subject.frozen if frozen else subject.name}"
            params = {"treatment": index, "frozen": frozen}
            for seed in range(first, first + context.config.seeds):
                key = slug(subject.network, each.rule.name, variant, f"seed {seed}")
                job = Job(key, f"{title}, seed {seed}", params, seed, keep=True, do=_train)
                trainings.setdefault(key, job)
    tests = [
        Job(f"{job.key}-test", job.title, job.params, job.seed, needs={"trained": job}, do=_test)
        for job in trainings.values()
    ]
    return [Stage("train", list(trainings.values())), Stage("test", tests)]


def _train(context: _Context, job: Job, needs: Needs) -> Output:
    treatment, training = context.start(job)
    so_far = job.checkpoint.load() or Output(facts={"epochs": 0, "diverged": False})
    if so_far.arrays:
        training.restore(so_far.arrays)
    rows, facts, frozen = so_far.rows, so_far.facts, job.params["frozen"]
    probe = context.batches.test(context.order[: context.config.probe])
    while facts["epochs"] != treatment.recipe.epochs and not facts["diverged"]:
        loss = training.epoch(facts["epochs"], 0.0 if frozen else treatment.penalty)
        facts = {"epochs": facts["epochs"] + 1, "diverged": not math.isfinite(loss)}
        seen = [{"metric": "loss", "value": loss}, *history_rows(training.chain.trace(*probe))]
        when = {"split": "history", "seed": job.seed, "step": facts["epochs"]}
        rows += treatment.subject.labelled(seen, frozen=frozen, **when)
        job.checkpoint.save(Output(rows, training.arrays(optimizer=True), facts))
    return Output(rows, training.arrays(optimizer=False), facts)


def _test(context: _Context, job: Job, needs: Needs) -> Output:
    treatment, training = context.start(job)
    training.restore(needs["trained"].arrays)
    config, order, fetch, chain = (
        context.config,
        context.order,
        context.batches.test,
        training.chain,
    )
    rows = accuracy_rows(training.network, fetch, order, config.batch_size)
    fault = None
    if (facts := needs["trained"].facts)["diverged"]:
        # It stopped early, so its accuracy is not the rule's, even if its weights are finite.
        rows = [row | {"value": math.nan} for row in rows]
        when = f"in epoch {facts['epochs']}"
        fault = f"training diverged: the loss of seed {job.seed} was not finite {when}"
    elif broken := [row["item"] for row in rows if math.isnan(row["value"])]:
        fault = f"the logits of seed {job.seed} are not finite on test example {broken[0]}"
    if not job.params["frozen"]:
        for row in stability_rows(chain, fetch, order[: config.examples], config.batch_size):
            failed = fault and row["metric"] == "non-finite"
            rows.append(row | {"value": 1.0, "note": fault} if failed else row)
        probe = fetch(order[: config.probe])
        credits = credits_of(training.rule, Step(training.network, *probe))
        trace = chain.trace(*probe)
        generator = torch.Generator().manual_seed(derive_seed(job.seed, "nulls"))
        for at, credit in enumerate(credits):
            rows += credit_rows(chain, trace, at, credit, config.draws, generator)
    return Output(treatment.subject.labelled(rows, frozen=job.params["frozen"], seed=job.seed))


def _rules_by_network(given: Any, config: RuleConfig) -> dict[str, list[tuple[Rule, RuleConfig]]]:
    """Each network's rules with their settings, in their order after backprop."""
    networks: dict[str, dict[tuple[Any, RuleConfig], Rule]] = {}
    for source, own in _with_settings(given):
        if strays := [name for name in own if name not in _OWN_SETTINGS]:
            raise InputError(
                f"A rule cannot have its own '{strays[0]}', only {', '.join(_OWN_SETTINGS)}. Give "
                "any other setting as a keyword."
            )
        settings, rule = RuleConfig.of(dict(config) | dict(own)), rule_of(source)
        network = settings.architecture if isinstance(settings.architecture, str) else "own network"
        key = rule.name if isinstance(source, str) else source
        networks.setdefault(network, {})[key, settings] = rule
    return {network: _checked_rules(network, rules, config) for network, rules in networks.items()}


def _with_settings(given: Any) -> Iterator[tuple[Any, Mapping[str, Any]]]:
    several = isinstance(given, list | tuple)
    if several and len(given) == 2 and isinstance(given[1], Mapping):
        yield given[0], given[1]
    elif several:
        for each in given or ["bp"]:
            yield from _with_settings(each)
    else:
        yield given, {}


def _checked_rules(
    network: str, rules: dict[tuple[Any, RuleConfig], Rule], config: RuleConfig
) -> list[tuple[Rule, RuleConfig]]:
    shared = {own.model_copy(update={"penalties": config.penalties}) for _, own in rules}
    if len(shared) > 1:
        raise InputError(
            f"The rules on the {network} differ in more than their penalties, so they could not be "
            "compared. Give them one size, length and rate, or audit them apart."
        )
    backprop = [(rule, own) for (key, own), rule in rules.items() if key == "bp"]
    others = [(rule, own) for (key, own), rule in rules.items() if key != "bp"]
    ordered = [*(backprop or [(rule_of("bp"), shared.pop())]), *others]
    names = [slug(rule.name) for rule, _ in ordered]
    for (rule, _), name in zip(ordered, names, strict=True):
        if names.count(name) > 1:
            raise InputError(
                f"Two rules have a name like '{rule.name}'. Give each its own, with `name=`."
            )
    return ordered


def _data_set(data: Any, test: Any, seed: int) -> DataSet:
    if not isinstance(data, str | os.PathLike):
        return data_set_from(data, test, seed)
    if test is not None:
        raise InputError(
            f"`test` goes with tensors or a Dataset. Put a test split in {data} itself."
        )
    return load_data_set(data)


def _resolved(config: RuleConfig, data: DataSet) -> RuleConfig:
    """The settings with device, dtype and epochs filled in, once they are seen to fit the data."""
    assert data.test is not None
    if len(data.test.y) < MIN_EXAMPLES:
        raise InputError(
            f"{data.name} has {len(data.test.y)} test examples. Give {MIN_EXAMPLES} or more."
        )
    if config.depth * config.width**2 > MAX_SIZE:
        raise InputError(f"depth × width² may be at most {MAX_SIZE:,}. Choose a smaller network.")
    shape = data.train.x.shape[1:]
    channels_last = len(shape) == 3 and shape[2] in _CHANNELS and shape[0] > max(_CHANNELS)
    spatial = config.augment or config.architecture in ("vit", "resnet")
    if (config.augment and len(shape) != 3) or (spatial and channels_last):
        raise InputError(
            f"The examples of {data.name} have shape {shape}. Give images as (channels, height, "
            "width), or use the mlp without augment."
        )
    where = {"device": usable_device(config.device), "dtype": config.dtype or "float32"}
    steps_an_epoch = math.ceil(len(data.train.y) / config.batch_size)
    epochs = config.epochs or math.ceil(1000 / steps_an_epoch)
    return config.model_copy(update=where | {"epochs": epochs})


def _few_of(data: DataSet) -> DataSet:
    few = Examples(*(array[spread(len(array)).numpy()] for array in data.train))
    return DataSet(data.name, few, few, data.classes)


def _batches(data: DataSet, config: RuleConfig) -> Batches:
    where = str(config.device), str(config.dtype)
    return Batches(
        data, config.batch_size, *where, augment=config.augment, standardize=config.standardize
    )


def _manifest(context: _Context, configs: dict[str, RuleConfig], **parts: Any) -> Manifest:
    data, subjects = context.data, [each.subject for each in context.treatments]
    assert data.test is not None
    recorded = {
        network: own.model_dump(mode="json", exclude={"architecture", "penalties"})
        for network, own in configs.items()
    }
    first = next(iter(recorded.values()))
    config = first | {"architecture": list(configs)} | context.config.thresholds
    networks = []
    for network, own in recorded.items():
        config |= {f"{network} {name}": each for name, each in own.items() if each != first[name]}
        size = ("depth", "width") if isinstance(configs[network].architecture, str) else ()
        networks.append(
            {"network": network} | {name: own[name] for name in (*size, "epochs", "rate")}
        )
    return Manifest(
        assay="audit",
        config={"rules": [f"{each.network}: {each.name}" for each in subjects], **config},
        details={
            "data": data.name,
            "train": len(data.train.y),
            "test": len(data.test.y),
            "examples": min(first["examples"], len(data.test.y)),
            "subjects": list(map(asdict, subjects)),
            "networks": networks,
        },
        **parts,
    )
