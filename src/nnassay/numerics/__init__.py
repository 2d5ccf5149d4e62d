"""Runs a user's function beside float64 shadow values, to tell rounding from error.

Dispatch modes see each operation, a tape records them, and the user's state is put back after.
"""

from nnassay.numerics._arithmetic import MOST_WORK, Exact, Float64, NoPreciseForm, Perturbed
from nnassay.numerics._causes import Blame, Cause, Diagnosis, blame_of, diagnose
from nnassay.numerics._computation import Computation, Outputs, Run
from nnassay.numerics._differences import (
    ROUNDING,
    SMOOTH,
    STEPS,
    Differences,
    Direction,
    Quotient,
    Slope,
    along,
    random_direction,
    settle_slope,
)
from nnassay.numerics._distances import (
    Index,
    at_entry,
    dense,
    distance,
    gradient_tolerance,
    index_of,
    largest,
    relative_error,
    small_suspects,
    spacing,
    worst_entry,
)
from nnassay.numerics._divergence import SLIGHT, Parting, Trace, first_parting, parting_under_noise
from nnassay.numerics._internals import check_torch, pytree
from nnassay.numerics._modes import Flip, Float64Run, LockStep
from nnassay.numerics._precise import Operand, Workspace, differing, half_ulp
from nnassay.numerics._problem import GradientProblem, autograd_nodes
from nnassay.numerics._shadows import WIDE
from nnassay.numerics._state import converted, undisturbed
from nnassay.numerics._tape import Edge, Step, Tape, Value
from nnassay.numerics._trail import Entry, Link, trail

__all__ = [
    "MOST_WORK",
    "ROUNDING",
    "SLIGHT",
    "SMOOTH",
    "STEPS",
    "WIDE",
    "Blame",
    "Cause",
    "Computation",
    "Diagnosis",
    "Differences",
    "Direction",
    "Edge",
    "Entry",
    "Exact",
    "Flip",
    "Float64",
    "Float64Run",
    "GradientProblem",
    "Index",
    "Link",
    "LockStep",
    "NoPreciseForm",
    "Operand",
    "Outputs",
    "Parting",
    "Perturbed",
    "Quotient",
    "Run",
    "Slope",
    "Step",
    "Tape",
    "Trace",
    "Value",
    "Workspace",
    "along",
    "at_entry",
    "autograd_nodes",
    "blame_of",
    "check_torch",
    "converted",
    "dense",
    "diagnose",
    "differing",
    "distance",
    "first_parting",
    "gradient_tolerance",
    "half_ulp",
    "index_of",
    "largest",
    "parting_under_noise",
    "pytree",
    "random_direction",
    "relative_error",
    "settle_slope",
    "small_suspects",
    "spacing",
    "trail",
    "undisturbed",
    "worst_entry",
]
