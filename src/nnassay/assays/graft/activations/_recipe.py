"""The graft of activations as a recipe: its case, its jobs, and what it records of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.assays.graft.activations import _design as arms
from nnassay.assays.graft.activations._design import (
    MATCHED,
    SCHEMA,
    ActivationsConfig,
    Applicable,
    Claims,
)
from nnassay.assays.graft.activations._fit import fit_maps, map_arrays, stream, train_adapters
from nnassay.assays.graft.activations._grafts import NULLS, Outcomes, borrowed
from nnassay.assays.graft.activations._page import layout
from nnassay.assays.graft.activations._pair import (
    DONOR,
    RECIPIENT,
    UNRELATED,
    Fitted,
    Metric,
    Pair,
    PairedStates,
    Setup,
    opened,
    strata_of,
)
from nnassay.assays.graft.activations._preflight import applicable_arms, probes, scan
from nnassay.data.items import Items
from nnassay.evidence import Arm, Role
from nnassay.experiments.engine import Case, Plan, Setting, Trial
from nnassay.models import Holder, Scores, TappedPass, code_hash
from nnassay.runs import Job, Manifest, Needs, Output, Result, Runner, slug
from nnassay.sites import Site, dtype_name, preserved

STAGES = ("fit", "train", "test", "sweep")

_RANK_DRAWS = 5


def run_pair(
    models: Mapping[str, Any],
    site: Any,
    items: Sequence[Any],
    metric: Any,
    seen: Any,
    config: ActivationsConfig,
    runner: Runner,
) -> Result:
    """`items` holds the target, the control and the task-free items, as the user gave them."""
    holders = {
        role: Holder.of(model, role, config.device, config.dtype, copy=True)
        for role, model in models.items()
        if role != UNRELATED or model is not None
    }
    if metric is not None and not callable(metric):
        raise InputError(
            f"The metric cannot be {metric!r}. Give a function of the output and the labels, or "
            "leave it out for accuracy."
        )
    with preserved():
        strata = strata_of(items[0], items[1], items[2], seen, config)
    setup = Setup(*_sites(site), strata, Metric(metric), config)
    modules = {role: holder.module for role, holder in holders.items()}
    names = {role: holders[role].name for role in (DONOR, RECIPIENT)}
    hashes = {f"weights of the {role}": each.hashes()["weights"] for role, each in holders.items()}
    hashes["code of the metric"] = code_hash(metric)
    plan, kind = Plan(*STAGES), "donor → recipient"
    with opened(modules, setup, config.seed) as pair:
        applicable = applicable_arms(pair)
        manifest = manifest_for("graft-activations", pair, applicable, names, hashes)
        columns = {"donor": DONOR, "recipient": RECIPIENT, "pairs": kind}
        add_graft(plan, ActivationGraft(partial(_given, modules), setup, applicable, columns), pair)
    claims = Claims(applicable, config, setup.metric.name, {kind: MATCHED}, seen is not None)
    return plan.run(runner, manifest=manifest, claims=list(claims), schema=SCHEMA, layout=layout)


def _given(modules: Mapping[str, nn.Module], needs: Needs) -> Mapping[str, nn.Module]:
    return modules


def _sites(given: Any) -> tuple[Site, Site]:
    both = given if isinstance(given, tuple | list) else (given, given)
    if len(both) != 2 or not all(isinstance(each, str | Site) for each in both):
        raise InputError(
            f"The site cannot be {str(given)[:60]}. Give a module's path or a nnassay.Site, or a "
            "pair of them: the donor's and the recipient's."
        )
    donor, recipient = (Site(each) if isinstance(each, str) else each for each in both)
    return donor, recipient


@dataclass
class ActivationGraft(Case):
    """One donor into one recipient. A trial's outcome is an output for each batch.

    Attributes:
        models: Gives the networks by their roles, from a job's needs.
        making: The jobs that make the networks, if the run does so itself.
    """

    models: Callable[[Needs], Mapping[str, nn.Module]]
    setup: Setup
    applicable: Applicable
    columns: Mapping[str, Any]
    making: Mapping[str, Job] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.metric = self.setup.metric.name

    @contextmanager
    def running(self, job: Job, needs: Needs) -> Iterator[None]:
        with opened(self.models(needs), self.setup, job.seed) as pair:
            fits = (each.role for each in pair.donors if "fit" in needs)
            fitted = {role: Fitted.of(needs["fit"], role, pair) for role in fits}
            self._outcomes = Outcomes(pair, self.applicable, fitted, needs.get("train"))
            try:
                yield
            finally:
                del self._outcomes

    @property
    def pair(self) -> Pair:
        return self._outcomes.pair

    def trials(self, arm: Arm, job: Job, needs: Needs) -> list[Trial]:
        """Nulls that are tested side by side each draw from seeds of their own."""
        trials = super().trials(arm, job, needs)
        if arm in NULLS and "step" in job.params:
            return [
                replace(each, seed=derive_seed(job.seed, arm.name, each.draw)) for each in trials
            ]
        return trials

    def score(self, trials: Sequence[Trial], items: Items, split: str) -> list[Scores]:
        pair, outcomes = self.pair, [self._outcomes(trial) for trial in trials]
        layers = self.applicable.layers if split == "test" else ()
        values: list[list[float]] = [[] for _ in trials]
        for batch in items.batches(pair.config.batch_size):
            states = PairedStates(pair, batch, layers, fast=not self.applicable.obstacle)
            for own, outcome in zip(values, outcomes, strict=True):
                own += pair.metric(outcome(states), batch.labels, len(batch.names))
        return [Scores(own) for own in values]

    def maps(self, job: Job, needs: Needs) -> Output:
        return fit_maps(self.pair, self.applicable, **job.params)

    def adapters(self, job: Job, needs: Needs) -> Output:
        return train_adapters(self.pair, self.applicable, needs["fit"], job.seed, **job.params)

    def layer_sweep(self, job: Job, needs: Needs) -> Output:
        """The task-free ridge graft from every donor layer into one recipient layer."""
        pair, donor, strata = self.pair, self.pair.donor, self.setup.strata
        target = pair.recipient.taps[job.params["layer"]]
        sources = [source for source in donor.taps.values() if source.pairs_with(target)]
        if not sources:
            return Output()
        links = [(donor, source, target) for source in sources]
        moments = stream(pair, strata.task_free or strata.control.fit, links)
        maps = [map_arrays(arms.PRIMARY.name, "ridge", each) for each in moments]
        cell = {"split": "select", "stratum": "target", "step": "layers"}
        cell["recipient_layer"] = target.site.path
        output, trial = Output(), Trial(arms.RIDGE_FREE, job.seed)
        for items in strata.target.select.parts(pair.config.batch_size):
            batch = items.batch()
            # The replay was checked at the site alone.
            recipient = TappedPass(pair.recipient, target, batch.inputs, fast=False)
            own, states = recipient.state, donor.states(batch.inputs, sources)
            for source, state, arrays in zip(sources, states, maps, strict=True):
                fitted = Fitted({name: each.to(own) for name, each in arrays.items()})
                grafted = recipient.under(
                    own.lerp(fitted.mapped(state.to(own)), pair.config.strength)
                )
                scores = Scores(pair.metric(grafted, batch.labels, len(items)))
                output.rows += self.rows(trial, scores, items, donor_layer=source.site.path, **cell)
        return output


def add_graft(
    plan: Plan, case: ActivationGraft, like: Pair, prefix: str = "", *, rescue: bool = True
) -> None:
    """Adds one pair's jobs to a plan that has the `STAGES`.

    Args:
        like: Any pair whose networks are laid out as the case's are.
        prefix: Tells the pair's jobs from those of others.
    """
    config, strata, applicable = case.setup.config, case.setup.strata, case.applicable

    def job(name: str, needs: Mapping[str, Job], seeded_as: str = "", **params: Any) -> Job:
        words, seed = (
            [prefix, name] if prefix else [name],
            derive_seed(config.seed, prefix, seeded_as or name),
        )
        kept = "only_seen" in params
        return Job(slug(*words), ", ".join(words), params, seed, {**case.making, **needs}, kept)

    def fit_and_test(tag: str, step: str, running: Sequence[Arm], tested: Any) -> dict[str, Job]:
        which: dict[str, Any] = {"only_seen": bool(tag)}
        made = {"fit": plan.add("fit", job(f"{tag}maps", {}, **which), case, type(case).maps)}
        if applicable.among(arms.ADAPTER):
            training = job(f"{tag}adapters", made, **which)
            made["train"] = plan.add("train", training, case, type(case).adapters)
        drawn = [replace(arm, draws=config.draws) if arm in NULLS else arm for arm in running]
        plan.score("test", job(f"{tag}arms", made, step=step), case, drawn, tested)
        return {"fit": made["fit"]}

    maps = fit_and_test("", "graft", applicable.arms, strata.split("test"))
    if strata.seen_test:
        fit_and_test("seen ", "seen-split", applicable.refitted, strata.seen_test)
    # No claim rests on the sweeps, which run on the select split.
    doses = [
        (arm, {"step": "dose", "strength": strength})
        for arm in applicable.among(arms.PRIMARY, arms.RIDGE_FREE)
        for strength in config.strengths
    ]
    plan.score("sweep", job("strengths", maps), case, doses, strata.split("select"), "select")
    if applicable.among(arms.SUBSPACE):
        ranks, target = job("ranks", maps, "strengths and ranks"), {"target": strata.target.select}
        plan.score("sweep", ranks, case, list(_ranks(like)), target, "select")
    if config.donor_layers or config.recipient_layers:
        for i, path in enumerate(like.recipient.taps, start=1):
            plan.add("sweep", job(f"layers {i}", {}, layer=path), case, type(case).layer_sweep)
    if config.ablate is not None and rescue:
        alone = replace(case, columns={"donor": case.columns["donor"]})
        running = [
            arms.DONOR,
            arms.ABLATED,
            arms.RESCUED,
            replace(arms.SHAM_RESCUE, draws=config.draws),
        ]
        plan.score(
            "sweep", job("rescue", maps, step="rescue"), alone, running, strata.split("test")
        )


def _ranks(pair: Pair) -> Iterator[tuple[Arm, Setting]]:
    widest = min(pair.donor.tap.width, pair.recipient.tap.width)
    shared = {"step": "rank", "strength": pair.config.strength}
    yield arms.PRIMARY, shared
    for rank in sorted({widest, *(2**power for power in range(widest.bit_length()))}):
        yield arms.SUBSPACE, shared | {"rank": rank}
        yield replace(arms.RANDOM_SUBSPACE, draws=_RANK_DRAWS), shared | {"rank": rank}


def manifest_for(
    assay: str, pair: Pair, applicable: Applicable, config: dict[str, Any], hashes: dict[str, str]
) -> Manifest:
    """`config` and `hashes` hold what is known of the models. Only a user's have hashes."""
    networks = (pair.donor, pair.recipient)
    of_data, on_data = scan(pair)
    return Manifest(
        assay=assay,
        config={
            **config,
            **{f"{each.role}_site": asdict(each.tap.site) for each in networks},
            "metric": pair.metric.name,
            "unrelated": pair.unrelated is not None,
            "task_free": pair.strata.task_free is not None,
            "seen": pair.strata.seen_fit is not None,
            **pair.config.model_dump(mode="json"),
            "device": [str(each.device) for each in networks],
            "dtype": [dtype_name(each.dtype) for each in networks],
        },
        hashes=hashes | of_data,
        probes=probes(pair) if hashes else {},
        details={
            "arms": [arm.columns | {"about": arm.about} for arm in applicable.arms],
            "costs": [_cost(arm, pair) for arm in applicable.arms if _has_cost(arm)],
            "left out": applicable.left_out,
            "rank": applicable.rank,
            "layers": {each.role: list(each.taps) for each in networks},
            "splits": [
                {"stratum": stratum, "split": split, "items": len(items)}
                for stratum, split, items in pair.strata.parts()
            ],
        },
        notes=[*on_data, *_notes(pair, applicable)],
    )


def _has_cost(arm: Arm) -> bool:
    return arm.role == Role.TREATMENT or arm in (arms.ADAPTER_LABELS, arms.ADAPTER_DISTILLED)


def _cost(arm: Arm, pair: Pair) -> dict[str, Any]:
    config, width = pair.config, pair.recipient.tap.width
    needs_donor = arm in arms.MAPS or arm == arms.SUBSPACE
    changed = 0
    if arm in arms.WEIGHTS:
        copied = borrowed(arm, pair.donor, pair.recipient, config)
        own = dict(pair.recipient.bare.named_parameters(remove_duplicate=False))
        changed = sum(tensor.numel() for name, tensor in copied.items() if name in own)
    elif arm in arms.TRAINED:
        changed = (2 * width + 1) * config.adapter_width + width
    elif arm == arms.STEERING:
        changed = width
    # The strata take turns, so each fills half of the steps.
    shown = [(config.adapter_steps + turn) // 2 * config.batch_size for turn in (1, 0)]
    sizes = zip(pair.strata.fitting().values(), shown, strict=True)
    labelled = sum(min(len(items), config.adapter_items, most) for items, most in sizes)
    return {
        "arm": arm.name,
        "labelled items used": labelled if arm == arms.ADAPTER_LABELS else 0,
        "parameters changed or added": changed,
        "donor needed at test": "yes" if needs_donor else "no",
    }


def _notes(pair: Pair, applicable: Applicable) -> Iterator[str]:
    for network in (pair.donor, pair.recipient):
        tap = network.tap
        positions = " × ".join(map(str, tap.shape[:-1]))
        yield (
            f"The {network.role}'s state at '{tap.site.path}' was read as {tap.width} features, on "
            f"axis {tap.axes[1]}{f', at {positions} positions' if positions else ''}."
        )
    for stratum, splits in (("target", pair.strata.target), ("control", pair.strata.control)):
        yield splits.note(stratum)
    for name, reason in applicable.left_out.items():
        yield f"Not applicable: {name}, as {reason}."
    if applicable.obstacle and pair.config.fast:
        yield f"The recipient ran whole for every arm, which is slower, as {applicable.obstacle}."
