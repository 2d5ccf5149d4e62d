"""The first and second moments that maps are fitted from: of rows that are held, or streamed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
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


class States(Spread):
    """One layer's rows."""

    def __init__(self, rows: Tensor) -> None:
        self.mean = rows.mean(dim=0, dtype=torch.float64)
        self.centred = rows.double() - self.mean

    @property
    def covariance(self) -> Tensor:
        return self.centred.T @ self.centred / len(self.centred)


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


class Streamed:
    """The joint mean and scatter of source and target rows, in float64 on the CPU.

    It keeps no rows. Each batch is centred on its own mean and merged by
    `S = S₁ + S₂ + (n₁n₂ / n) δδᵀ`, where δ is the gap between the two means. Sums of raw squares
    would lose a small spread under a large mean.
    """

    def __init__(self, source_width: int, target_width: int) -> None:
        self.count = 0
        self._source, self._target = slice(source_width), slice(source_width, None)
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
    def source(self) -> Spread:
        return self._side(self._source)

    @property
    def target(self) -> Spread:
        return self._side(self._target)

    @property
    def cross(self) -> Tensor:
        return self._scatter[self._source, self._target] / self.count

    def carry(self, vectors: Tensor) -> Tensor:
        return vectors @ self.cross

    def _side(self, columns: slice) -> Spread:
        return _Side(self._mean[columns], self._scatter[columns, columns] / self.count)

    def _shift(self, count: int, mean: Tensor) -> None:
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
