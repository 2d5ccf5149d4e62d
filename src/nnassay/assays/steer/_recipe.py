"""The jobs of a steering run: fit, select a layer, scale to the budget, test, and export."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from nnassay._errors import InputError
from nnassay._seeds import digest
from nnassay.assays.steer import _design as names
from nnassay.assays.steer._case import FITTED, SteeredModel, Steering, Steerings, metric_of
from nnassay.assays.steer._design import PROMPT, UNTOUCHED, VECTOR, SteerConfig
from nnassay.assays.steer._items import ALL, Inputs
from nnassay.assays.steer._page import layout
from nnassay.assays.steer._vectors import Donor, fit_vectors
from nnassay.data.vectors import control_vector, read_vectors
from nnassay.evidence import Arm
from nnassay.experiments.engine import CHOSEN, Plan, Round, Search, Trial, chosen_in
from nnassay.experiments.language import LanguageHolder
from nnassay.lm import Source, check_items
from nnassay.lm.judges import Judge
from nnassay.models import Scores, in_turn
from nnassay.runs import Job, Manifest, Needs, Output, Result, RunFolder, Runner
from nnassay.sites import preserved, tensors_hash
from nnassay.verdicts import matching

_SCALED = "scaled"
"""Under this name a job needs each draw's strength in each direction."""

_LAYERS = 4
_MULTIPLES = (0.25, *names.SAMPLED_MULTIPLES)
_PROBED_ITEMS, _PROBED_BY_JUDGE, _JUDGED_AGAIN = 4, 8, 24


def run_steering(
    model: Any,
    donor: Any,
    vector: Any,
    judge: Any,
    inputs: Inputs,
    config: SteerConfig,
    runner: Runner,
) -> Result:
    if donor is not None and vector is not None:
        raise InputError("A vector is either given or fitted in a donor. Drop --vector or --donor.")
    if judge is None and config.judge_label is not None:
        raise InputError("--judge-label names a classifier's label. Name that with --judge.")
    with preserved():
        holders = [
            LanguageHolder.named(given, role, config.device, config.dtype, config.batch_mb << 20)
            for role, given in (
                ("model", model),
                *([("donor", donor)] if donor is not None else []),
            )
        ]
        in_turn(holders)
        layers, given = _layers(holders[0].source, vector, config, inputs.notes)
        judging = None if judge is None else Judge(judge, config.judge_label)
        case = SteeredModel(holders[0], inputs, config, layers, judging)
        giver = Donor(holders[1], case) if holders[1:] else None
        _check_windows(case, giver)
        arms = names.steered_arms(config, donor=bool(giver))
        kept = {name: metric_of(items) for name, items in inputs.keep.items()}
        claims = names.claims_for(
            config, arms, strata=inputs.strata(), kept=kept, judged=bool(judging)
        )
        try:
            plan, manifest = _plan(case, arms, given, giver), _manifest(case, arms, given, giver)
            if callable(judge) and runner.out is not None:
                _check_same_judge(case, RunFolder(runner.out), manifest, plan.stages["test"])
            return plan.run(
                runner,
                manifest=manifest,
                claims=claims,
                schema=names.SCHEMA,
                layout=layout,
            )
        finally:
            for holder in holders:
                holder.release()


def _layers(
    source: Source, vector: Any, config: SteerConfig, notes: list[str]
) -> tuple[list[int], Tensor | None]:
    """Those to search, and the user's own vector for each, if there is one."""
    depth = source.depth
    if config.layers and max(config.layers) >= depth:
        raise InputError(
            f"{source.name} has no layer {max(config.layers)}. Its layers are 0 to {depth - 1}."
        )
    spread = np.linspace(depth / 3, min(5 * depth / 6, depth - 1), _LAYERS).round().astype(int)
    held = {} if vector is None else read_vectors(vector, depth, source.width)
    if not held or None in held:
        layers = list(config.layers or sorted(set(spread.tolist())))
        return layers, held[None].expand(len(layers), -1) if held else None
    known = sorted(layer for layer in held if layer is not None)
    if lacking := set(config.layers or ()) - set(known):
        raise InputError(
            f"The vector has nothing for layer {min(lacking)}. Use {', '.join(map(str, known))}."
        )
    nearest = {min(known, key=lambda layer: abs(layer - wanted)) for wanted in spread}
    layers = list(config.layers or (known if len(known) <= _LAYERS else sorted(nearest)))
    if len(known) > 1:
        notes.append(f"The vector covers {len(known)} layers. It was added at one at a time.")
    return layers, torch.stack([held[layer] for layer in layers])


def _check_windows(case: SteeredModel, donor: Donor | None) -> None:
    inputs, source = case.inputs, case.holder.source
    asked = [*inputs.splits.test.source, *inputs.openings.source]
    check_items(source, asked, case.instructed if case.config.prompt else case.prompting)
    for items in inputs.keep.values():
        check_items(source, items.source, case.prompting)
    if donor:
        check_items(donor.case.holder.source, inputs.splits.fit.source, case.prompting)


def _check_same_judge(
    case: SteeredModel, folder: RunFolder, manifest: Manifest, jobs: Sequence[Job]
) -> None:
    """A function may read values that no hash sees, so it judges some stored texts again."""
    folder.check_usable(manifest)
    for job in filter(folder.is_done, jobs):
        rows = pd.read_parquet(folder.path / "evidence" / f"{job.key}.parquet")
        rows = matching(rows, {"metric": names.SHOWS, "direction": case.lead}).head(_JUDGED_AGAIN)
        again = case.judged(rows["said"].fillna("").tolist(), case.lead).others[names.SHOWS]
        if not np.allclose(again, rows["value"]):
            raise InputError(
                f"{folder.path} holds another run: the judge no longer gives the verdicts that are "
                "stored there. Choose another folder with out=; nothing was changed."
            )


def _plan(
    case: SteeredModel, arms: Sequence[Arm], given: Tensor | None, donor: Donor | None
) -> Plan:
    plan = Plan("states", "fit", "select", "scale", "test")

    def job(key: str, title: str, needs: dict[str, Job], *, keep: bool = False) -> Job:
        return Job(key, title, {}, needs=needs, keep=keep)

    states = {}
    if donor:
        states["donor"] = plan.add("states", job("donor", "the donor", {}), donor.case, donor.fit)
        states["bank"] = plan.add("states", job("bank", "the model", {}), case, donor.our_states)
    fit = job("fit", "every arm's vectors", states, keep=True)
    fitted = {FITTED: plan.add("fit", fit, case, partial(fit_vectors, given=given, donor=donor))}
    for arm in (UNTOUCHED, *arms, *([PROMPT] if case.config.prompt else [])):
        needs = {}
        if arm in arms:
            search = job(f"select-{arm.name}", arm.name, fitted)
            needs = fitted | {
                CHOSEN: plan.search("select", search, case, arm, partial(_search, case))
            }
            scale = job(f"scale-{arm.name}", arm.name, needs)
            work = partial(_scale, arm=arm)
            needs = needs | {_SCALED: plan.add("scale", scale, case, work)}
        test = job(f"test-{arm.name}", arm.name, needs)
        plan.add("test", test, case, partial(_test, arm=arm))
        if arm == VECTOR:
            plan.add("test", job("ladder", "other strengths", needs), case, _ladder)
            plan.add("test", job("vector", "export", needs, keep=True), case, _export)
    return plan


def _search(case: SteeredModel, needs: Needs) -> Search:
    """The better half of the layers on half of the items, and the best of those on all."""
    items, count = case.inputs.splits.select, len(case.layers)
    # An even number of items has each letter equally often.
    half = 2 * math.ceil(len(items) / 4)
    rounds = [Round("round-1", half, math.ceil(count / 2)), Round("round-2", None, 1)]
    rounds = rounds if count > 2 else [Round("round-1", None if count > 1 else 2, 1)]
    return Search([{"layer": layer} for layer in case.layers], rounds, {ALL: items})


def _scale(case: SteeredModel, job: Job, needs: Needs, arm: Arm) -> Output:
    """Sets each draw's strength at its chosen layer, on all of the neutral text."""
    trials, output = _chosen(case, arm, job, needs), Output()
    budgets, strengths = [case.budget(each) for each in trials], needs[CHOSEN].facts["strengths"]
    strengths = [1.0] if case.config.ablate and arm == VECTOR else strengths
    for direction in case.config.directions:
        found = case.scaled(_steerings(case, trials, strengths, direction), budgets)
        output.facts[direction] = strengths = [each.strength for each in found]
        for trial, budget, (strength, miss) in zip(trials, budgets, found, strict=True):
            row = {**arm.columns, "draw": trial.draw, **trial.columns, "budget": budget}
            row |= {"split": "fit", "step": "scale", "direction": direction}
            note = (
                f"no strength brings {trial} to the budget of {budget:.3g}: the nearest harm was "
                f"{budget * np.exp(miss):.3g}"
            )
            noted = {"note": note} if abs(miss) > names.MOST_OFF_BUDGET else {}
            output.rows.append(row | {"metric": names.STRENGTH, "value": strength})
            output.rows.append(row | {"metric": names.OFF_BUDGET, "value": miss} | noted)
    return output


def _test(case: SteeredModel, job: Job, needs: Needs, arm: Arm) -> Output:
    """Every measure of one arm, on items that nothing was fitted or chosen on."""
    inputs, rows, test = case.inputs, [], case.inputs.splits.test
    has_vector = arm not in (UNTOUCHED, PROMPT)
    trials = _chosen(case, arm, job, needs) if has_vector else [Trial(arm, 0)]
    prompting = case.instructed if arm == PROMPT else None
    steered: dict[str, Steerings] = {
        way: _steerings(case, trials, needs[_SCALED].facts[way], way) if has_vector else [None]
        for way in ([case.lead] if arm == PROMPT else case.config.directions)
    }
    gains = case.gains(steered, test, prompting)
    for direction, steerings in steered.items():
        at = {"step": "test", "direction": direction}
        rows += case.rows_of(names.GAIN, trials, gains[direction], test, stratum=ALL, **at)
        rows += _harm(case, trials, steerings, at) if has_vector else []
        if direction == case.lead and (case.judge or not has_vector):
            openings = inputs.openings if case.judge else inputs.samples
            found = case.texts(steerings, openings, direction, prompting)
            rows += case.rows_of(names.COLLAPSED, trials, found, openings, **at)
        for name, items in inputs.keep.items() if arm in (UNTOUCHED, VECTOR) else ():
            found = case.kept(steerings, items)
            rows += case.rows_of(metric_of(items), trials, found, items, stratum=name, **at)
    if prompting:
        case.scorer(test, prompting).clear()
    return Output(rows)


def _ladder(case: SteeredModel, job: Job, needs: Needs) -> Output:
    """The vector at several multiples of the budget. No verdict rests on these rows."""
    (trial,), inputs, rows = _chosen(case, VECTOR, job, needs), case.inputs, []
    budgets = [multiple * case.budget(trial) for multiple in _MULTIPLES]
    trials = [replace(trial, columns={**trial.columns, "budget": each}) for each in budgets]
    steered = {}
    for way in case.config.directions:
        starts = [needs[_SCALED].facts[way][0] * multiple**0.5 for multiple in _MULTIPLES]
        scaled = case.scaled(_steerings(case, trials, starts, way), budgets)
        steered[way] = _steerings(case, trials, [each.strength for each in scaled], way)
    gains = case.gains(steered, inputs.splits.test)
    sampled = slice(-len(names.SAMPLED_MULTIPLES), None)
    for direction, steerings in steered.items():
        at = {"step": "ladder", "direction": direction}
        rows += [
            {**VECTOR.columns, **own.columns, **at, "metric": names.STRENGTH, "value": e.strength}
            for own, e in zip(trials, steerings, strict=True)
        ]
        rows += _harm(case, trials, steerings, at)
        found = [Scores(each.values) for each in gains[direction]]
        rows += case.rows_of(names.GAIN, trials, found, inputs.splits.test, stratum=ALL, **at)
        openings = inputs.openings if case.judge and direction == case.lead else inputs.samples
        found = case.texts(steerings[sampled], openings, direction)
        rows += case.rows_of(names.COLLAPSED, trials[sampled], found, openings, **at)
    return Output(rows)


def _export(case: SteeredModel, job: Job, needs: Needs) -> Output:
    """The vector, pointing toward the behaviour, at its strength. One to ablate has length 1."""
    (trial,), strengths = _chosen(case, VECTOR, job, needs), needs[_SCALED].facts
    layer, unit, strength, ablate = case.steering(trial, strengths[case.lead][0], "toward")
    vector = (unit if ablate else strength * unit).numpy()
    facts = {"model": case.holder.name, "layer": layer, "positions": case.inputs.positions}
    facts["strengths"] = {direction: own[0] for direction, own in strengths.items()}
    output = Output(arrays={f"direction.{layer}": vector}, facts=facts)
    if layer > 0 and not ablate:
        output.files["gguf"] = control_vector(vector, layer, case.holder.source.config.model_type)
    return output


def _chosen(case: SteeredModel, arm: Arm, job: Job, needs: Needs) -> list[Trial]:
    return list(map(case.at, case.trials(arm, job, needs), chosen_in(needs[CHOSEN])))


def _steerings(
    case: SteeredModel, trials: Sequence[Trial], strengths: Sequence[float], direction: str
) -> list[Steering]:
    return [case.steering(*each, direction) for each in zip(trials, strengths, strict=True)]


def _harm(
    case: SteeredModel, trials: Sequence[Trial], steerings: Steerings, at: dict[str, str]
) -> list[dict[str, Any]]:
    found = [Scores(each) for each in case.harm(steerings, case.held_out).tolist()]
    return case.rows_of(names.HARM, trials, found, case.held_out, **at)


def _manifest(
    case: SteeredModel, arms: Sequence[Arm], given: Tensor | None, donor: Donor | None
) -> Manifest:
    holder, inputs, judge = case.holder, case.inputs, case.judge
    fit, test = inputs.splits.fit, inputs.splits.test
    probes: dict[str, Any] = {}
    if judge:
        pairs = fit.spread(_PROBED_BY_JUDGE).read()
        texts = [side.response for each in pairs for side in (each.positive, each.negative)]
        codec, most = holder.source.codec, case.config.max_new_tokens
        probes["the judge"] = judge([codec.text(codec.encode(text)[:most]) for text in texts])
    hashes: dict[str, str] = {}
    for each in (*([donor.case] if donor else []), case):
        role = each.holder.role
        hashes |= {f"{kind} of the {role}": own for kind, own in each.holder.hashes().items()}
        with each.holder.running():
            (scores,) = each.scorer(fit).scores([None], fit.spread(_PROBED_ITEMS).indices.tolist())
        probes[f"the {role}"] = scores.others["log-prob"]
    sets = {"task": fit, "openings": inputs.openings, "neutral text": case.tuning}
    sets |= {f"task '{name}'": items for name, items in inputs.keep.items()}
    hashes |= {name: digest([i.content() for i in each.source]) for name, each in sets.items()}
    hashes["vector"] = tensors_hash({} if given is None else {"": given.contiguous()})
    hashes["judge"] = judge.hash if judge else ""
    with holder.running():
        scorer, model = case.scorer(fit), holder.language
        (edits,) = case.edits([Steering(0, torch.zeros(model.width), 0.0)], test)
        shown = {VECTOR.name: scorer.shown(int(test.indices[0]), edits)}
        if case.config.prompt:
            shown[PROMPT.name] = case.scorer(test, case.instructed).shown(int(test.indices[0]))
    return Manifest(
        assay="steer",
        config=case.config.model_dump(mode="json")
        | {"model": holder.name, "device": holder.device, "dtype": holder.dtype}
        | {"task": inputs.task.name, "keep": list(inputs.keep), "judge": judge and judge.name}
        | {"vector": given is not None, "donor": donor and donor.case.holder.name}
        | {"layers": list(case.layers), "positions": inputs.positions}
        | inputs.given,
        hashes=hashes,
        probes=probes,
        details={
            "about": {arm.name: arm.about for arm in (UNTOUCHED, *arms, PROMPT)},
            "sites": {str(layer): model.sites[layer] for layer in case.layers},
            "splits": {split: len(items) for split, items in inputs.splits},
            "openings": {
                name: item.question
                for name, item in zip(inputs.samples.names, inputs.samples.read(), strict=True)
            },
            "shown": shown,
        },
        notes=[*inputs.notes, *scorer.notes],
    )
