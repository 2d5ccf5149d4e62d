"""What the store study claims, and what must hold for it to be able to tell."""

from itertools import product
from typing import Any

from nnassay.assays.reliance import _arms as arms
from nnassay.assays.reliance._claims import CONTRASTS, contrasts
from nnassay.studies.store import _variants as variants
from nnassay.studies.store._variants import Variant
from nnassay.verdicts import Claim

CLAIMS = (
    "prior-known",
    "plain-generalizes",
    "store-hurts",
    *CONTRASTS,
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


def arm_name(variant: Variant, arm: str = arms.ON.name) -> str:
    """A model with no injection has one arm, which goes by the model's name."""
    return f"{variant.name}, {arm}" if variant.strength else variant.name


def claims() -> list[Claim]:
    """The two checks, the failure, its diagnosis on held-out and seen objects, and the remedy."""
    checks = _checks()
    plain, store, pointer = map(arm_name, (variants.PLAIN, variants.STORE, variants.POINTER))

    def contrast(name: str, arm: str, baseline: str, margin: float) -> Claim:
        compared: dict[str, Any] = {"arm": arm, "baselines": (baseline,), "margin": margin}
        return Claim(name=name, kind="contrast", preflights=checks, **compared, **_in(HELD_OUT))

    return [
        *checks,
        contrast("store-hurts", plain, store, MARGIN),
        *_diagnosis(variants.STORE, HELD_OUT, checks),
        *_diagnosis(variants.STORE, STRATA["seen", "counterfactual"], checks),
        contrast("pointer-helps", pointer, store, MARGIN),
        # No worse than plain fine-tuning, by more than the margin.
        contrast("pointer-cures", pointer, plain, -CURE_MARGIN),
    ]


def _checks() -> tuple[Claim, ...]:
    return (
        Claim(
            name="prior-known",
            kind="threshold",
            arm=variants.PRETRAINED.name,
            margin=PRIOR_BAR,
            failure=f"the pretrained model was not shown to know {PRIOR_BAR:g} of the true colours",
            **_in(PRIOR),
        ),
        Claim(
            name="plain-generalizes",
            kind="threshold",
            arm=variants.PLAIN.name,
            margin=PLAIN_BAR,
            failure=f"plain fine-tuning was not shown to reach {PLAIN_BAR:g} on held-out objects",
            **_in(HELD_OUT),
        ),
    )


def _diagnosis(variant: Variant, stratum: str, checks: tuple[Claim, ...]) -> list[Claim]:
    modes = (arms.ON, arms.OFF, arms.ORACLE, arms.SHAM)
    names = {arm.name: arm_name(variant, arm.name) for arm in modes} | {
        arms.REFERENCE.name: variants.PLAIN.name,
        arms.NO_INJECTION.name: variants.NO_INJECTION.name,
    }
    where = {"model": variant.name, "stratum": stratum}
    return contrasts(names, where, "accuracy", MARGIN, checks)


def _in(stratum: str) -> dict[str, Any]:
    return {"metric": "accuracy", "where": {"stratum": stratum}, "scope": {"stratum": stratum}}
