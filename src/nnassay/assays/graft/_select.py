"""The jobs on the select split: narrowing, each arm's search, and two sweeps for the figures."""

from dataclasses import asdict, replace
from typing import Any

import torch

from nnassay._seeds import derive_seed
from nnassay.assays.graft import _arms as arms
from nnassay.assays.graft import _search
from nnassay.assays.graft._bench import Bench, vectors_in
from nnassay.assays.graft._offers import OFFERS, own_vector
from nnassay.assays.graft._search import Setting, Space, Trials
from nnassay.evidence import Arm
from nnassay.runs import Artifact, Job, Needs, Output

_GRID_ITEMS = 16
_DOSES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def narrow(bench: Bench, job: Job, needs: Needs) -> Output:
    trials = _trials(bench, job, needs, arms.OWN_VECTOR)
    own = own_vector(vectors_in(needs["recipient"]))
    sites = _search.narrow(trials, own, bench.case(job).recipient_layers)
    return Output(trials.rows, facts={"sites": sites})


def search(bench: Bench, job: Job, needs: Needs) -> Output:
    """The artifact holds each draw's choice, and for the graft the map as well."""
    case, config = bench.case(job), bench.experiment.config
    model, materials = bench.model(case.recipient), bench.materials(job, needs)
    arm = arms.BY_NAME[job.params["arm"]]
    space = Space(case.donor_layers, case.maps, needs["narrow"].facts["sites"], config.strengths)
    if arm == arms.OWN_VECTOR:
        # The recipient is its own donor, so that a graft into itself is exactly this arm.
        layers = case.donor_layers if case.donor == case.recipient else range(model.depth)
        space = replace(space, donor_layers=layers, maps=["identity"])
    elif arm == arms.INTERCEPT:
        space = replace(space, donor_layers=[None], maps=[None])
    draws = config.draws if arm in arms.RANDOM else 1
    offers = [OFFERS[arm.name](materials, derive_seed(job.seed, draw)) for draw in range(draws)]
    trials = _trials(bench, job, needs, arm)
    chosen = _search.search(trials, offers, space)
    offered = [offer(setting) for offer, setting in zip(offers, chosen, strict=True)]
    arrays = {
        "vectors": torch.stack([v.edit(s).vector for v, s in zip(offered, chosen, strict=True)])
    }
    facts: dict[str, Any] = {"settings": [asdict(setting) for setting in chosen]}
    if job.keep:
        best, codec = chosen[0], model.codec
        arrays |= {"vector": arrays["vectors"][0].clone(), **offered[0]._asdict()}
        facts |= best.columns | bench.experiment.where(case)
        facts |= {
            "site": model.sites[best.recipient_layer],
            "template": config.template,
            "start_token": codec.names((codec.start,))[0],
        }
    if arm == arms.GRAFT:
        fitted = materials.bank.fit(chosen[0])
        arrays["map_weight"] = fitted.weight
        arrays |= {"map_source_mean": fitted.source_mean, "map_target_mean": fitted.target_mean}
    return Output(trials.rows, {name: each.float().numpy() for name, each in arrays.items()}, facts)


def grid(bench: Bench, job: Job, needs: Needs) -> Output:
    """Every donor layer into every recipient layer, by the first map and the chosen strength."""
    case, trials = bench.case(job), _trials(bench, job, needs, arms.GRAFT)
    strength = settings_in(needs["chosen"])[0].strength
    settings = [
        Setting(donor_layer, layer, case.maps[0], strength)
        for layer in case.recipient_layers
        for donor_layer in case.donor_layers
    ]
    offer = OFFERS[arms.GRAFT.name](bench.materials(job, needs), job.seed)
    trials.rank("grid", [offer], [settings], _GRID_ITEMS)
    return Output(trials.rows)


def dose(bench: Bench, job: Job, needs: Needs) -> Output:
    """The contrast added at a range of strengths, with each arm's chosen layers and map."""
    strengths = sorted({*_DOSES, *bench.experiment.config.strengths})
    rows = []
    for arm in (arms.OWN_VECTOR, arms.GRAFT):
        chosen, trials = needs[arm.name], _trials(bench, job, needs, arm)
        settings = [replace(settings_in(chosen)[0], strength=each) for each in strengths]
        trials.rank("dose", [dict.fromkeys(settings, vectors_in(chosen)).__getitem__], [settings])
        rows += trials.rows
    return Output(rows)


def settings_in(chosen: Artifact) -> list[Setting]:
    return [Setting(**each) for each in chosen.facts["settings"]]


def _trials(bench: Bench, job: Job, needs: Needs, arm: Arm) -> Trials:
    case = bench.case(job)
    return Trials(
        bench.scorer(job, "select", needs["recipient"]),
        bench.experiment.tasks[case.task].split.select,
        bench.experiment.columns(case, "select") | arm.columns,
    )
