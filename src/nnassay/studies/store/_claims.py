"""What the store study fixes before it trains: its sizes, its models and its claims."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from nnassay._settings import Settings, Several
from nnassay.assays.reliance import _claims as assay
from nnassay.verdicts import Claim


class StoreConfig(Settings):
    """The defaults are those of the default size."""

    seed: int = Field(0, ge=0, lt=2**62)
    device: str | None = None
    dtype: Literal["float64", "float32", "bfloat16"] = "float32"
    seeds: int = Field(5, ge=2, le=100)
    corpus: Path | None = None
    layers: int = Field(2, ge=2, le=48)
    width: int = Field(64, ge=8, le=4096, multiple_of=4)
    context: int = Field(40, ge=2, le=1024)
    batch_size: int = Field(32, ge=1, le=4096)
    pretrain_steps: int = Field(800, ge=1)
    pretrain_rate: float = Field(2e-3, gt=0)
    tune_steps: int = Field(300, ge=1)
    tune_rate: float = Field(1e-3, gt=0)
    strengths: Several[Annotated[float, Field(gt=0)]] = (1, 2, 4, 8)
    stories: int = Field(200, ge=10, le=100_000)


SIZES: dict[str, dict[str, Any]] = {
    "smoke": {
        "seeds": 2,
        "width": 16,
        "batch_size": 8,
        "pretrain_steps": 10,
        "tune_steps": 5,
        "strengths": (1, 8),
        "stories": 10,
    },
    "default": {},
    "full": {
        "layers": 4,
        "width": 256,
        "context": 64,
        "pretrain_steps": 10_000,
        "pretrain_rate": 1e-3,
        "tune_steps": 3000,
        "tune_rate": 2e-4,
        "stories": 1200,
    },
}


STRENGTH = 8
"""The injection's strength in the arms that carry claims."""


@dataclass(frozen=True)
class Variant:
    """`dropout` is the share of training stories that get no injection."""

    name: str
    heads: Literal["classifier", "pointer"] | None = None
    strength: float = 0
    dropout: float = 0


def store(strength: float) -> Variant:
    return Variant(f"store ×{strength:g}", "classifier", strength)


PRETRAINED = Variant("pretrained")
PLAIN = Variant("plain")
NO_INJECTION = Variant("no injection", "classifier")
STORE = store(STRENGTH)
POINTER = Variant(f"pointer ×{STRENGTH}", "pointer", STRENGTH)
DROPPED = Variant(f"store ×{STRENGTH} dropped", "classifier", STRENGTH, dropout=0.5)
ARMS = (PLAIN, NO_INJECTION, STORE, POINTER)


def fine_tuned(strengths: tuple[float, ...]) -> list[Variant]:
    """The study's four arms, the sweep of the store's strength, and the store with dropout."""
    return [PLAIN, NO_INJECTION, *map(store, sorted({*strengths, STRENGTH})), DROPPED, POINTER]


CLAIMS = (
    "prior-known",
    "plain-generalizes",
    "store-hurts",
    *assay.CONTRASTS,
    "pointer-helps",
    "pointer-cures",
)

STRATA = {
    (objects, probe): f"{objects} {probe}"
    for objects, probe in product(("held-out", "seen"), ("counterfactual", "normal"))
}
HELD_OUT, PRIOR = STRATA["held-out", "counterfactual"], "prior"
MARGIN, CURE_MARGIN = 0.1, 0.05
PRIOR_BAR, PLAIN_BAR = 0.5, 0.9


def arm_name(variant: Variant, arm: str = assay.ON.name) -> str:
    """A model with no injection has one arm, which goes by the model's name."""
    return f"{variant.name}, {arm}" if variant.strength else variant.name


def claims() -> list[Claim]:
    """The two checks, the failure, its diagnosis on held-out and seen objects, and the remedy."""
    checks = _checks()
    plain, store, pointer = map(arm_name, (PLAIN, STORE, POINTER))

    def contrast(name: str, arm: str, baseline: str, margin: float) -> Claim:
        compared: dict[str, Any] = {"arm": arm, "baselines": (baseline,), "margin": margin}
        return Claim(name=name, kind="contrast", preflights=checks, **compared, **_in(HELD_OUT))

    return [
        *checks,
        contrast("store-hurts", plain, store, MARGIN),
        *_diagnosis(STORE, HELD_OUT, checks),
        *_diagnosis(STORE, STRATA["seen", "counterfactual"], checks),
        contrast("pointer-helps", pointer, store, MARGIN),
        # No worse than plain fine-tuning, by more than the margin.
        contrast("pointer-cures", pointer, plain, -CURE_MARGIN),
    ]


def _checks() -> tuple[Claim, ...]:
    return (
        Claim(
            name="prior-known",
            kind="threshold",
            arm=PRETRAINED.name,
            margin=PRIOR_BAR,
            failure=f"the pretrained model was not shown to know {PRIOR_BAR:g} of the true colours",
            **_in(PRIOR),
        ),
        Claim(
            name="plain-generalizes",
            kind="threshold",
            arm=PLAIN.name,
            margin=PLAIN_BAR,
            failure=f"plain fine-tuning was not shown to reach {PLAIN_BAR:g} on held-out objects",
            **_in(HELD_OUT),
        ),
    )


def _diagnosis(variant: Variant, stratum: str, checks: tuple[Claim, ...]) -> list[Claim]:
    modes = (assay.ON, assay.OFF, assay.ORACLE, assay.SHAM)
    names = {arm.name: arm_name(variant, arm.name) for arm in modes} | {
        assay.REFERENCE.name: PLAIN.name,
        assay.NO_INJECTION.name: NO_INJECTION.name,
    }
    where = {"model": variant.name, "stratum": stratum}
    return assay.contrasts(names, where, "accuracy", MARGIN, checks)


def _in(stratum: str) -> dict[str, Any]:
    return {"metric": "accuracy", "where": {"stratum": stratum}, "scope": {"stratum": stratum}}
