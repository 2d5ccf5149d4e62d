"""Measures the gap between two computations with rounding taken away, and finds where they part.

A `Computation` runs one side plainly and precisely, and a `Pair` holds two against each other.
"""

from nnassay.numerics.forward._computation import Computation
from nnassay.numerics.forward._divergence import (
    SLIGHT,
    Parting,
    parting_by_setting,
    parting_under_noise,
)
from nnassay.numerics.forward._doubts import near_equal_tables, rests_on_ties
from nnassay.numerics.forward._pair import EXACT, FLOAT32, Pair, Sizes, worst
from nnassay.numerics.forward._precise import Workspace
from nnassay.numerics.forward._rounding import (
    gap_limit,
    least_accurate_step,
    least_limit,
    located,
    one_rounding,
    pooled_errors,
    rounding_error,
    traces_of,
)

__all__ = [
    "EXACT",
    "FLOAT32",
    "SLIGHT",
    "Computation",
    "Pair",
    "Parting",
    "Sizes",
    "Workspace",
    "gap_limit",
    "least_accurate_step",
    "least_limit",
    "located",
    "near_equal_tables",
    "one_rounding",
    "parting_by_setting",
    "parting_under_noise",
    "pooled_errors",
    "rests_on_ties",
    "rounding_error",
    "traces_of",
    "worst",
]
