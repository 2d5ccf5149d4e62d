"""Sweeps of strength, rank and layers, on the select split. No claim rests on them."""

from collections.abc import Iterator
from typing import Any

from nnassay._seeds import derive_seed
from nnassay.assays.graft.activations import _arms as arms
from nnassay.assays.graft.activations import _grafts
from nnassay.assays.graft.activations._arms import Design
from nnassay.assays.graft.activations._fit import Fitted, map_arrays, stream
from nnassay.assays.graft.activations._network import Tap
from nnassay.assays.graft.activations._pair import DONOR, Pair
from nnassay.assays.graft.activations._reading import Reading
from nnassay.assays.graft.activations._replay import Replay
from nnassay.evidence import Arm
from nnassay.runs import Job, Needs, Output

_RANK_DRAWS = 5

_Point = tuple[Arm, _grafts.Step, dict[str, Any]]


def dose_and_rank(pair: Pair, design: Design, job: Job, needs: Needs) -> Output:
    """Both strata against α, and the target against the subspace's k."""
    config, fitted = pair.config, Fitted.of(needs["fit"], DONOR, pair)
    doses: list[_Point] = [
        (arm, _grafts.treatment(arm, fitted, design.rank), {"step": "dose", "strength": strength})
        for arm in design.among(arms.PRIMARY, arms.RIDGE_FREE)
        for strength in config.strengths
    ]
    ranks = list(_ranks(pair, design, fitted, job.seed)) if design.among(arms.SUBSPACE) else []
    rows = []
    for stratum, items in pair.strata.split("select").items():
        shared = job.params["columns"] | {"split": "select", "stratum": stratum}
        for batch in items.batches(config.batch_size):
            reading = Reading(pair, design, batch)
            met = reading.meeting(fitted, reading.states[DONOR])
            for arm, step, columns in doses + ranks if stratum == "target" else doses:
                output = reading.after(step(met), columns["strength"])
                rows += pair.rows(arm, output, batch, **shared | columns)
    return Output(rows)


def layers(pair: Pair, design: Design, job: Job, needs: Needs) -> Output:
    """The task-free ridge graft from every donor layer into one recipient layer."""
    config, donor, target = pair.config, pair.donor, pair.recipient.taps[job.params["layer"]]
    sources = [source for source in donor.taps.values() if source.pairs_with(target)]
    if not sources:
        return Output()
    task_free = pair.strata.task_free or pair.strata.control.fit
    moments = stream(pair, task_free, [(donor, source, target) for source in sources])
    maps = [map_arrays(arms.PRIMARY.name, "ridge", each) for each in moments]
    rows = []
    for batch in pair.strata.target.select.batches(config.batch_size):
        # The replay was checked at the site alone.
        replay = Replay(pair.recipient, target, batch.inputs, fast=False)
        own, states = replay.state, donor.states(batch.inputs, sources)
        for source, state, arrays in zip(sources, states, maps, strict=True):
            mapped = Fitted({name: each.to(own) for name, each in arrays.items()}).mapped
            output = replay.under(own.lerp(mapped(state.to(own)), config.strength))
            rows += pair.rows(arms.RIDGE_FREE, output, batch, **_cell(job, source, target))
    return Output(rows)


def _cell(job: Job, source: Tap, target: Tap) -> dict[str, Any]:
    paths = {"donor_layer": source.site.path, "recipient_layer": target.site.path}
    return job.params["columns"] | paths | {"split": "select", "stratum": "target"}


def _ranks(pair: Pair, design: Design, fitted: Fitted, seed: int) -> Iterator[_Point]:
    widest = min(pair.donor.tap.width, pair.recipient.tap.width)
    shared = {"step": "rank", "strength": pair.config.strength}
    yield arms.PRIMARY, _grafts.treatment(arms.PRIMARY, fitted, widest), shared
    for rank in sorted({widest, *(2**power for power in range(widest.bit_length()))}):
        yield arms.SUBSPACE, _grafts.treatment(arms.SUBSPACE, fitted, rank), shared | {"rank": rank}
        for draw in range(_RANK_DRAWS):
            step = _grafts.random_subspace(fitted, rank, derive_seed(seed, draw))
            yield arms.RANDOM_SUBSPACE, step, shared | {"rank": rank, "draw": draw}
