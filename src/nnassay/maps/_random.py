"""What random nulls are made of. Draws are float32, and made on the CPU."""

import torch
from torch import Tensor


def normal(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def random_rotation(seed: int, source: int, target: int) -> Tensor:
    """A [source, target] matrix, uniform among those with orthonormal rows or columns."""
    basis, triangle = torch.linalg.qr(normal(seed, max(source, target), min(source, target)))
    rotation = basis * triangle.diagonal().sign()
    return rotation if source >= target else rotation.T


def with_norm_of(direction: Tensor, other: Tensor) -> Tensor:
    """Each vector along the last axis of `direction`, at the norm of its partner in `other`."""
    ratio = other.norm(dim=-1, keepdim=True) / direction.norm(dim=-1, keepdim=True).clamp(min=1e-30)
    return direction * ratio.to(direction.dtype)
