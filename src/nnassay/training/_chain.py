"""Any classifier as a chain of blocks, whose states can be read and shifted through hooks.

h_0 is the first block's input, and h_l is what leaves block l - 1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn

from nnassay._errors import InputError, blamed_on
from nnassay.models import logits_in, output_of
from nnassay.sites import Site, edit

Inputs = Tensor | tuple[Tensor, ...] | Mapping[str, Tensor]


@dataclass(frozen=True)
class Trace:
    """One batch's pass. `gradients` holds that of each example's loss at each state."""

    inputs: Inputs
    labels: Tensor
    states: list[Tensor]
    gradients: list[Tensor]
    logits: Tensor

    @property
    def error(self) -> Tensor:
        classes = self.logits.shape[1]
        return self.logits.softmax(dim=1) - nn.functional.one_hot(self.labels.cpu(), classes)


@dataclass(frozen=True)
class Chain:
    """A model whose blocks are known to follow one another.

    Attributes:
        branches: Whether a block returns only what the model then adds to the block's input.
    """

    model: nn.Module
    blocks: Sequence[str]
    branches: bool = False

    def trace(self, inputs: Inputs, labels: Tensor) -> Trace:
        seen: dict[int, Tensor] = {}
        handles: dict[int, Tensor] = {}

        def tap(at: int, tensor: Tensor) -> Tensor:
            if len(tensor) != len(labels):
                raise InputError(
                    f"'{self._site(at).path}' has a state of shape {tuple(tensor.shape)} for "
                    f"{len(labels)} examples. Name blocks whose first axis runs over the examples."
                )
            # A zero to differentiate by works for frozen models, and survives in-place operations.
            seen[at], handles[at] = tensor.detach(), torch.zeros_like(tensor, requires_grad=True)
            return self._shifted(handles, at, tensor)

        order = range(len(self.blocks) + 1)
        with torch.enable_grad():
            with edit(self.model, {self._site(at): partial(tap, at) for at in order}):
                logits = logits_of(self.model, inputs)
            gradients = torch.autograd.grad(
                losses(logits, labels).sum(), [handles[i] for i in order]
            )
        states = [seen[at] for at in order]
        states = list(accumulate(states)) if self.branches else states
        return Trace(inputs, labels, states, list(gradients), logits.detach())

    def loss_change(self, trace: Trace, at: int, shift: Tensor) -> Tensor:
        """How each example's loss changes when `shift` is added to state `at`."""
        touched = (0, 1) if self.branches and at == 0 else (at,)
        edits = {self._site(i): partial(self._shifted, {at: shift}, i) for i in touched}
        with torch.no_grad(), edit(self.model, edits):
            logits = logits_of(self.model, trace.inputs)
        return losses(logits, trace.labels) - losses(trace.logits, trace.labels)

    def _site(self, at: int) -> Site:
        return Site(self.blocks[at - 1]) if at else Site(self.blocks[0], side="input")

    def _shifted(self, shifts: Mapping[int, Tensor], at: int, tensor: Tensor) -> Tensor:
        # A skip connection outside the first block carries h_0 past the hook on its input.
        due = (0, 1) if self.branches and at == 1 else (at,)
        return sum((shifts[i].to(tensor) for i in due if i in shifts), tensor)


def logits_of(model: nn.Module, inputs: Inputs) -> Tensor:
    """In float64 on the CPU, where a confident example's loss and gradient keep their digits."""
    logits = logits_in(output_of(model, inputs))
    if logits is None or logits.ndim != 2 or logits.shape[1] < 2:
        what = "no logits" if logits is None else f"shape {tuple(logits.shape)}"
        raise InputError(
            f"{type(model).__name__} returns {what}. Give a classifier that returns logits of "
            "shape (examples, classes), with two classes or more."
        )
    return logits.cpu().double()


def checked_logits(model: nn.Module, inputs: Inputs) -> Tensor:
    """`logits_of` for a model that has not yet been seen to run."""
    fix = "Give them as its forward takes them."
    with blamed_on(type(model).__name__, fix, when="on the examples"):
        logits = logits_of(model, inputs)
    if (logits >= 0).all() and ((logits.sum(dim=1) - 1).abs() < 1e-2).all():
        raise InputError(
            f"{type(model).__name__} returns probabilities. Give it without its last softmax."
        )
    return logits


def losses(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits, labels.cpu(), reduction="none")
