"""The settings of a match, its two claims, and the row that holds what was found of each."""

from dataclasses import asdict, dataclass
from typing import Any

from pydantic import Field

from nnassay._settings import ModelSettings
from nnassay.evidence import Arm, Role, schema
from nnassay.verdicts import Claim

SAME_MATHS, AS_ACCURATE = CLAIMS = ("same-maths", "as-accurate")
ALLOWANCES = 3
"""A gap within this many allowances for earlier rounding is explained."""
MOST_ERROR = 4
"""The candidate may have this many times the reference's rounding error."""
NOT_COMPARED = "Not compared"
"""How the note on outputs that hold no plain numbers starts."""

SCHEMA = schema(
    check=str,
    claim=str,
    output=str,
    measured=float,
    limit=float,
    operation=str,
    source=str,
    reference_operation=str,
    reference_source=str,
    atol=float,
    rtol=float,
    top_token_differs=float,
    note=str,
)
_ARM = Arm("candidate", Role.TREATMENT, "the computation that should match the reference")
_METRICS = {SAME_MATHS: "gap over its limit", AS_ACCURATE: "error over its limit"}


class MatchConfig(ModelSettings):
    """Only what a factory makes is moved or cast. Without a device or dtype, its own stands."""


class ModelConfig(ModelSettings):
    """For a language model. `tokens` is the length of the longer of its two texts."""

    tokens: int = Field(16, ge=4, le=16_384)
    any_base: bool = False


@dataclass(frozen=True)
class Outcome:
    """What was found of one claim. With nothing `measured`, it could not be settled.

    Attributes:
        output: The path of the output that came nearest to its limit, or went furthest past it.
        measured: The gap or the candidate's error there, relative to the output's size.
        operation: The candidate's first at fault, and in `source` its module and line.
    """

    note: str
    output: str | None = None
    measured: float | None = None
    limit: float | None = None
    operation: str | None = None
    source: str | None = None
    reference_operation: str | None = None
    reference_source: str | None = None

    @property
    def holds(self) -> bool:
        return self.measured is not None and self.limit is not None and self.measured <= self.limit

    def row(self, claim: str, check: str | None) -> dict[str, Any]:
        row = _ARM.columns | asdict(self) | {"claim": claim, "check": check}
        if self.measured is not None and self.limit:
            row["value"] = min(self.measured / self.limit, 1e30)
        return row | {"metric": _METRICS[claim]}


@dataclass(frozen=True)
class Match:
    """The two claims' outcomes, and the tolerances of `assert_close` that rounding explains."""

    same_maths: Outcome
    as_accurate: Outcome
    atol: float | None = None
    rtol: float | None = None

    def rows(self, check: str | None) -> list[dict[str, Any]]:
        outcomes = zip(CLAIMS, (self.same_maths, self.as_accurate), strict=True)
        tolerances = {"atol": self.atol, "rtol": self.rtol}
        return [outcome.row(claim, check) | tolerances for claim, outcome in outcomes]


def claim_for(name: str, check: str | None) -> Claim:
    where = {"check": check} if check else {}
    metric = _METRICS[name]
    return Claim(
        name=name, kind="exact", arm=_ARM.name, metric=metric, where=where, scope=where, margin=1
    )
