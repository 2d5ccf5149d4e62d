"""The kinds of map. Each is a function from two models' `Moments` to an `AffineMap`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from nnassay.maps._moments import NEGLIGIBLE, Moments, eigh, product

Linear = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class AffineMap:
    """`y = linear(x - source_mean) + target_mean`, in float64.

    The linear part is a function, since a search carries only a few vectors through each map,
    which for some kinds costs far less than forming the matrix.
    """

    linear: Linear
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
    linear = partial(paired.regress, shrinkage=shrinkage)
    return AffineMap(linear, paired.source.mean, paired.target.mean)


def procrustes(paired: Moments) -> AffineMap:
    """Centred and scaled Procrustes: `W = s U Vᵀ`, where `Cxy = U S Vᵀ`.

    `s = tr(S) / tr(Cxx)` is the least-squares scale of a rotation.
    """
    source = paired.source
    rotate, values = polar(paired.cross, source.device)
    scale = values.sum() / (source.variance * len(source.mean)).clamp(min=1e-30)
    return _between_eigenvectors(paired, lambda vectors: scale * rotate(vectors))


def cca(paired: Moments, shrinkage: float = 0.1, share: float = 0.5) -> AffineMap:
    """CCA: `W = Cxx^-½ Uₖ Vₖᵀ Cyy^½`, where `Cxx^-½ Cxy Cyy^-½ = U S Vᵀ`.

    Sets the target's leading canonical variates to the source's, where ridge shrinks them.

    Args:
        shrinkage: Added to each covariance, as a share of its mean variance.
        share: How many of the canonical directions to keep, as a share of the smaller width.
    """
    source, target = paired.source, paired.target
    whiten, colour = source.scales(-0.5, shrinkage), target.scales(0.5, shrinkage)
    rank = max(1, round(share * min(len(source.mean), len(target.mean))))
    rotate, _ = polar(whiten[:, None] * paired.cross / colour, source.device, rank)
    return _between_eigenvectors(paired, lambda vectors: rotate(vectors * whiten) * colour)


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


def polar(matrix: Tensor, device: torch.device, rank: int | None = None) -> tuple[Linear, Tensor]:
    """What multiplies vectors by `U Vᵀ` over the largest singular values, and those values.

    Null directions are left out. It goes through the smaller Gram matrix, which takes about half
    the time of an SVD.
    """
    tall = matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T
    squares, basis = eigh(product(tall.T, tall, device), device)
    kept = squares > squares[-1:].sum() * NEGLIGIBLE
    if rank is not None:
        kept[:-rank] = False
    values, basis = squares[kept].sqrt(), basis[:, kept]

    def whiten(vectors: Tensor) -> Tensor:
        return (vectors @ basis / values) @ basis.T

    if tall is matrix:
        return lambda vectors: whiten(vectors @ matrix), values
    return lambda vectors: whiten(vectors) @ matrix, values


def _between_eigenvectors(paired: Moments, linear: Linear) -> AffineMap:
    """The map that does this to coordinates along the two sides' eigenvectors."""
    source, target = paired.source, paired.target

    def through(vectors: Tensor) -> Tensor:
        return target.from_eigenbasis(linear(source.to_eigenbasis(vectors)))

    return AffineMap(through, source.mean, target.mean)
