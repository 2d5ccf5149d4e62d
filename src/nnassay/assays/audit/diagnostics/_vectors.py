"""Lengths and directions in float64, with no epsilon.

`cosine_similarity` has one, and so gives 0.15 for a collapsed gradient with itself.
"""

import torch
from torch import Tensor


def flat(tensor: Tensor) -> Tensor:
    """One float64 row for each example, on the CPU."""
    return tensor.detach().cpu().double().reshape(len(tensor), -1)


def norms(tensor: Tensor) -> Tensor:
    return flat(tensor).norm(dim=1)


def directions(tensor: Tensor) -> Tensor:
    """Each row at length 1. A row of zeros stays as it is, and so has a cosine of 0."""
    rows = flat(tensor)
    return rows / rows.norm(dim=1, keepdim=True).clamp_min(torch.finfo(rows.dtype).tiny)


def cosines(first: Tensor, second: Tensor) -> Tensor:
    return (directions(first) * directions(second)).sum(dim=1)
