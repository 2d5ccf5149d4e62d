"""Centred and scaled Procrustes: `W = s U Vᵀ`, where `Cxy = U S Vᵀ`."""

from nnassay.maps._affine import AffineMap
from nnassay.maps._moments import Moments, polar


def procrustes(paired: Moments) -> AffineMap:
    """`s = tr(S) / tr(Cxx)` is the least-squares scale of a rotation."""
    rotation, values = polar(paired.cross)
    scale = values.sum() / paired.source.spectrum[0].sum().clamp(min=1e-30)
    return AffineMap(
        lambda vectors: scale * (vectors @ rotation), paired.source.mean, paired.target.mean
    )
