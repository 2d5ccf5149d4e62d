"""One batch's pass through a network, cut between the layers so that a rule decides what crosses.

h_0 = stem(x)      h_{l+1} = h_l + f_l(h_l)      logits = head(h_L)
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nnassay._errors import InputError


class Step:
    """What a rule sees of one batch.

    Attributes:
        states: h_0 to h_L, detached: the stem's output, and then each block's.
        error: The softmax minus the one-hot labels, of shape (examples, classes).
        losses: Each example's cross-entropy.
        progress: The share of training that is done, from 0 to 1.
        blocks: `blocks[l]` takes `states[l]` to `states[l + 1]`.
        head: Takes the last state to the logits.
    """

    def __init__(
        self, network: nn.Sequential, inputs: Tensor, labels: Tensor, progress: float = 1.0
    ) -> None:
        self._layers = list(network)
        stem, *self.blocks, self.head = self._layers
        self.labels, self.progress = labels, progress
        self._inputs: list[Tensor] = []
        self._outputs = [stem(inputs)]
        for layer in self._layers[1:]:
            self._inputs.append(self._outputs[-1].detach().requires_grad_())
            self._outputs.append(layer(self._inputs[-1]))
        *self.states, logits = (each.detach() for each in self._outputs)
        self.error = logits.softmax(dim=1) - nn.functional.one_hot(labels, logits.shape[1])
        self.losses = nn.functional.cross_entropy(logits, labels, reduction="none")

    def backprop(self) -> list[Tensor]:
        """The gradient of each example's loss at each state."""
        signals = [self.error]
        for output, state in zip(self._outputs[:0:-1], self._inputs[::-1], strict=True):
            signals += torch.autograd.grad(output, state, signals[-1], retain_graph=True)
        return signals[:0:-1]

    def assign(self, credits: Sequence[Tensor], penalty: float = 0.0) -> None:
        """Adds to each `.grad` the gradient of its layer's local loss, averaged over the batch.

        A block's local loss is ⟨f_l, a_{l+1}⟩ + penalty·‖f_l‖², the stem's is ⟨h_0, a_0⟩, and the
        head's is the cross-entropy. One call to autograd serves all the layers.
        """
        signals = [*credits, self.error]
        for at in range(1, len(self.states)) if penalty else ():
            signals[at] = signals[at] + 2 * penalty * self._branch(at)
        learners = [[p for p in layer.parameters() if p.requires_grad] for layer in self._layers]
        learning = [at for at, own in enumerate(learners) if own]
        torch.autograd.backward(
            [self._outputs[at] for at in learning],
            [signals[at] / len(self.labels) for at in learning],
            inputs=[each for own in learners for each in own],
        )

    def _branch(self, at: int) -> Tensor:
        """What a block added to reach this state."""
        before, after = self.states[at - 1 : at + 1]
        if before.shape != after.shape:
            raise InputError(
                f"A penalty needs blocks that keep their input's shape, and block {at - 1} takes "
                f"{tuple(before.shape[1:])} to {tuple(after.shape[1:])}. Drop the penalty."
            )
        return after - before
