"""Carries the donor's vectors into the recipient, through maps fitted on paired rows."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from nnassay.assays.graft._search import Setting, Vectors
from nnassay.maps import fit_map
from nnassay.maps._affine import AffineMap
from nnassay.maps._rows import Paired, States

Layers = Callable[[int], States]


class Carried(NamedTuple):
    """The task's vectors and the unrelated task's after a map, and the map's two means."""

    task: Vectors
    unrelated: Vectors
    source_mean: Tensor
    target_mean: Tensor


class Bridge:
    """Fits each map when it is first needed, and keeps only what went through it.

    Args:
        task: The donor's vectors, as [layer, width].
        order: The recipient's row that each of the donor's is paired with, if not its own.
    """

    def __init__(
        self,
        donor: Layers,
        recipient: Layers,
        task: Vectors,
        unrelated: Vectors,
        order: Tensor | None = None,
    ) -> None:
        self.donor, self.recipient = donor, recipient
        self.task, self.unrelated = task, unrelated
        self._order = order
        # The kinds of map come one after another, and share a pair's cross-covariance.
        self._paired = lru_cache(maxsize=1)(Paired)
        self._carried: dict[tuple[object, ...], Carried] = {}

    def shuffled(self, order: Tensor) -> "Bridge":
        return Bridge(self.donor, self.recipient, self.task, self.unrelated, order)

    def fit(self, setting: Setting) -> AffineMap:
        assert setting.donor_layer is not None and setting.map is not None
        source, target = self.donor(setting.donor_layer), self.recipient(setting.recipient_layer)
        return fit_map(setting.map, self._paired(source, target, self._order))

    def carry(self, setting: Setting) -> Carried:
        key = setting.donor_layer, setting.recipient_layer, setting.map
        if key not in self._carried:
            fitted = self.fit(setting)
            vectors = torch.stack(
                [each[setting.donor_layer] for each in (*self.task, *self.unrelated)]
            )
            vectors = vectors.double()
            vectors[::2] -= fitted.source_mean
            moved = fitted.linear(vectors)
            moved[::2] += fitted.target_mean
            self._carried[key] = Carried(
                Vectors(*moved[:2]), Vectors(*moved[2:]), fitted.source_mean, fitted.target_mean
            )
        return self._carried[key]
