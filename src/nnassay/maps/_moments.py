"""The first and second moments that maps are fitted from: of rows that are held, or streamed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

NEGLIGIBLE = 1e-12
"""An eigenvalue below this share of the largest counts as zero."""

_TINY = 1e-30
_FEW_VECTORS = 64


class Spread(ABC):
    """One side's mean and covariance, in float64 on the CPU.

    Attributes:
        device: Where its decompositions are computed.
    """

    mean: Tensor
    device: torch.device = torch.device("cpu")

    @property
    @abstractmethod
    def covariance(self) -> Tensor: ...

    @property
    @abstractmethod
    def variance(self) -> Tensor:
        """The covariance's mean eigenvalue."""

    @property
    @abstractmethod
    def eigenvalues(self) -> Tensor:
        """The covariance's. Zeros may be left out."""

    @abstractmethod
    def to_eigenbasis(self, vectors: Tensor) -> Tensor: ...

    @abstractmethod
    def from_eigenbasis(self, coordinates: Tensor) -> Tensor: ...

    def scales(self, power: float, shrinkage: float) -> Tensor:
        """The eigenvalues of `(C + λI)^power`, where λ is `shrinkage` times the variance."""
        return (self.eigenvalues + shrinkage * self.variance).clamp(min=_TINY) ** power


class Moments(Protocol):
    """All that a map may ask of two models' rows for the same inputs."""

    @property
    def source(self) -> Spread: ...

    @property
    def target(self) -> Spread: ...

    @property
    def cross(self) -> Tensor:
        """The cross-covariance, from the source's eigenvectors to the target's."""

    def regress(self, vectors: Tensor, shrinkage: float) -> Tensor:
        """`vectors (Cxx + λI)⁻¹ Cxy`, where λ is `shrinkage` times the source's variance."""


class States(Spread):
    """One layer's rows. If they are fewer than the width, it solves in the space of the rows."""

    def __init__(self, rows: Tensor, device: torch.device | str = "cpu") -> None:
        self.mean = rows.mean(dim=0, dtype=torch.float64)
        self.centred = rows.double() - self.mean
        self.device = torch.device(device)
        self._is_wide = rows.shape[1] > len(rows)
        self._factors: dict[float, Tensor | None] = {}
        self._last_ridge: tuple[float, Tensor, Tensor] | None = None

    @property
    def covariance(self) -> Tensor:
        return product(self.centred.T, self.centred, self.device) / len(self.centred)

    @cached_property
    def variance(self) -> Tensor:
        return self.centred.square().mean()

    @property
    def eigenvalues(self) -> Tensor:
        return self._eigenpairs[0]

    def to_eigenbasis(self, vectors: Tensor) -> Tensor:
        """A wide basis is never formed, as only a few vectors go through it."""
        if not self._is_wide:
            return vectors @ self._eigenpairs[1]
        return vectors @ self.centred.T @ self._eigenpairs[1] / self._lengths

    def from_eigenbasis(self, coordinates: Tensor) -> Tensor:
        if not self._is_wide:
            return coordinates @ self._eigenpairs[1].T
        return coordinates / self._lengths @ self._eigenpairs[1].T @ self.centred

    @property
    def _lengths(self) -> Tensor:
        """The singular values of the centred rows."""
        return (self.eigenvalues * len(self.centred)).sqrt()

    @cached_property
    def coordinates(self) -> Tensor:
        """The rows, along the covariance's eigenvectors."""
        vectors = self._eigenpairs[1]
        if self._is_wide:
            return vectors * self._lengths
        return product(self.centred, vectors, self.device)

    def ridge_weights(self, vectors: Tensor, shrinkage: float) -> Tensor:
        """`vectors (C + λI)⁻¹ Xᵀ`: each row's share in a ridge regression's prediction.

        A search asks for the same few vectors for each target and each shuffle, so those are kept.
        """
        last, flat = self._last_ridge, vectors.reshape(-1, len(self.mean)).T
        keepable = flat.shape[1] <= _FEW_VECTORS and not vectors.requires_grad
        if keepable and last and last[0] == shrinkage and last[1].equal(vectors):
            return last[2]
        factor = self._factor(shrinkage)
        if self._is_wide:
            weights = torch.cholesky_solve(self.centred @ flat, factor)
        else:
            weights = self.centred @ torch.cholesky_solve(flat, factor)
        weights = weights.T.reshape(*vectors.shape[:-1], -1)
        if keepable:
            self._last_ridge = shrinkage, vectors.clone(), weights
        return weights

    def _factor(self, shrinkage: float) -> Tensor:
        """Cholesky's, of the padded Gram matrix. It is large, so it is kept from its second use."""
        if (factor := self._factors.get(shrinkage)) is None:
            padded = self._gram()
            padded.diagonal().add_(max(shrinkage * self.variance.item(), _TINY))
            factor = torch.linalg.cholesky(padded.to(self.device)).cpu()
            self._factors[shrinkage] = factor if shrinkage in self._factors else None
        return factor

    @cached_property
    def _eigenpairs(self) -> tuple[Tensor, Tensor]:
        values, vectors = eigh(self._gram(), self.device)
        kept = values > NEGLIGIBLE * values[-1]
        return values[kept], vectors[:, kept]

    def _gram(self) -> Tensor:
        """The smaller of `XᵀX / n` and `XXᵀ / n`, which have the same nonzero eigenvalues."""
        if not self._is_wide:
            return self.covariance
        return product(self.centred, self.centred.T, self.device) / len(self.centred)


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
        target = self.target.coordinates
        target = target if self.order is None else target[self.order]
        return product(self.source.coordinates.T, target, self.source.device) / len(target)

    def regress(self, vectors: Tensor, shrinkage: float) -> Tensor:
        weights = self.source.ridge_weights(vectors, shrinkage)
        if self.order is not None:
            weights = weights[..., self.order.argsort()]
        return weights @ self.target.centred / len(self.target.centred)


class Streamed:
    """The joint mean and scatter of source and target rows, in float64 on the CPU.

    It keeps no rows. Each batch is centred on its own mean and merged by
    `S = S₁ + S₂ + (n₁n₂ / n) δδᵀ`, where δ is the gap between the two means. Sums of raw squares
    would lose a small spread under a large mean.
    """

    def __init__(self, source_width: int, target_width: int) -> None:
        self.count = 0
        self._columns = slice(source_width), slice(source_width, None)
        self._sides: dict[int, _Side] = {}
        self._mean = torch.zeros(source_width + target_width, dtype=torch.float64)
        self._scatter = torch.outer(self._mean, self._mean)

    def add(self, source: Tensor, target: Tensor) -> None:
        """Takes in one batch of paired rows."""
        rows = torch.cat([source.cpu().double(), target.cpu().double()], dim=1)
        mean = rows.mean(dim=0)
        rows -= mean
        self._scatter.addmm_(rows.T, rows)
        self._shift(len(rows), mean)

    def merge(self, other: "Streamed") -> None:
        """Takes in all that `other` has seen."""
        self._scatter += other._scatter
        self._shift(other.count, other._mean)

    @property
    def source(self) -> "_Side":
        return self._side(0)

    @property
    def target(self) -> "_Side":
        return self._side(1)

    @property
    def cross(self) -> Tensor:
        return self.source.spectrum[1].T @ self._cross_covariance @ self.target.spectrum[1]

    def regress(self, vectors: Tensor, shrinkage: float) -> Tensor:
        basis, scales = self.source.spectrum[1], self.source.scales(-1, shrinkage)
        return (vectors @ basis * scales) @ basis.T @ self._cross_covariance

    @property
    def _cross_covariance(self) -> Tensor:
        return self._scatter[self._columns] / self.count

    def _side(self, which: int) -> "_Side":
        """The same object until more rows come, since eigenvectors are not unique."""
        if which not in self._sides:
            own = self._columns[which]
            self._sides[which] = _Side(self._mean[own], self._scatter[own, own] / self.count)
        return self._sides[which]

    def _shift(self, count: int, mean: Tensor) -> None:
        self._sides = {}
        if count:
            gap, total = mean - self._mean, self.count + count
            self._scatter.addr_(gap, gap, alpha=self.count * count / total)
            self._mean, self.count = self._mean + gap * (count / total), total


@dataclass
class _Side(Spread):
    mean: Tensor
    _covariance: Tensor

    @property
    def covariance(self) -> Tensor:
        return self._covariance

    @property
    def variance(self) -> Tensor:
        return self._covariance.diagonal().mean()

    @cached_property
    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The covariance's eigenvalues, and its eigenvectors as columns."""
        return eigh(self._covariance, self.device)

    @property
    def eigenvalues(self) -> Tensor:
        return self.spectrum[0]

    def to_eigenbasis(self, vectors: Tensor) -> Tensor:
        return vectors @ self.spectrum[1]

    def from_eigenbasis(self, coordinates: Tensor) -> Tensor:
        return coordinates @ self.spectrum[1].T


def product(left: Tensor, right: Tensor, device: torch.device) -> Tensor:
    """Computed on the device and held on the CPU, so that the model keeps the device's memory."""
    return (left.to(device) @ right.to(device)).cpu()


def eigh(gram: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(gram.to(device))
    return values.clamp(min=0).cpu(), vectors.cpu()
