"""One job for each construction, format and activation."""

from nnassay._seeds import derive_seed
from nnassay.assays.gradients.constructions._evaluator import refuse_flush_to_zero
from nnassay.runs import Job, Manifest, Result, Runner, Stage, slug
from nnassay.studies.floating_point._claims import CONSTRUCTIONS, SCHEMA, claims_for
from nnassay.studies.floating_point._config import StudyConfig
from nnassay.studies.floating_point._measure import Measure
from nnassay.studies.floating_point._page import layout


def run_study(config: StudyConfig, runner: Runner) -> Result:
    refuse_flush_to_zero()
    jobs = [
        Job(
            key=slug(f"{construction}-{form}-{activation}"),
            title=f"{construction}, {activation} in {form}",
            params={"construction": construction, "format": form, "activation": activation},
            seed=derive_seed(config.seed, construction, form, activation),
        )
        for construction in CONSTRUCTIONS
        for form, activation in config.cells
    ]
    return runner.run(
        [Stage("construct", jobs)],
        Measure(config),
        manifest=Manifest(assay="floating-point", config=config.model_dump(), hashes={}),
        claims=claims_for(config),
        schema=SCHEMA,
        layout=layout,
    )
