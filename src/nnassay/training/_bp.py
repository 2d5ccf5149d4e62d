"""Backprop: a_l = ∂CE/∂h_l."""

from torch import Tensor

from nnassay.training._rule import Rule
from nnassay.training._step import Step


class Backprop(Rule):
    name = "bp"

    def credit(self, step: Step) -> list[Tensor]:
        return step.backprop()
