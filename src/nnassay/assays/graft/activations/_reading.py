"""One batch as every arm sees it. Each network runs on it once."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from nnassay.assays.graft.activations._arms import Design
from nnassay.assays.graft.activations._fit import Fitted, check_positions
from nnassay.assays.graft.activations._grafts import Meeting
from nnassay.assays.graft.activations._items import Batch
from nnassay.assays.graft.activations._pair import DONOR, UNRELATED, Pair
from nnassay.assays.graft.activations._replay import Replay


class Reading:
    """The recipient's replay, and the donors' states on the recipient's device.

    Args:
        layers: The donor's other layers to read.

    Attributes:
        taught: The donor's output.
        states: Each donor's state at the site, by its role.
        real: Which rows of a state are not padding.
    """

    def __init__(
        self, pair: Pair, design: Design, batch: Batch, layers: tuple[str, ...] = ()
    ) -> None:
        donor, recipient = pair.donor, pair.recipient
        self.batch = batch
        self.replay = Replay(recipient, recipient.tap, batch.inputs, fast=not design.obstacle)
        own = self.replay.state
        taps = [donor.tap, *(donor.taps[path] for path in layers)]
        self.taught, (state, *others) = donor.read(batch.inputs, taps)
        check_positions(donor, state.shape[1:], own.shape[1:])
        self.states = {DONOR: state.to(own)}
        self.layers = {path: each.to(own) for path, each in zip(layers, others, strict=True)}
        if pair.unrelated:
            (state,) = pair.unrelated.states(batch.inputs, [pair.unrelated.tap])
            self.states[UNRELATED] = state.to(own)
        self.real = batch.real(own)

    def meeting(self, fitted: Fitted, state: Tensor) -> Meeting:
        return Meeting(fitted, state, self.replay.state, self.real, self.batch.names[0])

    def after(self, step: Tensor, strength: float) -> Any:
        """The recipient's output under `h ← h + α·step`."""
        return self.replay.under(self.replay.state + strength * step)

    @property
    def size(self) -> int:
        """In bytes."""
        held = tree_leaves([self.replay.held, self.taught, self.states, self.batch.inputs])
        return sum(each.nbytes for each in held if isinstance(each, Tensor))
