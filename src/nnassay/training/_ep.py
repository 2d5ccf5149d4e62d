"""Equilibrium propagation, on the energy E = ½ Σ ‖ε_l‖².

    ε_0 = h_0 - stem(x)        ε_{l+1} = h_{l+1} - h_l - f_l(h_l)

The forward pass is the free state, where E = 0. The nudged state descends E + β·CE from there, and
a_l = -ε_l / β at that state, which tends to the gradient as β goes to 0. The displacement
-(h_nudged - h_free) / β equals it at h_0 only: higher up it also holds what the lower states moved.
"""

import torch
from torch import Tensor, nn

from nnassay.training._rule import Rule
from nnassay.training._step import Step


class EquilibriumPropagation(Rule):
    """`rate` is the size of each of the `steps` of descent."""

    name = "ep"

    def __init__(self, *, beta: float = 0.5, steps: int = 20, rate: float = 0.1) -> None:
        super().__init__()
        self.beta, self.steps, self.rate = beta, steps, rate

    def credit(self, step: Step) -> list[Tensor]:
        states = step.states
        for _ in range(self.steps):
            states = [state.detach().requires_grad_() for state in states]
            energy = sum(gap.square().sum() for gap in _gaps(step, states)) / 2
            loss = nn.functional.cross_entropy(step.head(states[-1]), step.labels, reduction="sum")
            slopes = torch.autograd.grad(energy + self.beta * loss, states)
            states = [h.detach() - self.rate * s for h, s in zip(states, slopes, strict=True)]
        with torch.no_grad():
            return [gap / -self.beta for gap in _gaps(step, states)]


def _gaps(step: Step, states: list[Tensor]) -> list[Tensor]:
    predicted = [step.states[0], *(block(h) for block, h in zip(step.blocks, states, strict=False))]
    return [state - prediction for state, prediction in zip(states, predicted, strict=True)]
