"""The first and second moments that maps are fitted from."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor


class Spread(ABC):
    """One side's mean and covariance, in float64."""

    mean: Tensor

    @property
    @abstractmethod
    def covariance(self) -> Tensor: ...

    @cached_property
    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The covariance's eigenvalues, and its eigenvectors as columns."""
        values, vectors = torch.linalg.eigh(self.covariance)
        return values.clamp(min=0), vectors

    def scale(self, vectors: Tensor, power: float, shrinkage: float) -> Tensor:
        """`vectors @ (C + λI)^power`, where λ is `shrinkage` times the mean eigenvalue."""
        values, basis = self.spectrum
        padded = (values + shrinkage * values.mean()).clamp(min=1e-30)
        return (vectors @ basis * padded**power) @ basis.T


class Moments(Protocol):
    """All that a map may ask of two models' rows for the same inputs."""

    @property
    def source(self) -> Spread: ...

    @property
    def target(self) -> Spread: ...

    @property
    def cross(self) -> Tensor:
        """The cross-covariance, as [source width, target width]."""

    def carry(self, vectors: Tensor) -> Tensor:
        """`vectors @ cross`."""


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
