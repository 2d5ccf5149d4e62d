"""The state bridge: G(h_l, t_l, e) regresses h_L, and a_l = ∇_h CE(head(G(h_l, t_l, e)))."""

import torch
from torch import Tensor, nn

from nnassay.training._bridge import Bridge, stacked
from nnassay.training._positions import features_back, width_of
from nnassay.training._rule import Rule
from nnassay.training._step import Step


class StateBridge(Rule):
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
