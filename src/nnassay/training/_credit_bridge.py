"""The credit bridge: a_l = ∇_h V(h_l, t_l, e), where V learns the loss that a state leads to.

    V(h_L, 1, e) fits CE, and ∇V fits ∇CE
    V(h_l, t_l, e) fits -τ·log mean_k exp(-V̄(h_{l+1} + σ·ξ_k, t_{l+1}, e) / τ)

V̄ is a moving average of V, and ξ is Gaussian. DFA gives the credit until V has learned something.
"""

import copy
import math

import torch
from torch import Tensor, nn

from nnassay.training._bridge import Bridge, stacked
from nnassay.training._dfa import DirectFeedback
from nnassay.training._positions import features_back
from nnassay.training._rule import Rule
from nnassay.training._step import Step

_TEMPERATURE = 0.1
_NOISE = 0.1
_DRAWS = 8
_AVERAGE = 0.995
_WARM_UP = 0.2


class CreditBridge(Rule):
    name = "credit-bridge"

    def prepare(self, step: Step) -> None:
        self.warm_up = DirectFeedback()
        self.warm_up.prepare(step)
        self.value = Bridge(step, outputs=1)
        self.average = copy.deepcopy(self.value).requires_grad_(False)

    def credit(self, step: Step) -> list[Tensor]:
        if step.progress < _WARM_UP:
            return self.warm_up.credit(step)
        states, scales = stacked(step)
        values = _values(self.value, states.requires_grad_(), step, slice(None))
        slopes = torch.autograd.grad(values.sum(), states)[0]
        return [features_back(each) for each in slopes / scales]

    def loss(self, step: Step) -> Tensor:
        with torch.no_grad():
            for slow, fast in zip(self.average.parameters(), self.value.parameters(), strict=True):
                slow.lerp_(fast, 1 - _AVERAGE)
        states, scales = stacked(step)
        return self._consistency(states, step) + self._terminal(states[-1:], scales[-1], step)

    def _consistency(self, states: Tensor, step: Step) -> Tensor:
        noisy = states[1:] + _NOISE * torch.randn(_DRAWS, *states[1:].shape).to(states)
        ahead = _values(self.average, noisy, step, slice(1, None))
        soft_minimum = -_TEMPERATURE * ((ahead / -_TEMPERATURE).logsumexp(dim=0) - math.log(_DRAWS))
        values = _values(self.value, states[:-1], step, slice(None, -1))
        return (values - soft_minimum).square().mean()

    def _terminal(self, last: Tensor, scale: Tensor, step: Step) -> Tensor:
        last = last.detach().requires_grad_()
        logits = step.head(features_back(last[0] * scale))
        loss = nn.functional.cross_entropy(logits, step.labels, reduction="sum")
        values = _values(self.value, last, step, slice(-1, None))[0]
        wanted = torch.autograd.grad(loss, last)[0]
        slope = torch.autograd.grad(values.sum(), last, create_graph=True)[0]
        misses = (values - step.losses).square().sum() + (slope - wanted).square().sum()
        return misses / len(values)


def _values(bridge: Bridge, states: Tensor, step: Step, layers: slice) -> Tensor:
    """One value for each layer and example: the mean over its positions."""
    return bridge(states, step, layers).flatten(1 - step.states[0].ndim).mean(dim=-1)
