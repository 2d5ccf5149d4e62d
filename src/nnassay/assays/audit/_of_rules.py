"""Audits rules: trains each over seeds, beside backprop and a baseline with frozen blocks."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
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
from nnassay.runs import (
    Dispatcher,
    Job,
    Manifest,
    Needs,
    Output,
    Result,
    RunFolder,
    Runner,
    Stage,
    slug,
)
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
    is_built_in,
    rule_of,
    spread,
)

GivenRule = RuleSource | tuple[RuleSource, Mapping[str, Any]]

MAX_SIZE = 1 << 28
"""Of depth × width², where the MLP has half a billion parameters."""

_OWN_SETTINGS = ("architecture", "depth", "width", "epochs", "rate", "penalties")
_CHANNELS = (1, 3, 4)

_Probe = Callable[[Training, Tensor, Tensor], list[float | None]]
_Probed = dict[str, list[float | None]]


@dataclass(frozen=True)
class _Treatment:
    """One rule on one network, with one penalty.

    Attributes:
        probes: Of the user's code in it, by what a message calls that code.
    """

    subject: Subject
    rule: Rule
    recipe: Recipe
    penalty: float
    probes: Mapping[str, _Probe]

    def blamed(self, when: str) -> AbstractContextManager[None]:
        """The user's code may pass the trial step, and fail later."""
        if is_built_in(self.rule) and not callable(self.recipe.architecture):
            return nullcontext()
        who, fix = f"The rule {self.rule.name} or its network", "Correct it, and start a new run."
        return blamed_on(who, fix, when=when, but=torch.OutOfMemoryError)

    def probed(self, training: Training, batches: Batches) -> _Probed:
        """It may move buffers, so the training is of no use afterwards."""
        few = batches.test(spread(batches.test_size))
        with self.blamed("on a few examples"):
            return {name: probe(training, *few) for name, probe in self.probes.items()}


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
    treatments, configs = [], {}
    probes: _Probed = {}
    hashes, notes = {"data": data.digest}, list(data.notes)
    with preserved(), torch.inference_mode(False), torch.enable_grad():
        for network, rules in networks.items():
            own = configs[network] = _resolved(rules[0][1], data)
            recipe = Recipe(**{each.name: getattr(own, each.name) for each in fields(Recipe)})
            few = _batches(_few_of(data), own)
            on = f" on the {network}" if len(networks) > 1 else ""
            for rule, settings in rules:
                name = f"rule {rule.name}{on}"
                fix = f"Check that rule and network fit examples of shape {few.shape}."
                with blamed_on(f"A training step by the rule {rule.name}", fix):
                    check_training(rule, few, recipe, own.seed, max(settings.penalties))
                    fresh = Training(rule, few, recipe, own.seed)
                    built = digest(str(fresh.network), weights_hash(fresh.network))
                    depth, due = len(fresh.network) - 2, _probes_for(name, rule, recipe)
                    for penalty in settings.penalties:
                        subject = _subject(rule.name, penalty, network, depth, bool(on))
                        treatments.append(_Treatment(subject, rule, recipe, penalty, due))
                    probes |= treatments[-1].probed(fresh, few)
                hashes[name] = code_hash(rule)
            if callable(own.architecture):
                hashes["network"] = built
                notes += _shared_weights_note(recipe, few, own.seeds)
        context = _Context(data, own, treatments)
        plan = _plan(context)
        manifest = _manifest(context, configs, hashes=hashes, probes=probes, notes=notes)
        if runner.out is not None:
            _replay_trained(context, plan[0].jobs, manifest, RunFolder(runner.out))
        return runner.run(
            plan,
            Dispatcher(context),
            manifest=manifest,
            claims=[c for each in treatments for c in claims_for(each.subject, config.thresholds)],
            schema=SCHEMA,
            layout=layout,
        )


def _probes_for(name: str, rule: Rule, recipe: Recipe) -> dict[str, _Probe]:
    """Built-in code reads nothing but its settings, and so needs none."""
    if not is_built_in(rule):
        return {name: Training.probe_rule}
    if callable(recipe.architecture) and rule.name == "bp":
        return {"architecture": Training.probe_network}
    return {}


def _replay_trained(
    context: _Context, trainings: Sequence[Job], manifest: Manifest, folder: RunFolder
) -> None:
    """Probes the stored networks too, since a limit in the code may bind only once they learn."""
    folder.check_usable(manifest)
    before: _Probed = {}
    now: _Probed = {}
    for job in trainings:
        names = context.treatments[job.params["treatment"]].probes.keys()
        if names <= now.keys() or not folder.is_done(job):
            continue
        if stored := folder.artifact(job).facts.get("probes"):
            treatment, training = context.start(job)
            training.restore(folder.artifact(job).arrays)
            before |= stored
            now |= treatment.probed(training, context.batches)
    if before:
        folder.check_probes(before, manifest.model_copy(update={"probes": now}))


def _shared_weights_note(recipe: Recipe, batches: Batches, seeds: int) -> Iterator[str]:
    if seeds > 1 and len({weights_hash(recipe.network(batches, seed)) for seed in (0, 1)}) == 1:
        yield (
            "The architecture gives every seed the same first weights, so the findings hold for "
            "those weights only. Let it build a new network, and set no seed."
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
        with treatment.blamed(f"in epoch {facts['epochs'] + 1}"):
            loss = training.epoch(facts["epochs"], 0.0 if frozen else treatment.penalty)
        facts = {"epochs": facts["epochs"] + 1, "diverged": not math.isfinite(loss)}
        seen = [{"metric": "loss", "value": loss}, *history_rows(training.chain.trace(*probe))]
        when = {"split": "history", "seed": job.seed, "step": facts["epochs"]}
        rows += treatment.subject.labelled(seen, frozen=frozen, **when)
        job.checkpoint.save(Output(rows, training.arrays(optimizer=True), facts))
    arrays = {name: each.copy() for name, each in training.arrays(optimizer=False).items()}
    probes = {} if frozen or facts["diverged"] else treatment.probed(training, context.batches)
    return Output(rows, arrays, facts | {"probes": probes})


def _test(context: _Context, job: Job, needs: Needs) -> Output:
    treatment, training = context.start(job)
    training.restore(needs["trained"].arrays)
    config, order, chain = context.config, context.order, training.chain
    fetch = context.batches.test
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
        with treatment.blamed("after training"):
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
