"""The arms of a graft between language models, and the columns of its rows."""

from nnassay.evidence import Arm, Role, schema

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

BY_NAME = {arm.name: arm for arm in TESTED}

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
    note=str,
)
