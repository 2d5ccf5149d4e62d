"""Measures the error of autograd's gradients, and finds the operation at fault.

`RoundingCheck` compares them with float64 shadows, and `FormulaCheck` with central differences.
"""

from nnassay.numerics.backward._formula import KINKED, FormulaCheck
from nnassay.numerics.backward._outcome import Fault, Outcome
from nnassay.numerics.backward._problem import GradientProblem
from nnassay.numerics.backward._rounding import (
    GradientError,
    RoundingCheck,
    erased_effect,
    flipped_gradients,
)

__all__ = [
    "KINKED",
    "Fault",
    "FormulaCheck",
    "GradientError",
    "GradientProblem",
    "Outcome",
    "RoundingCheck",
    "erased_effect",
    "flipped_gradients",
]
