"""One job for each design, effect and block of tables."""

import numpy as np

from nnassay._seeds import derive_seed
from nnassay.runs import Job, Manifest, Needs, Output, Result, Runner, Stage, slug
from nnassay.studies.verdicts import _claims as words
from nnassay.studies.verdicts._config import StudyConfig
from nnassay.studies.verdicts._designs import DESIGNS
from nnassay.studies.verdicts._page import layout

_BLOCK = 500


def run_study(config: StudyConfig, runner: Runner) -> Result:
    jobs = [
        Job(
            key=slug(design, effect, f"{first:05}"),
            title=f"{design}, effect {effect}",
            params={
                "design": design,
                "effect": effect,
                "tables": range(first, min(first + _BLOCK, config.tables)),
            },
            seed=derive_seed(config.seed, design, effect, first),
        )
        for design in config.designs
        for effect in (words.NONE, words.PLANTED)
        for first in range(0, config.tables, _BLOCK)
    ]
    return runner.run(
        [Stage("simulate", jobs)],
        _Simulate(),
        manifest=Manifest(assay="verdicts", config=config.model_dump(), hashes={}),
        claims=words.claims_for(config.designs),
        schema=words.SCHEMA,
        layout=layout,
    )


class _Simulate:
    """Gives the same tables to all three ways of judging."""

    def __call__(self, job: Job, needs: Needs) -> Output:
        name, effect, numbers = (job.params[key] for key in ("design", "effect", "tables"))
        design, rng = DESIGNS[name], np.random.default_rng(job.seed)
        tables = design.simulate(rng, len(numbers), design.effect * (effect == words.PLANTED))
        ours = tables.judged()
        answers = {
            (words.OURS, words.SUPPORTED): ours.supported,
            (words.OURS, words.COVERED): ours.covered,
            (words.TEXTBOOK, words.SUPPORTED): tables.textbook,
            (words.USUAL, words.SUPPORTED): tables.usual.supported,
            (words.USUAL, words.COVERED): tables.usual.covered,
        }
        rows = []
        for (arm, metric), values in answers.items():
            head = arm.columns | {"stratum": name, "effect": effect, "metric": metric}
            for table, value in zip(numbers, values, strict=True):
                rows.append(head | {"table": table, "value": float(value)})
        return Output(rows)

    def share_machine(self, workers: int) -> None:
        """A job uses one thread as it is."""
