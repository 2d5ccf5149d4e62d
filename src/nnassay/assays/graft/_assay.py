"""Puts a graft together: checks, manifest, claims, plan and measuring."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nnassay.assays.graft import _fit, _held_out, _select
from nnassay.assays.graft._arms import SCHEMA
from nnassay.assays.graft._bench import Bench
from nnassay.assays.graft._claims import claims_for
from nnassay.assays.graft._config import GraftConfig
from nnassay.assays.graft._experiment import Experiment
from nnassay.assays.graft._manifest import manifest_for
from nnassay.assays.graft._page import layout
from nnassay.assays.graft._plan import plan
from nnassay.assays.graft._prompts import TaskPrompts
from nnassay.lm import TOLERANCES, ModelSource
from nnassay.runs import Job, Needs, Output, Result, Runner
from nnassay.sites import SharesCores, preserved

_JOBS: dict[str, Callable[[Bench, Job, Needs], Output]] = {
    "bank": _fit.bank,
    "vectors": _fit.vectors,
    "narrow": _select.narrow,
    "search": _select.search,
    "grid": _select.grid,
    "dose": _select.dose,
    "prompted": _held_out.prompted,
    "test": _held_out.test,
    "scrambled": _held_out.scrambled,
}


@dataclass(frozen=True)
class _Measure(SharesCores):
    bench: Bench

    def __call__(self, job: Job, needs: Needs) -> Output:
        with self.bench.model(job.params["model"]).running():
            return _JOBS[job.params["do"]](self.bench, job, needs)


def run_grafts(
    pairs: Sequence[tuple[ModelSource, ModelSource]],
    tasks: Sequence[TaskPrompts],
    config: GraftConfig,
    runner: Runner,
) -> Result:
    with preserved():
        experiment = Experiment(pairs, tasks, config)
        bench = Bench(experiment)
        # Last to first, which leaves loaded the model that the first job needs.
        models = list(enumerate(experiment.models))[::-1]
        hashes = [source.hashes(bench.model(m)) for m, source in models][::-1]
        if runner.elsewhere:
            bench.clear()
        tolerances = [TOLERANCES[source.dtype] for source in experiment.models]
        claims = [
            claim
            for case in experiment.cases
            for claim in claims_for(
                experiment.where(case),
                config.margin,
                tolerances[case.donor],
                tolerances[case.recipient],
            )
        ]
        return runner.run(
            plan(experiment),
            _Measure(bench),
            manifest=manifest_for(experiment, hashes),
            claims=claims,
            schema=SCHEMA,
            layout=layout,
        )
