"""The settings of a comparison, and its claims: one for each treatment, stratum and metric."""

from collections.abc import Collection
from typing import Annotated, Literal

import pandas as pd
from pydantic import BeforeValidator

from nnassay._errors import InputError
from nnassay._settings import Settings, Several
from nnassay.evidence import Role
from nnassay.verdicts import Claim, Overall

CLAIMS = {"better": "beats-controls", "no-worse": "no-worse", "equivalent": "equivalent"}
"""The name of each question's findings."""

OVERALL = "overall"

# An arm may be a number, such as a learning rate.
_Names = Several[Annotated[str, BeforeValidator(str)]]


class CompareConfig(Settings):
    """`nnassay.compare` explains each."""

    margin: float = 0.0
    lower_is_better: bool = False
    claim: Literal["better", "no-worse", "equivalent"] = "better"
    baseline: _Names = ()
    treatment: _Names = ()
    null: _Names = ()
    arm: str | None = None
    value: str | None = None
    item: str | None = None
    seed: str | None = None
    cluster: str | None = None
    repeat: str | None = None
    stratum: str | None = None
    ignore: _Names = ()
    metric: _Names = ()
    missing: Literal["worst", "drop"] | None = None
    overall: bool = False
    weights: Literal["equal", "size"] = "equal"
    generalize: bool = False
    decimal: Literal["point", "comma"] | None = None

    def check(self) -> None:
        """Refuses settings that contradict each other."""
        if self.claim != "better" and self.margin <= 0:
            raise InputError(
                f"The claim {self.claim} needs a margin above 0: the largest difference that would "
                "not matter. Give it with --margin."
            )
        if self.generalize and self.weights == "size":
            raise InputError("With --generalize each stratum counts once. Leave out --weights.")
        if not self.overall and (self.generalize or self.weights == "size"):
            raise InputError("--weights and --generalize shape the overall finding. Add --overall.")


def claims_for(
    evidence: pd.DataFrame, config: CompareConfig, lower_is_better: Collection[str]
) -> list[Claim]:
    """Each treatment stands against all the controls, and all are primary.

    Args:
        lower_is_better: The metrics that a log marks so.
    """
    arms = evidence.loc[evidence["split"] == "test", ["metric", "stratum", "arm", "role"]]
    arms = arms.drop_duplicates().sort_values(["metric", "stratum", "arm"])
    claims, overall = [], []
    for metric, measured in arms.groupby("metric"):
        about = {"metric": metric} if arms["metric"].nunique() > 1 else {}
        shared = _claim(measured, config, lower=config.lower_is_better or metric in lower_is_better)
        treatments = measured[measured["role"] == Role.TREATMENT]
        for stratum, arm in zip(treatments["stratum"], treatments["arm"], strict=True):
            where = {"arm": arm, "stratum": stratum} | about
            own = {"arm": arm, "where": where, "scope": {"split": "test", "stratum": stratum}}
            claims.append(shared.model_copy(update=own))
        strata = tuple(measured["stratum"].unique())
        if config.overall and len(strata) > 1:
            mean = Overall(strata=strata, weights=config.weights, generalize=config.generalize)
            for arm in treatments["arm"].unique():
                where = {"arm": arm, "stratum": OVERALL} | about
                overall.append(
                    shared.model_copy(update={"arm": arm, "where": where, "overall": mean})
                )
    if config.overall and not overall:
        raise InputError(
            "--overall is a mean over strata, and no metric has more than one. Name their column "
            "with --stratum, or leave it out."
        )
    if config.overall and (arms["stratum"] == OVERALL).any():
        raise InputError(f"A stratum is named '{OVERALL}' already. Rename it, or remove its rows.")
    return claims + overall


def _claim(arms: pd.DataFrame, config: CompareConfig, *, lower: bool) -> Claim:
    """What one metric's claims have in common."""
    metric = arms["metric"].iloc[0]
    # A control that one stratum lacks makes that stratum's claim invalid, not easier.
    named = {role: tuple(sorted(set(arms["arm"][arms["role"] == role]))) for role in Role}
    # Being no worse than a null, or like one, is nobody's claim.
    nulls = named[Role.NULL] if config.claim == "better" else ()
    if not named[Role.TREATMENT]:
        raise InputError(
            f"No arm has the role treatment for the metric '{metric}'. Give that role to your "
            "method."
        )
    if not named[Role.BASELINE] + nulls:
        raise InputError(
            f"No arm has the role baseline{' or null' if config.claim == 'better' else ''} for the "
            f"metric '{metric}', so there is nothing to compare with. Name one with --baseline."
        )
    return Claim(
        name=CLAIMS[config.claim],
        kind="contrast",
        arm=named[Role.TREATMENT][0],
        metric=metric,
        scope={"split": "test"},
        baselines=named[Role.BASELINE],
        nulls=nulls,
        positives=named[Role.POSITIVE],
        margin=-config.margin if config.claim == "no-worse" else config.margin,
        direction="within" if config.claim == "equivalent" else "below" if lower else "above",
        missing=config.missing,
        detailed=True,
    )
