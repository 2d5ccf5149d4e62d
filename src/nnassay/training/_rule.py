"""What a learning rule is."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nnassay._errors import InputError
from nnassay.training._step import Step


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
