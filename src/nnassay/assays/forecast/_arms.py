"""The predictors' names, and the columns of a row."""

from nnassay.evidence import Arm, Role, schema

TRUTH = Arm("empirical_gap", Role.POSITIVE, "Measured")
FIXED = Arm("fixed_gap", Role.TREATMENT, "Frozen initialization operator")
VELOCITY = Arm("velocity_gap", Role.TREATMENT, "Linear extrapolation")
RETANGENT = Arm("retangent_gap", Role.TREATMENT, "Relinearization")
LOOKAHEAD = Arm("lookahead_gap", Role.TREATMENT, "Look-ahead interpolation")
BASELINE = Arm("baseline_gap", Role.BASELINE, "The gap at step s")

PREDICTORS = (FIXED, VELOCITY, RETANGENT, LOOKAHEAD)
TITLES = {arm.name: arm.about for arm in (TRUTH, *PREDICTORS, BASELINE)}

SCHEMA = schema(depth=int, width=int, step=int, note=str)


def cell_name(depth: int, width: int) -> str:
    """The stratum of the networks of one shape."""
    return f"depth {depth}, width {width}"
