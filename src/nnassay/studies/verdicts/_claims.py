"""The three ways of judging a table, and the targets that ours is held to."""

from collections.abc import Collection
from typing import Any

from nnassay.evidence import Arm, Role, schema
from nnassay.verdicts import Claim

CLAIMS = ("rarely-false", "covers", "keeps-power")
SCHEMA = schema(effect=str, table=int)

OURS = Arm("nnassay", Role.TREATMENT, "the product's own judge")
TEXTBOOK = Arm("textbook test", Role.BASELINE, "the classical test for the design")
USUAL = Arm("usual practice", Role.DIAGNOSTIC, "the best on test, and a percentile bootstrap")

NONE, PLANTED = "none", "planted"
"""Effects. With none, the truth lies on the claim's margin."""

SUPPORTED, COVERED = "supported", "covered"
"""Metrics, each 0 or 1 for a table."""

MOST_FALSE, LEAST_COVERAGE, MOST_POWER_LOST = 0.05, 0.93, 0.05


def claims_for(designs: Collection[str]) -> list[Claim]:
    rare, covers, keeps = CLAIMS
    false: dict[str, Any] = {"direction": "below", "subject": "the rate of false support"}
    power: dict[str, Any] = {"kind": "contrast", "baselines": (TEXTBOOK.name,)}
    return [
        *(_claim(rare, design, NONE, SUPPORTED, MOST_FALSE, **false) for design in designs),
        *(
            _claim(covers, design, effect, COVERED, LEAST_COVERAGE, subject="coverage")
            for design in designs
            for effect in (NONE, PLANTED)
        ),
        *(_claim(keeps, each, PLANTED, SUPPORTED, -MOST_POWER_LOST, **power) for each in designs),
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
