"""The first and second moments that maps are fitted from, each computed when first needed."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


class States:
    """One layer's rows."""

    def __init__(self, rows: Tensor) -> None:
        self.mean = rows.mean(dim=0, dtype=torch.float64)
        self.centred = rows.double() - self.mean

    @cached_property
    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The covariance's eigenvalues, and its eigenvectors as columns."""
        values, vectors = torch.linalg.eigh(self.centred.T @ self.centred / len(self.centred))
        return values.clamp(min=0), vectors

    def scale(self, vectors: Tensor, power: float, shrinkage: float) -> Tensor:
        """`vectors @ (C + λI)^power`, where λ is `shrinkage` times the mean eigenvalue."""
        values, basis = self.spectrum
        padded = (values + shrinkage * values.mean()).clamp(min=1e-30)
        return (vectors @ basis * padded**power) @ basis.T


@dataclass(frozen=True)
class Paired:
    """Two models' rows for the same texts.

    Attributes:
        order: The target row that each source row is paired with, if not its own.
    """

    source: States
    target: States
    order: Tensor | None = None

    @cached_property
    def cross(self) -> Tensor:
        """The cross-covariance, as [source width, target width]."""
        target = self.target.centred if self.order is None else self.target.centred[self.order]
        return self.source.centred.T @ target / len(target)

    def carry(self, vectors: Tensor) -> Tensor:
        """`vectors @ cross`, without forming `cross`."""
        weights = vectors @ self.source.centred.T
        if self.order is not None:
            weights = weights[..., self.order.argsort()]
        return weights @ self.target.centred / len(self.target.centred)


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
