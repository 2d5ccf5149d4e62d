"""Moments that grow batch by batch, and keep no rows.

Each batch is centred on its own mean and merged by `S = S₁ + S₂ + (n₁n₂ / n) δδᵀ`, where δ is
the gap between the two means. Sums of raw squares would lose a small spread under a large mean.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from nnassay.maps._moments import Spread


class Streamed:
    """The joint mean and scatter of source and target rows, in float64 on the CPU."""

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
