"""The kinds of map. Each is a function from two models' `Moments` to an `AffineMap`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nnassay.maps._moments import Moments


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


def ridge(paired: Moments, shrinkage: float = 0.1) -> AffineMap:
    """Ridge regression: `W = (Cxx + λI)⁻¹ Cxy`.

    λ is `shrinkage` times the source's mean variance, so the states' scale does not matter.
    """
    return AffineMap(
        lambda vectors: paired.carry(paired.source.scale(vectors, -1, shrinkage)),
        paired.source.mean,
        paired.target.mean,
    )


def procrustes(paired: Moments) -> AffineMap:
    """Centred and scaled Procrustes: `W = s U Vᵀ`, where `Cxy = U S Vᵀ`.

    `s = tr(S) / tr(Cxx)` is the least-squares scale of a rotation.
    """
    rotation, values = polar(paired.cross)
    scale = values.sum() / paired.source.spectrum[0].sum().clamp(min=1e-30)
    return AffineMap(
        lambda vectors: scale * (vectors @ rotation), paired.source.mean, paired.target.mean
    )


def cca(paired: Moments, shrinkage: float = 0.1, share: float = 0.5) -> AffineMap:
    """CCA: `W = Cxx^-½ Uₖ Vₖᵀ Cyy^½`, where `Cxx^-½ Cxy Cyy^-½ = U S Vᵀ`.

    Sets the target's leading canonical variates to the source's, where ridge shrinks them.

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


def identity(paired: Moments) -> AffineMap:
    """The identity: `y = x`, for equal widths.

    It fits nothing, not even the means.
    """
    origin = torch.zeros_like(paired.source.mean)
    return AffineMap(lambda vectors: vectors, origin, origin)


KINDS: dict[str, Callable[[Moments], AffineMap]] = {
    "ridge": ridge,
    "procrustes": procrustes,
    "cca": cca,
    "identity": identity,
}


def fit_map(kind: str, paired: Moments) -> AffineMap:
    return KINDS[kind](paired)


def polar(matrix: Tensor, rank: int | None = None) -> tuple[Tensor, Tensor]:
    """`U Vᵀ` over the largest singular values, and those values. Null directions are left out.

    It goes through the smaller Gram matrix, which takes about half the time of an SVD.
    """
    if matrix.shape[0] < matrix.shape[1]:
        turned, values = polar(matrix.T, rank)
        return turned.T, values
    squares, right = torch.linalg.eigh(matrix.T @ matrix)
    kept = squares > squares[-1].clamp(min=0) * 1e-12
    if rank is not None:
        kept[:-rank] = False
    values, right = squares[kept].sqrt(), right[:, kept]
    return (matrix @ right / values) @ right.T, values
