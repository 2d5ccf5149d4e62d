"""The helper network that both bridges learn: an MLP of (h_l, t_l, e), with t_l = l / L.

It sees each state in units of that state's root mean square over the batch, since a state may grow
a millionfold in training. It acts on each position alone.
"""

import torch
from torch import Tensor, nn

from nnassay._errors import InputError
from nnassay.training._positions import at_each_position, features_last, width_of
from nnassay.training._step import Step

_MIN_HIDDEN = 64


class Bridge(nn.Module):
    def __init__(self, step: Step, outputs: int) -> None:
        super().__init__()
        if len({state.shape for state in step.states}) > 1:
            raise InputError(
                "One bridge serves all the blocks, so their states must have one shape, and not "
                f"{[tuple(state.shape[1:]) for state in step.states]}. Choose another rule."
            )
        width = width_of(step.states[0])
        hidden = max(width, _MIN_HIDDEN)
        self.of_state = nn.Linear(width, hidden)
        self.of_time = nn.Linear(1, hidden, bias=False)
        self.of_error = nn.Linear(step.error.shape[1], hidden, bias=False)
        self.rest = nn.Sequential(
            nn.GELU(), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, outputs)
        )

    def forward(self, states: Tensor, step: Step, layers: slice = slice(None)) -> Tensor:
        """`states` holds these layers of `stacked(step)`, perhaps behind further axes."""
        times = torch.linspace(0, 1, len(step.states)).to(states)[layers]
        time = self.of_time(times.view(-1, *[1] * step.states[0].ndim))
        error = at_each_position(self.of_error(step.error), step.states[0])
        return self.rest(self.of_state(states) + (time + error))


def stacked(step: Step) -> tuple[Tensor, Tensor]:
    """All the states along a new first axis, with the features last and scaled; and each scale."""
    states = torch.stack([features_last(state) for state in step.states])
    scales = states.square().mean(dim=list(range(1, states.ndim)), keepdim=True).sqrt()
    return states / scales, scales
