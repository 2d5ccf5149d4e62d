"""The study's settings, the three ways of judging a table, and the targets for ours."""

from collections.abc import Collection
from typing import Any, Literal

from pydantic import Field, field_validator

from nnassay._settings import Settings
from nnassay.evidence import Arm, Role, schema
from nnassay.studies.verdicts._designs import DESIGNS
from nnassay.verdicts import Claim

CLAIMS = ("rarely-false", "covers", "keeps-power")
SCHEMA = schema(effect=str, table=int)

OURS = Arm("nnassay", Role.TREATMENT, "the product's own judge")
TEXTBOOK = Arm("textbook test", Role.BASELINE, "the classical test for the design")
USUAL = Arm("usual practice", Role.DIAGNOSTIC, "the best on test, and a percentile bootstrap")

NONE, PLANTED = "none", "planted"
"""Effects. With none, the truth lies on the claim's margin."""

SUPPORTED, COVERED, UNWARNED = "supported", "covered", "supported with no warning"
"""Metrics, each 0 or 1 for a table."""

OUT_OF_SCOPE = "out-of-scope"
"""The estimates for designs in which no method can keep the promise."""

MOST_FALSE, LEAST_COVERAGE, MOST_POWER_LOST = 0.05, 0.93, 0.05


class StudyConfig(Settings):
    """No model runs: the tables are drawn and judged in float64, on the CPU.

    Attributes:
        tables: How many to simulate for each design with no effect, and as many with one.
        designs: Which to simulate. A design's tables do not depend on the others.
    """

    seed: int = Field(0, ge=0)
    tables: int = Field(2000, ge=2, le=20_000)
    designs: tuple[str, ...] = Field(tuple(DESIGNS), min_length=1)
    dtype: Literal["float64"] = "float64"
    device: Literal["cpu"] = "cpu"

    @field_validator("designs")
    @classmethod
    def _known(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if set(names) - set(DESIGNS):
            raise ValueError(f"Choose among {', '.join(map(repr, DESIGNS))}")
        return tuple(name for name in DESIGNS if name in names)


SIZES: dict[str, dict[str, Any]] = {
    "smoke": {"tables": 20},
    "default": {},
    "full": {"tables": 10_000},
}


def claims_for(chosen: Collection[str]) -> list[Claim]:
    designs = [name for name in chosen if DESIGNS[name].in_scope]
    rare, covers, keeps = CLAIMS
    false: dict[str, Any] = {"direction": "below", "subject": "the rate of false support"}
    power: dict[str, Any] = {"kind": "contrast", "baselines": (TEXTBOOK.name,)}
    return [
        *(_claim(rare, design, NONE, SUPPORTED, MOST_FALSE, **false) for design in designs),
        *(
            _claim(covers, design, effect, COVERED, LEAST_COVERAGE, subject="coverage")
            for design in designs
            for effect in (NONE, PLANTED)
            if DESIGNS[design].covers
        ),
        *(_claim(keeps, each, PLANTED, SUPPORTED, -MOST_POWER_LOST, **power) for each in designs),
        *(
            _claim(OUT_OF_SCOPE, name, NONE, metric, 0, kind="estimate", subject=subject)
            for name in chosen
            if name not in designs
            for metric, subject in (
                (SUPPORTED, "the rate of false support"),
                (UNWARNED, "the rate of false support with no warning"),
                (COVERED, "coverage"),
            )
        ),
        *(
            _claim(OUT_OF_SCOPE, name, NONE, COVERED, 0, kind="estimate", subject="coverage")
            for name in designs
            if not DESIGNS[name].covers
        ),
    ]


def _claim(name: str, design: str, effect: str, metric: str, margin: float, **own: Any) -> Claim:
    own.setdefault("kind", "threshold")
    return Claim(
        name=name,
        arm=OURS.name,
        metric=metric,
        margin=margin,
        where={"design": design, "effect": effect},
        scope={"stratum": design, "effect": effect},
        units=("table",),
        **own,
    )
