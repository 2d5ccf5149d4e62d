"""Backprop, feedback alignment and equilibrium propagation. a_l is the credit for the state h_l."""

import operator
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from nnassay.training._rule import (
    Rule,
    Step,
    at_each_position,
    features_back,
    width_of,
)


class Backprop(Rule):
    """a_l = ∂CE/∂h_l."""

    name = "bp"

    def credit(self, step: Step) -> list[Tensor]:
        return step.backprop()


class FeedbackAlignment(Rule):
    """Backprop, with a fixed random matrix in place of each weight.

    That holds for linear and convolutional layers, and for attention's projections. Skip
    connections, norms and activations pass the signal back as they do in backprop.
    """

    name = "fa"

    def prepare(self, step: Step) -> None:
        drawn = [fa_feedback(weight, torch.default_generator) for weight in _weights(step)]
        self.feedback = nn.ParameterList(drawn).requires_grad_(False)

    def credit(self, step: Step) -> list[Tensor]:
        # The pass's graph holds the weights' own memory. Lending that memory to the feedback
        # matrices, through `.data` so that autograd does not object, saves a second forward pass.
        weights = [weight.data for weight in _weights(step)]
        kept = [weight.clone() for weight in weights]
        try:
            for weight, feedback in zip(weights, self.feedback, strict=True):
                weight.copy_(feedback)
            return step.backprop()
        finally:
            for weight, own in zip(weights, kept, strict=True):
                weight.copy_(own)


def _weights(step: Step) -> Iterator[Tensor]:
    for module in nn.ModuleList([*step.blocks, step.head]).modules():
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            yield module.weight
        elif isinstance(module, nn.MultiheadAttention):
            yield module.in_proj_weight


def fa_feedback(weight: Tensor, generator: torch.Generator) -> Tensor:
    """What stands in for `weight` on the way back: Gaussian, of its shape and root mean square.

    A linear layer sends `signal @ feedback` back where backprop sends `signal @ weight`. It is
    drawn on the CPU in float64, so that a seed gives one matrix on every device and in every dtype.
    """
    scale = weight.detach().cpu().double().square().mean().sqrt()
    drawn = torch.randn(weight.shape, generator=generator, dtype=torch.float64)
    return (drawn * scale).to(weight)


class DirectFeedback(Rule):
    """a_l = B_lᵀe at every position, with each B_l ~ N(0, 1/classes) and fixed."""

    name = "dfa"
    feedback: Tensor

    def prepare(self, step: Step) -> None:
        classes = step.error.shape[1]
        drawn = [dfa_feedback(classes, width_of(h), torch.default_generator) for h in step.states]
        # Side by side, so that one product serves all the layers.
        self.register_buffer("feedback", torch.cat(drawn, dim=1).to(step.error))

    def credit(self, step: Step) -> list[Tensor]:
        signals = (step.error @ self.feedback).split([width_of(h) for h in step.states], dim=1)
        return [
            features_back(at_each_position(signal, state))
            for signal, state in zip(signals, step.states, strict=True)
        ]


def dfa_feedback(outputs: int, width: int, generator: torch.Generator) -> Tensor:
    """B ~ N(0, 1/outputs), of shape (outputs, width), in float64.

    A layer of that width receives `error @ B`.
    """
    return torch.randn(outputs, width, generator=generator, dtype=torch.float64) / outputs**0.5


class EquilibriumPropagation(Rule):
    """a_l = -ε_l / β at the nudged state, which tends to the gradient as β goes to 0.

        E = ½ Σ ‖ε_l‖²        ε_0 = h_0 - stem(x)        ε_{l+1} = h_{l+1} - h_l - f_l(h_l)

    The forward pass is the free state, where E = 0. The nudged state descends E + β·CE from there,
    for `steps` steps of size `rate`.
    """

    name = "ep"

    def __init__(self, *, beta: float = 0.5, steps: int = 20, rate: float = 0.1) -> None:
        super().__init__()
        self.beta, self.steps, self.rate = beta, steps, rate

    def credit(self, step: Step) -> list[Tensor]:
        nudged = self._nudged(step, holds_first=True)
        with torch.no_grad():
            predicted = [step.states[0], *map(operator.call, step.blocks, nudged)]
            return [(p - h) / self.beta for h, p in zip(nudged, predicted, strict=True)]

    def _nudged(self, step: Step, *, holds_first: bool) -> list[Tensor]:
        """`holds_first` says whether the energy has the term ε_0."""
        states = list(step.states)
        for done in range(self.steps):
            # The nudge travels down one state a step, and the blocks below it are still at rest.
            low = max(len(step.blocks) - done, 0)
            moving = [h.detach().requires_grad_() for h in states[low:]]
            predicted = list(map(operator.call, step.blocks[low:], moving))
            errors = [h - p.detach() for h, p in zip(states[low + 1 :], predicted, strict=True)]
            loss = nn.functional.cross_entropy(step.head(moving[-1]), step.labels, reduction="sum")
            # The energy's slope at h_l is ε_l - J_lᵀε_{l+1}, where J_l is the Jacobian of block l.
            pulls = torch.autograd.grad([*predicted, -self.beta * loss], moving, [*errors, None])
            first = states[low] - step.states[low] if holds_first else 0
            for at, (pull, error) in enumerate(zip(pulls, [first, *errors], strict=True), low):
                states[at] = states[at].add(pull - error, alpha=self.rate)
        return states


class DisplacementEP(EquilibriumPropagation):
    """a_l = -(h_l,nudged - h_l,free) / β, as in the audit's source.

    Its energy has the blocks' terms only, so nothing holds h_0 in place. A state's displacement
    includes what the states below it moved, and so does not tend to the gradient.
    """

    name = "ep-displacement"

    def credit(self, step: Step) -> list[Tensor]:
        pairs = zip(self._nudged(step, holds_first=False), step.states, strict=True)
        return [(nudged - free) / -self.beta for nudged, free in pairs]
