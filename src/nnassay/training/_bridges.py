"""Two rules that learn their credit with a helper network of (h_l, t_l, e), where t_l = l / L."""

import copy
import math

import torch
from torch import Tensor, nn

from nnassay._errors import InputError
from nnassay.training._rule import (
    Rule,
    Step,
    at_each_position,
    features_back,
    features_last,
    width_of,
)
from nnassay.training._rules import DirectFeedback

_MIN_HIDDEN = 64
_TEMPERATURE = 0.1
_NOISE = 0.1
_DRAWS = 8
_AVERAGE = 0.995
_WARM_UP = 0.2


class Bridge(nn.Module):
    """The helper MLP, which acts on each position alone.

    It sees each state in units of its root mean square over the batch, since a state may grow a
    millionfold in training.
    """

    def __init__(self, step: Step, outputs: int) -> None:
        super().__init__()
        if len({state.shape for state in step.states}) > 1:
            raise InputError(
                "One bridge serves all the blocks, so their states must have one shape, and not "
                f"{[tuple(state.shape[1:]) for state in step.states]}. Choose another rule."
            )
        width = width_of(step.states[0])
        hidden = max(width, _MIN_HIDDEN)
        self.of_state = nn.Linear(width, hidden)
        self.of_time = nn.Linear(1, hidden, bias=False)
        self.of_error = nn.Linear(step.error.shape[1], hidden, bias=False)
        self.rest = nn.Sequential(
            nn.GELU(), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, outputs)
        )

    def forward(self, states: Tensor, step: Step, layers: slice = slice(None)) -> Tensor:
        """`states` holds these layers of `stacked(step)`, perhaps behind further axes."""
        times = torch.linspace(0, 1, len(step.states)).to(states)[layers]
        time = self.of_time(times.view(-1, *[1] * step.states[0].ndim))
        error = at_each_position(self.of_error(step.error), step.states[0])
        return self.rest(self.of_state(states) + (time + error))


def stacked(step: Step) -> tuple[Tensor, Tensor]:
    """All the states along a new first axis, with the features last and scaled; and each scale."""
    states = torch.stack([features_last(state) for state in step.states])
    scales = states.square().mean(dim=list(range(1, states.ndim)), keepdim=True).sqrt()
    return states / scales, scales


class StateBridge(Rule):
    """a_l = ∇_h CE(head(G(h_l, t_l, e))), where G regresses h_L."""

    name = "state-bridge"

    def prepare(self, step: Step) -> None:
        self.predictor = Bridge(step, outputs=width_of(step.states[-1]))

    def credit(self, step: Step) -> list[Tensor]:
        states, scales = stacked(step)
        predicted = self.predictor(states.requires_grad_(), step) * scales[-1]
        logits = step.head(features_back(predicted.flatten(0, 1)))
        labels = step.labels.repeat(len(states))
        loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
        return [features_back(each) for each in torch.autograd.grad(loss, states)[0] / scales]

    def loss(self, step: Step) -> Tensor:
        states, _ = stacked(step)
        return (self.predictor(states, step) - states[-1]).square().mean()


class CreditBridge(Rule):
    """a_l = ∇_h V(h_l, t_l, e), where V learns the loss that a state leads to.

        V(h_L, 1, e) fits CE, and ∇V fits ∇CE
        V(h_l, t_l, e) fits -τ·log mean_k exp(-V̄(h_{l+1} + σ·ξ_k, t_{l+1}, e) / τ)

    V̄ is a moving average of V, and ξ is Gaussian. DFA gives the credit while V is untrained.
    """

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
