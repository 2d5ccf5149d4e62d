"""Feedback alignment: backprop, with a fixed random matrix in place of each weight.

That holds for the linear and convolutional layers of the blocks and the head, and for attention's
projections. Skip connections, norms and activations pass the signal back as they do in backprop.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from nnassay.training._feedback import fa_feedback
from nnassay.training._rule import Rule
from nnassay.training._step import Step


class FeedbackAlignment(Rule):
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
