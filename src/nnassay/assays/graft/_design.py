"""The settings, arms and claims of a graft between language models."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from nnassay._settings import ModelSettings, Sorted
from nnassay.data import Template
from nnassay.evidence import MIN_DRAWS, Arm, Role, schema
from nnassay.verdicts import Claim

CLAIMS = ("transfers", "own-vector-works")
MAPS = ("ridge", "procrustes", "cca", "identity")
"""The search tries the first before the others."""

ZERO_SHOT = Arm("zero-shot", Role.BASELINE, "the recipient, given no examples")
CONSTANT = Arm("constant-answer", Role.BASELINE, "the commonest answer, whatever the input")
FEW_SHOT = Arm("few-shot", Role.POSITIVE, "the recipient, given examples")
OWN_VECTOR = Arm("own-vector", Role.POSITIVE, "the recipient with its own task vector")
GRAFT = Arm("graft", Role.TREATMENT, "the donor's task vector, through the map")
SHAM_MAP = Arm("sham-map", Role.NULL, "the donor's vector through a random orthogonal map")
SHUFFLED_PAIRS = Arm("shuffled-pairs", Role.NULL, "through a map fitted on mismatched rows")
RANDOM_VECTOR = Arm("random-vector", Role.NULL, "a random vector of the graft's norm")
UNRELATED_TASK = Arm("unrelated-task", Role.NULL, "the donor's vector of another task, mapped")
INTERCEPT = Arm("intercept-only", Role.NULL, "the map's intercept, with nothing from the donor")
SHUFFLED_QUERY = Arm("shuffled-query", Role.DIAGNOSTIC, "the donor's state for another query")
SHUFFLED_LAYER = Arm("shuffled-layer", Role.DIAGNOSTIC, "the donor's vector from another layer")
TASK_ROWS = Arm("task-rows-map", Role.DIAGNOSTIC, "through a map fitted on the task's own rows")
DONOR_ZERO_SHOT = Arm("donor-zero-shot", Role.DIAGNOSTIC, "the donor, given no examples")
DONOR_FEW_SHOT = Arm("donor-few-shot", Role.DIAGNOSTIC, "the donor, given examples")
NO_OP = Arm("no-op-edit", Role.DIAGNOSTIC, "the recipient, under an edit that changes nothing")
DONOR_NO_OP = Arm("donor-no-op-edit", Role.DIAGNOSTIC, "the donor, likewise")

NULLS = (SHAM_MAP, SHUFFLED_PAIRS, RANDOM_VECTOR, UNRELATED_TASK, INTERCEPT)
RANDOM = (SHAM_MAP, SHUFFLED_PAIRS, RANDOM_VECTOR)
SEARCHED = (OWN_VECTOR, GRAFT, *NULLS, TASK_ROWS)
TESTED = (
    *(ZERO_SHOT, CONSTANT, FEW_SHOT, OWN_VECTOR, GRAFT, *NULLS),
    *(SHUFFLED_QUERY, SHUFFLED_LAYER, TASK_ROWS, DONOR_ZERO_SHOT, DONOR_FEW_SHOT),
)

SETTING_COLUMNS = ["donor_layer", "recipient_layer", "map", "mode", "strength"]

SCHEMA = schema(
    donor=str,
    recipient=str,
    task=str,
    step=str,
    donor_layer=int,
    recipient_layer=int,
    map=str,
    mode=str,
    strength=float,
    expected=str,
    said=str,
    cluster=str,
    note=str,
)


class GraftConfig(ModelSettings):
    """The manual's page on grafts says what each one does."""

    shots: int = Field(10, ge=1, le=1000)
    template: str = Template.DEFAULT
    margin: float = Field(0.1, ge=0, lt=1)
    maps: Sorted[str] | None = Field(None, min_length=1)
    strengths: Sorted[Annotated[float, Field(gt=0)]] = Field((0.5, 1, 2, 4), min_length=1)
    donor_layers: Sorted[int] | None = Field(None, min_length=1)
    recipient_layers: Sorted[int] | None = Field(None, min_length=1)
    max_select: int = Field(50, ge=5, le=10_000)
    max_test: int = Field(100, ge=10, le=10_000)
    vector_prompts: int = Field(16, ge=2, le=1000)
    draws: int = Field(MIN_DRAWS, ge=MIN_DRAWS, le=1000)
    full_grid: bool = False
    batch_mb: int = Field(512, ge=1)
    fast: bool = True
    fields: dict[str, str] | None = None

    @field_validator("maps")
    @classmethod
    def _known(cls, given: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if not set(given or ()) <= set(MAPS):
            raise ValueError(f"Choose among {', '.join(MAPS)}")
        return given

    @field_validator("template")
    @classmethod
    def _has_both_fields(cls, template: str) -> str:
        return Template.checked(template)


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
    baselines = (ZERO_SHOT.name, CONSTANT.name)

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

    recipient_is_steady = idle(NO_OP, "recipient", recipient_tolerance)
    # A donor that gains less than the margin from examples has nothing worth the claim to give.
    donor_has_skill = Claim(
        name="donor-has-skill",
        kind="contrast",
        arm=DONOR_FEW_SHOT.name,
        baselines=(DONOR_ZERO_SHOT.name, CONSTANT.name),
        margin=margin,
        failure=f"the donor was not shown to gain {margin:g} in accuracy from examples",
        **on_test,
    )
    return [
        Claim(
            name="transfers",
            kind="contrast",
            arm=GRAFT.name,
            baselines=baselines,
            nulls=tuple(null.name for null in NULLS),
            positives=(FEW_SHOT.name, OWN_VECTOR.name),
            margin=margin,
            preflights=(
                idle(DONOR_NO_OP, "donor", donor_tolerance),
                recipient_is_steady,
                donor_has_skill,
            ),
            **on_test,
        ),
        Claim(
            name="own-vector-works",
            kind="contrast",
            arm=OWN_VECTOR.name,
            baselines=baselines,
            positives=(FEW_SHOT.name,),
            margin=margin,
            preflights=(recipient_is_steady,),
            **on_test,
        ),
        Claim(
            name="share-recovered",
            kind="estimate",
            arm=GRAFT.name,
            reference=OWN_VECTOR.name,
            baselines=(ZERO_SHOT.name,),
            preflights=(donor_has_skill,),
            **on_test,
        ),
    ]
