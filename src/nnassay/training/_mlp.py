"""An MLP as plain tensors, and full-batch descent on L = ‖f - y‖²/2n under any feedback."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from nnassay.training._rules import dfa_feedback, fa_feedback

Activation = Callable[[Tensor], Tensor]


class Layer(NamedTuple):
    """A linear layer's parameters, or a change to them."""

    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Mlp:
    """Linear layers, with an elementwise activation between each two."""

    layers: Sequence[Layer]
    activations: Sequence[Activation]

    def moved(self, changes: Sequence[Layer], by: float) -> "Mlp":
        layers = [
            Layer(w.add(dw, alpha=by), None if b is None or db is None else b.add(db, alpha=by))
            for (w, b), (dw, db) in zip(self.layers, changes, strict=True)
        ]
        return replace(self, layers=layers)


@dataclass(frozen=True)
class Feedback:
    """The fixed matrices by which an error reaches each hidden layer.

    Attributes:
        direct: Whether each takes the output's error (DFA), or the signal of the layer above (FA).
    """

    matrices: Sequence[Tensor]
    direct: bool = False

    @classmethod
    def drawn(cls, rule: str, mlp: Mlp, seed: int) -> "Feedback":
        generator = torch.Generator().manual_seed(seed)
        above = [layer.weight for layer in mlp.layers[1:]]
        if rule == "fa":
            return cls([fa_feedback(weight, generator) for weight in above])
        # At the output weights' scale, as FA's are. Larger ones would act as a larger rate.
        outputs, scale = len(above[-1]), above[-1].square().sum(dim=0).mean().sqrt()
        drawn = [dfa_feedback(outputs, weight.shape[1], generator).to(weight) for weight in above]
        return cls([matrix * scale for matrix in drawn], direct=True)


class MlpState:
    """A network with its pass over the examples, under a rule.

    Attributes:
        feedback: None for backprop.
        inputs: Each layer's input h.
        slopes: The derivative of each activation.
        residual: r = f - y.
    """

    def __init__(self, mlp: Mlp, x: Tensor, y: Tensor, feedback: Feedback | None = None) -> None:
        self.mlp, self.y, self.feedback = mlp, y, feedback
        self.inputs = [x]
        self.slopes = []
        for layer, activation in zip(mlp.layers, mlp.activations, strict=False):
            h, slope = with_slope(activation, functional.linear(self.inputs[-1], *layer))
            self.inputs.append(h)
            self.slopes.append(slope)
        self.residual = functional.linear(self.inputs[-1], *mlp.layers[-1]) - y

    def signals(self, error: Tensor, feedback: Feedback | None) -> list[Tensor]:
        """The signal δ that each layer is sent for an error of shape (..., n, outputs)."""
        back = feedback or Feedback([layer.weight for layer in self.mlp.layers[1:]])
        signals = [error]
        for matrix, slope in zip(back.matrices[::-1], self.slopes[::-1], strict=True):
            signals.append(((error if back.direct else signals[-1]) @ matrix) * slope)
        return signals[::-1]

    def gradient(self, error: Tensor) -> list[Layer]:
        """What the rule takes for the gradient of ⟨f, error⟩."""
        signals = self.signals(error, self.feedback)
        return [
            Layer(signal.T @ h, None if layer.bias is None else signal.sum(dim=0))
            for layer, h, signal in zip(self.mlp.layers, self.inputs, signals, strict=True)
        ]

    def after(self, error: Tensor, rate: float) -> "MlpState":
        """The state after one update on this error."""
        moved = self.mlp.moved(self.gradient(error), -rate / len(error))
        return MlpState(moved, self.inputs[0], self.y, self.feedback)

    def descent(self, rate: float, steps: int) -> Iterator["MlpState"]:
        """This state, and the one after each step of training."""
        state = self
        yield state
        for _ in range(steps):
            state = state.after(state.residual, rate)
            yield state


def squared_losses(residuals: Iterable[Tensor]) -> NDArray[np.float64]:
    """‖r‖²/2n of each residual, summed in float32 or better, and read from the device at once."""
    sums = []
    for residual in residuals:
        flat = residual.flatten().to(torch.promote_types(residual.dtype, torch.float32))
        sums.append(flat @ flat)
    return torch.stack(sums).cpu().double().numpy() / (2 * len(residual))


def with_slope(activation: Activation, z: Tensor) -> tuple[Tensor, Tensor]:
    """An elementwise function's values and its derivatives."""
    with torch.enable_grad():
        z = z.detach().requires_grad_()
        h = activation(z.clone())  # the activation may work in place
        return h.detach(), torch.autograd.grad(h, z, torch.ones_like(h))[0]
