"""Direct feedback alignment: a_l = B_lᵀe, with each B_l ~ N(0, 1/classes) and fixed.

All positions of a state get the same credit.
"""

import torch
from torch import Tensor

from nnassay.training._feedback import dfa_feedback
from nnassay.training._positions import at_each_position, features_back, width_of
from nnassay.training._rule import Rule
from nnassay.training._step import Step


class DirectFeedback(Rule):
    name = "dfa"
    feedback: Tensor

    def prepare(self, step: Step) -> None:
        classes = step.error.shape[1]
        drawn = [dfa_feedback(classes, width_of(h), torch.default_generator) for h in step.states]
        # Side by side, so that one product serves all the layers.
        self.register_buffer("feedback", torch.cat(drawn, dim=1))

    def credit(self, step: Step) -> list[Tensor]:
        signals = (step.error @ self.feedback).split([width_of(h) for h in step.states], dim=1)
        return [
            features_back(at_each_position(signal, state))
            for signal, state in zip(signals, step.states, strict=True)
        ]
