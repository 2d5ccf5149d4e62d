"""Sums up what the user's code computes, so that a run is resumed only if it does so again."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

_EXAMPLES = 16


def spread(count: int) -> Tensor:
    """The numbers of a few examples from across a set, with its first and its last."""
    return torch.linspace(0, count - 1, min(count, _EXAMPLES), dtype=torch.float64).round().long()


def fingerprint(tensors: Iterable[Tensor]) -> list[float | None]:
    """Each tensor's log norm, and its direction's product with a fixed Gaussian vector.

    Both are of order 1 at any scale, so one tolerance serves tiny credits and large states.
    """
    numbers = []
    for tensor in tensors:
        flat = tensor.detach().cpu().double().flatten()
        axis = torch.randn(len(flat), generator=torch.Generator().manual_seed(0)).double()
        numbers += [float(flat.norm().log()), float(flat @ axis / flat.norm())]
    return [each if math.isfinite(each) else None for each in numbers]
