"""What was found of one tensor's gradient, and the sentence that says it."""

import math
from dataclasses import dataclass

from nnassay.numerics._causes import Blame, Cause

_REMEDIES = {
    Cause.ABSORPTION: "add these terms in a wider dtype, or keep the large one out of the sum",
    Cause.CANCELLATION: "centre the values or rearrange so that no near-equal terms are "
    "subtracted, or use a wider dtype there",
    Cause.OVERFLOW: "scale the values down first, work with logarithms, or use a dtype with more "
    "range there",
    Cause.UNDERFLOW: "scale the values or the loss up first, work with logarithms, or use a dtype "
    "with more range there",
    Cause.SATURATION: "compute the slope from the input and not from the rounded output, as "
    "exp(logsigmoid(x)) does for a sigmoid, or use a wider dtype there",
    Cause.MASKED_NAN: "mask the operation's input too, as in where(ok, f(where(ok, x, 1)), y)",
    Cause.SINGULAR: "use a form that is regular at this point, write its backward yourself, or "
    "move the input off the point",
    Cause.FLIP: "make this comparison in a wider dtype, or on the values before they are rounded",
    Cause.KINK: "use one smooth operation, such as softplus, in place of pieces whose kinks cancel",
    Cause.WRONG_BACKWARD: "correct the backward so that it is the derivative of the forward",
    Cause.DETACHED: "keep this value in the graph, unless the gradient is meant to stop there",
    Cause.UNKNOWN: "check this operation by itself, on the values that it gets here",
}


@dataclass(frozen=True)
class Fault:
    """Where autograd's gradient is wrong. `true` is NaN if no reference gives a value."""

    entry: str
    autograd: float
    true: float
    blame: Blame

    def __str__(self) -> str:
        digits = 3 if f"{self.autograd:.2g}" != f"{self.true:.2g}" else 7
        given, true = (_number(each, digits) for each in (self.autograd, self.true))
        truth = "function is finite" if math.isnan(self.true) else f"true gradient is {true}"
        cause = self.blame.cause
        why = f"{cause}" if cause is Cause.UNKNOWN else f"and the cause is {cause}"
        return (
            f"autograd gives {given} {self.entry}, where the {truth}; the first operation at "
            f"fault is {self.blame}, {why}; remedy: {self.blame.remedy or _REMEDIES[cause]}"
        )


@dataclass(frozen=True)
class Outcome:
    """What was found of one tensor. With no `error`, it could not be checked."""

    note: str
    error: float | None = None
    tolerance: float | None = None
    fault: Fault | None = None

    @classmethod
    def refuted(cls, fault: Fault, error: float, tolerance: float) -> "Outcome":
        return cls(str(fault), error, tolerance, fault)


def _number(value: float, digits: int) -> str:
    return "NaN" if math.isnan(value) else f"{value:z.{max(digits, 4 * (abs(value) >= 999))}g}"
