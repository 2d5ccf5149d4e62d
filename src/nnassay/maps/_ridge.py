"""Ridge regression: `W = (Cxx + λI)⁻¹ Cxy`."""

from nnassay.maps._affine import AffineMap
from nnassay.maps._moments import Moments


def ridge(paired: Moments, shrinkage: float = 0.1) -> AffineMap:
    """λ is `shrinkage` times the source's mean variance, so the states' scale does not matter."""
    return AffineMap(
        lambda vectors: paired.carry(paired.source.scale(vectors, -1, shrinkage)),
        paired.source.mean,
        paired.target.mean,
    )
