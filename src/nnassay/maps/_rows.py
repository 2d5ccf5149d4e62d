"""Moments of rows that are held, each computed when first needed."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nnassay.maps._moments import Spread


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
