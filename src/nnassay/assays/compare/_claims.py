"""One claim for each treatment, stratum and metric."""

import pandas as pd

from nnassay._errors import InputError
from nnassay.evidence import Role
from nnassay.verdicts import Claim

CLAIM = "beats-controls"


def claims_for(evidence: pd.DataFrame, margin: float, *, lower_is_better: bool) -> list[Claim]:
    """Each treatment stands against all the table's baselines and nulls, and all are primary."""
    arms = evidence.loc[evidence["split"] == "test", ["metric", "stratum", "arm", "role"]]
    arms = arms.drop_duplicates().sort_values(["metric", "stratum", "arm"])
    several_metrics = arms["metric"].nunique() > 1
    claims = []
    for metric, measured in arms.groupby("metric"):
        # A control that one stratum lacks makes that stratum's claim invalid, not easier.
        named = {r: tuple(sorted(set(measured["arm"][measured["role"] == r]))) for r in Role}
        about = f" for the metric '{metric}'" if several_metrics else ""
        if not named[Role.TREATMENT]:
            raise InputError(
                f"No arm has the role treatment{about}. Give that role to your method."
            )
        if not named[Role.BASELINE] + named[Role.NULL]:
            raise InputError(
                f"No arm has the role baseline or null{about}, so there is nothing to compare "
                "with. Add a control."
            )
        treatments = measured[measured["role"] == Role.TREATMENT]
        for stratum, arm in zip(treatments["stratum"], treatments["arm"], strict=True):
            claims.append(
                Claim(
                    name=CLAIM,
                    kind="contrast",
                    arm=arm,
                    metric=metric,
                    where={"arm": arm, "stratum": stratum}
                    | ({"metric": metric} if several_metrics else {}),
                    scope={"split": "test", "stratum": stratum},
                    baselines=named[Role.BASELINE],
                    nulls=named[Role.NULL],
                    positives=named[Role.POSITIVE],
                    margin=margin,
                    direction="below" if lower_is_better else "above",
                )
            )
    return claims
