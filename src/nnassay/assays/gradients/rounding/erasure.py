"""Finds a gradient that is true of the exact function, and not of the value that is computed."""

import torch

from nnassay.assays.gradients.rounding.comparison import Comparison
from nnassay.assays.gradients.runners.problem import Problem


def erased(problem: Problem, compared: Comparison) -> str | None:
    """The reason, if the value's error is as large as the tensors' whole effect, sum |g x|."""
    sides = problem.plain.outputs, compared.outputs
    real, true = (torch.cat([each.flatten() for each in side]) for side in sides)
    gaps = (true - real).abs().nan_to_num(0, 0)
    lost = gaps.sum().item()
    if lost <= compared.eps * true.abs().nan_to_num(0, 0).sum().item():
        return None
    # An output's weight is at most 1.5.
    most, effect = lost / 0.9 * (1 if len(real) == 1 else 1.5), 0.0
    for name, gradient in sorted(compared.true.items(), key=lambda pair: pair[1].numel()):
        if not compared.readings[name].cancels:
            effect += (gradient * problem.leaves[name].detach()).abs().nansum().item()
        if effect > most:
            return None
    if not effect:
        return None
    worst = gaps.argmax()
    return (
        "the gradient is that of the exact function, but not the slope of what is computed: "
        f"rounding erases the tensor's effect on the value, which is {real[worst]:.9g} where it "
        f"should be {true[worst]:.9g}"
    )
