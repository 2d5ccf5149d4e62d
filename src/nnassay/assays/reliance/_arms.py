"""The arms of a reliance run, and the columns of its rows."""

from nnassay.evidence import Arm, Role, schema

ON = Arm("on", Role.TREATMENT, "the model as it is")
OFF = Arm("off", Role.BASELINE, "the add-on switched off")
ORACLE = Arm("oracle", Role.DIAGNOSTIC, "the add-on given the right content")
SHAM = Arm("sham", Role.NULL, "the add-on given another item's content")
REFERENCE = Arm("reference", Role.POSITIVE, "a model trained without the add-on")
NO_INJECTION = Arm(
    "no-injection", Role.POSITIVE, "a model trained with the add-on's losses, and not its output"
)

ARMS = (ON, OFF, ORACLE, SHAM, REFERENCE, NO_INJECTION)
BY_NAME = {arm.name: arm for arm in ARMS}

HEAD_ACCURACY = "head-accuracy"
IDLE = "idle"
"""The metric of the switch's check: 1 if it changed no logit, and otherwise 0."""

COLUMNS: dict[str, type] = {"head": str, "expected": str, "said": str, "note": str}
SCHEMA = schema(**COLUMNS)
