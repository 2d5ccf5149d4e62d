"""Puts a graft of one donor into one recipient together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from nnassay._errors import InputError
from nnassay._seeds import digest
from nnassay.assays.graft.activations._arms import SCHEMA, Design
from nnassay.assays.graft.activations._claims import MATCHED, Claims
from nnassay.assays.graft.activations._config import ActivationsConfig
from nnassay.assays.graft.activations._manifest import manifest_for
from nnassay.assays.graft.activations._page import layout
from nnassay.assays.graft.activations._pair import DONOR, RECIPIENT, UNRELATED, Pair, Setup, opened
from nnassay.assays.graft.activations._plan import JOBS, Case, plan
from nnassay.assays.graft.activations._scoring import Metric
from nnassay.assays.graft.activations._strata import Seen, strata_of
from nnassay.assays.graft.activations._survey import survey
from nnassay.runs import Job, Needs, Output, Result, Runner
from nnassay.sites import SharesCores, Site, placed, preserved, unwrap, weights_hash

_CASE = Case(DONOR, RECIPIENT, kind="donor → recipient")


@dataclass(frozen=True)
class Given:
    """The arguments of `graft_activations`, as yet unchecked."""

    donor: Any
    recipient: Any
    unrelated: Any
    site: Any
    target: Any
    control: Any
    task_free: Any
    metric: Callable[[Any, Any], Any] | None
    seen: Seen | None


@dataclass(frozen=True)
class _Measure(SharesCores):
    models: Mapping[str, nn.Module]
    setup: Setup
    design: Design

    def __call__(self, job: Job, needs: Needs) -> Output:
        with opened(self.models, self.setup, job.seed) as pair:
            return JOBS[job.params["do"]](pair, self.design, job, needs)


def run_pair(
    given: Given,
    config: ActivationsConfig,
    runner: Runner,
) -> Result:
    roles = {DONOR: given.donor, RECIPIENT: given.recipient}
    roles |= {} if given.unrelated is None else {UNRELATED: given.unrelated}
    models = {role: _placed(model, role, config) for role, model in roles.items()}
    if given.metric is not None and not callable(given.metric):
        raise InputError(
            f"The metric cannot be {given.metric!r}. Give a function of the output and the labels, "
            "or leave it out for accuracy."
        )
    with preserved():
        strata = strata_of(given.target, given.control, given.task_free, given.seen, config)
    setup = Setup(*_sites(given.site), strata, Metric(given.metric), config)
    with opened(models, setup, config.seed) as pair:
        design = survey(pair)
        names = {role: type(unwrap(models[role])).__name__ for role in (DONOR, RECIPIENT)}
        manifest = manifest_for("graft-activations", pair, design, names, _hashes(pair))
        stages = plan([_CASE], pair, design)
    claims = Claims(
        design, config, setup.metric.name, {_CASE.kind: MATCHED}, given.seen is not None
    )
    return runner.run(
        stages,
        _Measure(models, setup, design),
        manifest=manifest,
        claims=list(claims),
        schema=SCHEMA,
        layout=layout,
    )


def _placed(model: Any, role: str, config: ActivationsConfig) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"The {role} cannot be a {type(model).__name__}. Give a torch.nn.Module.")
    return placed(model, config.device, config.dtype)


def _sites(given: Any) -> tuple[Site, Site]:
    both = given if isinstance(given, tuple | list) else (given, given)
    if len(both) != 2 or not all(isinstance(each, str | Site) for each in both):
        raise InputError(
            f"The site cannot be {str(given)[:60]}. Give a module's path or a nnassay.Site, or a "
            "pair of them: the donor's and the recipient's."
        )
    donor, recipient = (Site(each) if isinstance(each, str) else each for each in both)
    return donor, recipient


def _hashes(pair: Pair) -> dict[str, str]:
    networks = (*pair.donors, pair.recipient)
    hashes = {f"weights of the {n.role}": weights_hash(n.model) for n in networks}
    if pair.metric.function is not None:
        # A function is known by what it gives, to fewer digits than thread counts can change.
        batch = pair.strata.target.fit[:8].batch()
        scores = [
            pair.metric(network.output(batch.inputs), batch.labels, len(batch.names))
            for network in (pair.donor, pair.recipient)
        ]
        hashes["metric"] = digest([f"{sum(each):.3g}" for each in scores])
    return hashes
