"""Tells the gradients whose entries are sums of many terms from those whose entries stand alone.

Among sums, some entries are near zero by chance and have no right digit. So only the others can be
held to a tolerance entry by entry.
"""

from weakref import WeakSet

import torch
from torch import Tensor

from nnassay.assays.gradients.runners.ops import Traits


class Sums:
    def __init__(self) -> None:
        self._sums: WeakSet[torch.UntypedStorage] = WeakSet()
        self._made: WeakSet[torch.UntypedStorage] = WeakSet()

    def __contains__(self, gradient: Tensor) -> bool:
        return gradient.layout is not torch.strided or gradient.untyped_storage() in self._sums

    def note(self, kind: Traits, result: Tensor, floats: list[Tensor]) -> None:
        """Takes each operation of the backward pass."""
        if result.layout is not torch.strided:
            return
        if kind.pointwise and kind.name != "add":
            # A slope that depends on the inputs can spoil one entry. A constant mask cannot.
            varying = [each for each in floats if not self._is_constant(each)]
            summed = len(varying) == 1 and varying[0] in self
        elif kind.moves or kind.name == "add" or len(floats) == 1:
            summed = kind.name == "sum" or any(each in self for each in floats)
        else:
            summed = not kind.name.startswith(("index_", "scatter"))
        self._made.add(result.untyped_storage())
        if summed:
            self._sums.add(result.untyped_storage())

    def _is_constant(self, tensor: Tensor) -> bool:
        return not (
            tensor in self or tensor.requires_grad or tensor.untyped_storage() in self._made
        )
