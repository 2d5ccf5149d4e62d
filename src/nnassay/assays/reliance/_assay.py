"""Puts a reliance run together: checks, manifest, claims, plan and measuring."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from nnassay._errors import InputError
from nnassay._seeds import digest
from nnassay.assays.reliance import _arms as arms
from nnassay.assays.reliance import _checks
from nnassay.assays.reliance._claims import claims_for
from nnassay.assays.reliance._config import MAX_ITEMS
from nnassay.assays.reliance._modes import switch_notes
from nnassay.assays.reliance._page import layout
from nnassay.assays.reliance._subject import Subject
from nnassay.runs import Job, Manifest, Needs, Output, Result, Runner, Stage, slug
from nnassay.sites import SharesCores, preserved, weights_hash

_BATCHES_A_JOB = 32


class _Measure(SharesCores):
    """A worker makes its own subject, so that models given by name are not sent to it."""

    def __init__(self, make: Callable[[], Subject]) -> None:
        self._make = make

    def __getstate__(self) -> dict[str, Any]:
        return {"_make": self._make}

    @cached_property
    def subject(self) -> Subject:
        return self._make()

    def __call__(self, job: Job, needs: Needs) -> Output:
        if job.params:
            return Output(self.subject.rows(**job.params))
        idle = _checks.is_idle(self.subject)
        note = "switching the add-on off changes no logit" if idle else None
        row = arms.OFF.columns | {"metric": arms.IDLE, "value": float(idle), "note": note}
        return Output([row | {"stratum": name} for name in self.subject.strata])


def run_reliance(
    make: Callable[[], Subject],
    notes: Sequence[str],
    runner: Runner,
) -> Result:
    """`notes` holds what is already known of the inputs."""
    with preserved():
        measure = _Measure(make)
        subject = measure.subject
        _check_scale(subject, runner)
        manifest = _manifest(subject, _checks.trial(subject), notes)
        names, margin = manifest.config["arms"], subject.config.margin
        claims = [
            claim
            for stratum, heads in _checks.head_names(subject).items()
            for claim in claims_for(stratum, names, subject.metric, margin, heads)
        ]
        plan = [
            Stage("preflight", [Job("0-switch", "the switch", {})]),
            Stage("test", list(_jobs(subject, names))),
        ]
        if runner.elsewhere:
            del subject, measure.subject
        return runner.run(
            plan,
            measure,
            manifest=manifest,
            claims=claims,
            schema=arms.SCHEMA,
            layout=layout,
        )


def _check_scale(subject: Subject, runner: Runner) -> None:
    total = sum(map(len, subject.strata.values()))
    if total > MAX_ITEMS:
        raise InputError(
            f"The strata hold {total:,} items, and the limit is {MAX_ITEMS:,}. Sample."
        )
    for condition in subject.conditions.values():
        if runner.elsewhere and condition.mode and not condition.mode.follows_model:
            raise InputError(
                f"Each worker has a copy of the model, which the {condition.mode.name} would not "
                "reach. Let it take the model as its argument, or use one local worker."
            )


def _jobs(subject: Subject, names: Sequence[str]) -> Iterator[Job]:
    size = _BATCHES_A_JOB * subject.config.batch_size
    for number, (name, stratum) in enumerate(subject.strata.items(), 1):
        for arm in names:
            for start in range(0, len(stratum), size):
                span = range(len(stratum))[start : start + size]
                key = f"{number:03}-{slug(name, arm)}-{start:07}"
                part = f", items {start:,} on" if len(stratum) > size else ""
                yield Job(key, f"{name}, {arm}{part}", {"arm": arm, "stratum": name, "span": span})


def _manifest(subject: Subject, behaviour: dict[str, str], notes: Sequence[str]) -> Manifest:
    about, conditions = subject.about, subject.conditions
    hashes = dict(about["hashes"])
    hashes |= {f"items of the stratum {n}": each.digest() for n, each in subject.strata.items()}
    for arm, condition in conditions.items():
        hashes[f"behaviour of the arm {arm}"] = digest(behaviour[arm])
        if condition.mode is None:
            hashes[f"weights of the arm {arm}"] = weights_hash(condition.model)
    off = conditions[arms.OFF.name]
    return Manifest(
        assay="reliance",
        config=subject.config.model_dump(mode="json")
        | about["config"]
        | {
            "strata": list(subject.strata),
            "arms": [arm.name for arm in arms.ARMS if arm.name in conditions],
            "metric": subject.metric,
        },
        hashes=hashes,
        details=about.get("details", {}),
        notes=[*notes, *about.get("notes", ()), *switch_notes(off.model)],
    )
