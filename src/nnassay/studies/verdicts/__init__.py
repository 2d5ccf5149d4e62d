"""How often nnassay's own verdicts are wrong, on simulated experiments with a known truth.

It calls the judge that all assays share, since `nnassay.compare` asks only some of its questions.
"""

import os
from typing import Any

import numpy as np

from nnassay._seeds import derive_seed
from nnassay.runs import Dispatcher, Job, Manifest, Needs, Output, Result, Runner, Stage, slug
from nnassay.studies.verdicts import _claims as words
from nnassay.studies.verdicts._claims import CLAIMS
from nnassay.studies.verdicts._designs import DESIGNS
from nnassay.studies.verdicts._page import layout

__all__ = ["CLAIMS", "run"]

_TABLES_A_JOB = 500


def run(
    size: str, *, out: str | os.PathLike[str], workers: int, settings: dict[str, Any]
) -> Result:
    config = words.StudyConfig.of(words.SIZES[size] | settings)
    jobs = [
        Job(
            key=slug(design, effect, f"{first:05}"),
            title=f"{design}, effect {effect}",
            params={
                "design": design,
                "effect": effect,
                "tables": range(first, min(first + _TABLES_A_JOB, config.tables)),
            },
            seed=derive_seed(config.seed, design, effect, first),
            do=_simulate,
        )
        for design in config.designs
        for effect in ((words.NONE, words.PLANTED) if DESIGNS[design].in_scope else (words.NONE,))
        for first in range(0, config.tables, _TABLES_A_JOB)
    ]
    return Runner(out, workers).run(
        [Stage("simulate", jobs)],
        Dispatcher(None),
        manifest=Manifest(assay="verdicts", config=config.model_dump(), hashes={}),
        claims=words.claims_for(config.designs),
        schema=words.SCHEMA,
        layout=layout,
    )


def _simulate(context: None, job: Job, needs: Needs) -> Output:
    """Gives the same tables to all three ways of judging."""
    name, effect, numbers = (job.params[key] for key in ("design", "effect", "tables"))
    design, rng = DESIGNS[name], np.random.default_rng(job.seed)
    tables = design.simulate(rng, len(numbers), design.effect if effect == words.PLANTED else 0.0)
    ours = tables.judged()
    answers = {
        (words.OURS, words.SUPPORTED): ours.supported,
        (words.OURS, words.COVERED): ours.covered,
        (words.TEXTBOOK, words.SUPPORTED): tables.textbook,
        (words.USUAL, words.SUPPORTED): tables.usual.supported,
        (words.USUAL, words.COVERED): tables.usual.covered,
    }
    if not design.in_scope:
        answers[words.OURS, words.UNWARNED] = ours.supported & ~np.asarray(ours.warned)
    rows = []
    for (arm, metric), values in answers.items():
        head = arm.columns | {"stratum": name, "effect": effect, "metric": metric}
        for table, value in zip(numbers, values, strict=True):
            rows.append(head | {"table": table, "value": float(value)})
    return Output(rows)
