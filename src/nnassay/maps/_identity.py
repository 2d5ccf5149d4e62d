"""The identity: `y = x`, for equal widths."""

import torch

from nnassay.maps._affine import AffineMap
from nnassay.maps._moments import Moments


def identity(paired: Moments) -> AffineMap:
    """It fits nothing, not even the means."""
    origin = torch.zeros_like(paired.source.mean)
    return AffineMap(lambda vectors: vectors, origin, origin)
