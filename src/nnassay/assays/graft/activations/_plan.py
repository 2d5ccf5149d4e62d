"""The jobs of each pair, and the function that does each."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nnassay._seeds import derive_seed
from nnassay.assays.graft.activations import _fit, _held_out, _rescue, _sweeps, _training
from nnassay.assays.graft.activations._arms import ADAPTER, Design
from nnassay.assays.graft.activations._pair import Pair
from nnassay.runs import Job, Needs, Output, Stage, slug

JOBS: dict[str, Callable[[Pair, Design, Job, Needs], Output]] = {
    "fit": _fit.fit,
    "train": _training.train,
    "test": _held_out.test,
    "sweep": _sweeps.dose_and_rank,
    "layers": _sweeps.layers,
    "rescue": _rescue.rescue,
}


@dataclass(frozen=True)
class Case:
    """A donor and a recipient, by name.

    Attributes:
        kind: Pairs of one kind are judged together.
        needs: The jobs that make the models, by each model's role, if the run makes them.
    """

    donor: str
    recipient: str
    kind: str
    needs: Mapping[str, Job] = field(default_factory=dict)


def plan(cases: Sequence[Case], pair: Pair, design: Design) -> list[Stage]:
    """`pair` stands for all the cases, whose networks are laid out alike."""
    stages = defaultdict(list)
    first_of_donor = {case.donor: case for case in reversed(cases)}
    for case in cases:
        prefix = f"{case.donor} to {case.recipient}" if cases[1:] else ""
        for job in _jobs(case, pair, design, prefix):
            if job.params["do"] != "rescue" or case is first_of_donor[case.donor]:
                stages[job.params["do"]].append(job)
    return [Stage(name, stages[name]) for name in JOBS if name in stages]


def _jobs(case: Case, pair: Pair, design: Design, prefix: str) -> Iterator[Job]:
    config = pair.config
    columns = {"donor": case.donor, "recipient": case.recipient, "pairs": case.kind}

    def job(do: str, name: str, step: str, needs: Mapping[str, Job], **params: Any) -> Job:
        return Job(
            key=slug(*filter(None, (prefix, name))),
            title=", ".join(filter(None, (prefix, name))),
            params={"do": do, "columns": columns | {"step": step}} | params,
            seed=derive_seed(config.seed, prefix, name),
            needs={**case.needs, **needs},
            keep=do in ("fit", "train"),
        )

    def chain(step: str, tag: str, *, only_seen: bool) -> list[Job]:
        made = {"fit": job("fit", f"{tag}maps", step, {}, only_seen=only_seen)}
        if design.among(ADAPTER):
            made["train"] = job("train", f"{tag}adapters", step, made, only_seen=only_seen)
        return [*made.values(), job("test", f"{tag}arms", step, made, only_seen=only_seen)]

    main = chain("graft", "", only_seen=False)
    yield from main
    if pair.strata.seen_fit:
        yield from chain("seen-split", "seen ", only_seen=True)
    yield job("sweep", "strengths and ranks", "dose", {"fit": main[0]})
    if config.donor_layers or config.recipient_layers:
        for i, path in enumerate(pair.recipient.taps, start=1):
            yield job("layers", f"layers {i}", "layers", {}, layer=path)
    if config.ablate is not None:
        alone = {"donor": case.donor, "step": "rescue"}
        yield job("rescue", "rescue", "rescue", {"fit": main[0]}, columns=alone)
