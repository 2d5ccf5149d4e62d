"""What a graft claims, and what must hold for the run to be able to tell."""

from typing import Any

from nnassay.assays.graft import _arms as arms
from nnassay.evidence import Arm
from nnassay.verdicts import Claim

CLAIMS = ("transfers", "own-vector-works")


def claims_for(
    where: dict[str, str], margin: float, donor_tolerance: float, recipient_tolerance: float
) -> list[Claim]:
    """The claims about one donor, recipient and task.

    Args:
        donor_tolerance: How far an edit that changes nothing may move the donor's logits.
    """
    scope = {"donor": where["donor"], "recipient": where["recipient"], "stratum": where["task"]}
    on_test: dict[str, Any] = {
        "metric": "accuracy",
        "where": where,
        "scope": scope | {"split": "test"},
    }
    baselines = (arms.ZERO_SHOT.name, arms.CONSTANT.name)

    def idle(arm: Arm, model: str, tolerance: float) -> Claim:
        return Claim(
            name="no-op-edit",
            kind="exact",
            arm=arm.name,
            metric="logit-error",
            scope=scope | {"split": "fit"},
            margin=tolerance,
            failure=f"an edit that changes nothing moved the {model}'s logits",
        )

    recipient_is_steady = idle(arms.NO_OP, "recipient", recipient_tolerance)
    # A donor that gains less than the margin from examples has nothing worth the claim to give.
    donor_has_skill = Claim(
        name="donor-has-skill",
        kind="contrast",
        arm=arms.DONOR_FEW_SHOT.name,
        baselines=(arms.DONOR_ZERO_SHOT.name, arms.CONSTANT.name),
        margin=margin,
        failure=f"the donor was not shown to gain {margin:g} in accuracy from examples",
        **on_test,
    )
    return [
        Claim(
            name="transfers",
            kind="contrast",
            arm=arms.GRAFT.name,
            baselines=baselines,
            nulls=tuple(null.name for null in arms.NULLS),
            positives=(arms.FEW_SHOT.name, arms.OWN_VECTOR.name),
            margin=margin,
            preflights=(
                idle(arms.DONOR_NO_OP, "donor", donor_tolerance),
                recipient_is_steady,
                donor_has_skill,
            ),
            **on_test,
        ),
        Claim(
            name="own-vector-works",
            kind="contrast",
            arm=arms.OWN_VECTOR.name,
            baselines=baselines,
            positives=(arms.FEW_SHOT.name,),
            margin=margin,
            preflights=(recipient_is_steady,),
            **on_test,
        ),
        Claim(
            name="share-recovered",
            kind="estimate",
            arm=arms.GRAFT.name,
            reference=arms.OWN_VECTOR.name,
            baselines=(arms.ZERO_SHOT.name,),
            preflights=(donor_has_skill,),
            **on_test,
        ),
    ]
