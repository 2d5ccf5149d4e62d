"""Adds a learning rule, and audits it beside backprop: python examples/new_rule.py

Direct random target projection (Frenkel, Lefebvre and Bol) sends each layer a fixed random
projection of the label, so no layer has to wait for the error.
"""

import torch

import nnassay


class TargetProjection(nnassay.Rule):
    def prepare(self, step):
        classes, width = step.error.shape[1], step.states[0].shape[1]
        self.register_buffer("matrices", torch.randn(len(step.states), classes, width))

    def credit(self, step):
        return [-matrix[step.labels] for matrix in self.matrices]


if __name__ == "__main__":
    print(nnassay.audit(TargetProjection(), "digits", depth=2, epochs=5))
