"""The study's settings, its constructions and arms, and what is claimed of each."""

from typing import Any, Literal, get_args

from pydantic import Field

from nnassay._settings import Settings, Several
from nnassay.evidence import Arm, Role, schema
from nnassay.verdicts import Claim

CLAIMS = ("bit-exact", "needs-rounding", "checker-objects")
SCHEMA = schema(construction=str, format=str, activation=str, x=float, y=float, note=str)

TARGETS, SILENCED, ZERO, BANDED = "Theorem 3.1", "Lemma 3.4", "Lemma 3.5", "Theorem 3.2"
CONSTRUCTIONS = (TARGETS, SILENCED, ZERO, BANDED)

EVALUATOR = Arm("evaluator", Role.TREATMENT, "each product rounded, and sums left to right")
TORCH = Arm("torch", Role.TREATMENT, "the same weights in a stock nn.Sequential")
EXACT = Arm("exact arithmetic", Role.NULL, "the same weights, with no rounding")
CHAIN_RULE = Arm("chain rule", Role.BASELINE, "a gradient in proportion to y")
CHECKER = Arm("checker", Role.DIAGNOSTIC, "check_gradients on the stock network")

MISSED, MET, PASSED = "miss", "hit", "pass"
"""Metrics, each 0 or 1 for a point: of a target, of both targets, and of the check."""


Activation = Literal["relu", "elu", "gelu", "swish", "sigmoid", "tanh"]


class StudyConfig(Settings):
    """`dtype` picks one of the two formats. Only the CPU's subnormal arithmetic is studied."""

    seed: int = Field(0, ge=0)
    seeds: int = Field(3, ge=1, le=1000)
    points: int = Field(33, ge=2, le=1000)
    bands: int = Field(24, ge=2, le=24)
    activations: Several[Activation] = Field(get_args(Activation), min_length=1)
    dtype: Literal["float32", "float64"] | None = None
    device: Literal["cpu"] = "cpu"

    @property
    def cells(self) -> list[tuple[str, str]]:
        """Each format with each activation."""
        formats = [self.dtype] if self.dtype else ["float32", "float64"]
        return [(form, each) for form in formats for each in self.activations]


SIZES: dict[str, dict[str, Any]] = {
    "smoke": {
        "seeds": 1,
        "points": 5,
        "bands": 6,
        "activations": ("relu", "sigmoid"),
        "dtype": "float32",
    },
    "default": {},
    "full": {"seeds": 10, "points": 129},
}


def claims_for(config: StudyConfig) -> list[Claim]:
    claims = []
    for construction in CONSTRUCTIONS:
        scope = {"construction": construction}
        # Lemma 3.4 depends on the order of sums, which torch does not promise.
        stock = construction != SILENCED
        for arm in (EVALUATOR, TORCH) if stock else (EVALUATOR,):
            for form in dict.fromkeys(form for form, _ in config.cells):
                claims.append(_never(CLAIMS[0], arm, MISSED, scope | {"format": form}, arm.name))
        claims.append(_never(CLAIMS[1], EXACT, MET, scope))
        if stock:
            claims.append(_never(CLAIMS[2], CHECKER, PASSED, scope))
    return sorted(claims, key=lambda claim: CLAIMS.index(claim.name))


def _never(name: str, arm: Arm, metric: str, scope: dict[str, str], run: str = "") -> Claim:
    where = scope | ({"run in": run} if run else {})
    return Claim(name=name, kind="exact", arm=arm.name, metric=metric, where=where, scope=scope)
