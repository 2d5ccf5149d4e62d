"""The interface of a learning rule, and the pass through a network that it is shown.

    h_0 = stem(x)      h_{l+1} = h_l + f_l(h_l)      logits = head(h_L)

The pass is cut between the layers, so that the rule decides what crosses. A state may be a vector,
tokens or a feature map, and rules treat all its positions alike.
"""

import re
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


class Rule(nn.Module):
    """A learning rule: it turns a batch's states and error into a credit for each state.

    The credit `a_l` stands where backprop would put the gradient of one example's loss at `h_l`,
    and trains the layer that wrote `h_l`. The head learns by its own gradient. Write `credit`, and
    `prepare` and `loss` if the rule needs them. Each gets a `step`, which has `states`, `error`,
    `labels`, `losses`, `progress`, `blocks`, `head` and `backprop()`.

    Each training has its own copy of the rule, and seeds torch's global generator. Keep what
    changes in parameters and buffers, which follow the network to its device and into checkpoints.

    Examples:
        >>> import nnassay
        >>> class SignOfGradient(nnassay.Rule):
        ...     def credit(self, step):
        ...         return [gradient.sign() for gradient in step.backprop()]
        >>> SignOfGradient().name
        'sign-of-gradient'

    Args:
        normalize: Whether each example's credit is scaled to a root mean square of 1.
        name: What the findings call it. By default it comes from the class's name.
    """

    def __init__(self, *, normalize: bool = False, name: str | None = None) -> None:
        super().__init__()
        self.normalize = normalize
        words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", type(self).__name__.strip("_"))
        self.name: str = name or getattr(self, "name", words.lower())

    def prepare(self, step: Step) -> None:
        """Makes fixed matrices and helper networks. Runs once, on a batch, before training."""

    def credit(self, step: Step) -> Sequence[Tensor | None]:
        """A tensor of its shape for each of `step.states`, or None where there is no credit."""
        raise InputError(f"The rule {self.name} has no credit. Write `def credit(self, step)`.")

    def loss(self, step: Step) -> Tensor | None:
        """What the rule's own parameters descend, if it has any. Runs once a training step."""
        return None


def credits_of(rule: Rule, step: Step) -> list[Tensor]:
    """The credits as training uses them."""
    credits = checked_credits(rule.credit(step), step.states, f"The rule {rule.name}")
    return [unit_rms(each) for each in credits] if rule.normalize else credits


def checked_credits(given: object, states: Sequence[Tensor], giver: str) -> list[Tensor]:
    """One detached credit for each state, of its shape, dtype and device. None is zeros."""
    found = list(given) if isinstance(given, list | tuple | Tensor) else None
    if found is None or len(found) != len(states):
        raise InputError(
            f"{giver} returned {type(given).__name__ if found is None else f'{len(found)} credits'}"
            f". Return a list of {len(states)}: one for the first block's input, and one for each "
            "block's output."
        )
    found = [torch.zeros_like(h) if a is None else a for a, h in zip(found, states, strict=True)]
    for at, (credit, state) in enumerate(zip(found, states, strict=True)):
        if not isinstance(credit, Tensor) or credit.shape != state.shape:
            what = tuple(credit.shape) if isinstance(credit, Tensor) else type(credit).__name__
            raise InputError(
                f"{giver} returned {what} as the credit for state {at}. Return a tensor of that "
                f"state's shape, {tuple(state.shape)}."
            )
    return [credit.detach().to(state) for credit, state in zip(found, states, strict=True)]


def unit_rms(signal: Tensor) -> Tensor:
    """Each example scaled to a root mean square of 1. Zeros stay zeros."""
    flat = signal.flatten(1)
    tiny = torch.finfo(flat.dtype).tiny
    # The squares of a confident example's signal would underflow.
    flat = flat / flat.abs().amax(dim=1, keepdim=True).clamp_min(tiny)
    rms = flat.norm(dim=1, keepdim=True) / flat.shape[1] ** 0.5
    return (flat / rms.clamp_min(tiny)).view_as(signal)


def features_last(state: Tensor) -> Tensor:
    """Features lie along axis 1 in a state of four axes or more, and along the last otherwise."""
    return state.movedim(1, -1) if state.ndim > 3 else state


def features_back(values: Tensor) -> Tensor:
    """Undoes `features_last`."""
    return values.movedim(-1, 1) if values.ndim > 3 else values


def width_of(state: Tensor) -> int:
    return features_last(state).shape[-1]


def at_each_position(vectors: Tensor, state: Tensor) -> Tensor:
    """One vector an example, repeated over the state's positions, with the features last."""
    shape = features_last(state).shape[:-1]
    return vectors.view(len(vectors), *[1] * (len(shape) - 1), -1).expand(*shape, -1)
