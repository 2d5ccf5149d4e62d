"""CCA: `W = Cxx^-½ Uₖ Vₖᵀ Cyy^½`, where `Cxx^-½ Cxy Cyy^-½ = U S Vᵀ`."""

from torch import Tensor

from nnassay.maps._affine import AffineMap
from nnassay.maps._moments import Moments, polar


def cca(paired: Moments, shrinkage: float = 0.1, share: float = 0.5) -> AffineMap:
    """Sets the target's leading canonical variates to the source's, where ridge shrinks them.

    Args:
        shrinkage: Added to each covariance, as a share of its mean variance.
        share: How many of the canonical directions to keep, as a share of the smaller width.
    """
    source, target = paired.source, paired.target
    whitened = source.scale(target.scale(paired.cross, -0.5, shrinkage).T, -0.5, shrinkage).T
    rotation, _ = polar(whitened, rank=max(1, round(share * min(whitened.shape))))

    def linear(vectors: Tensor) -> Tensor:
        return target.scale(source.scale(vectors, -0.5, shrinkage) @ rotation, 0.5, shrinkage)

    return AffineMap(linear, source.mean, target.mean)
