"""What every kind of map comes to."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class AffineMap:
    """`y = linear(x - source_mean) + target_mean`, in float64.

    The linear part is a function, since a search carries only a few vectors through each map,
    which for some kinds costs far less than forming the matrix.
    """

    linear: Callable[[Tensor], Tensor]
    source_mean: Tensor
    target_mean: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        return self.linear(states.double() - self.source_mean) + self.target_mean

    @property
    def weight(self) -> Tensor:
        """The linear part as a [source width, target width] matrix."""
        return self.linear(torch.eye(len(self.source_mean), dtype=torch.float64))
