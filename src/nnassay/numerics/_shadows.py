"""Shadows: a float64 copy of each tensor of a run.

They are kept by storage, so views and in-place writes need no rules of their own.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

WIDE = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), torch.float64),
    **dict.fromkeys((torch.complex64, torch.complex128), torch.complex128),
}


class ShadowMemory:
    """A shadow starts as an exact copy, and lives as long as the storage that it follows.

    Args:
        discrete: Whether masks and integers have shadows too.
    """

    def __init__(self, *, discrete: bool = False) -> None:
        self._discrete = discrete
        self._held: WeakKeyDictionary[torch.UntypedStorage, tuple[Tensor, torch.dtype]]
        self._held = WeakKeyDictionary()

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and tensor.untyped_storage() in self._held

    def clear(self) -> None:
        self._held.clear()

    def of(self, tensor: Tensor) -> Tensor:
        """The same view of the shadow of this tensor's storage."""
        dtype = tensor.dtype
        if tensor.layout is not torch.strided:
            return tensor.to(WIDE.get(dtype), copy=True)
        storage = tensor.untyped_storage()
        held = self._held.get(storage)
        if held is None or (held[1] is not dtype and held[1].to_real() != dtype.to_real()):
            whole = tensor.new_empty(0).set_(storage).to(WIDE.get(dtype), copy=True)
            if held is not None:  # Its bits are being read as another type.
                return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            held = self._held[storage] = whole, dtype
        base = held[0]
        if held[1] is not dtype:
            base = base.new_empty(0, dtype=WIDE[dtype]).set_(base.untyped_storage())
        shadow = base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        if tensor.is_neg():
            shadow = shadow._neg_view()
        return shadow.conj() if tensor.is_conj() else shadow

    def pair(self, tensor: Tensor, shadow: Tensor) -> None:
        """Makes `shadow` the shadow of an operation's result."""
        if tensor.layout is not torch.strided or shadow.shape != tensor.shape:
            return
        storage = tensor.untyped_storage()
        held = self._held.get(storage)
        if held is not None and held[0].untyped_storage() is shadow.untyped_storage():
            return
        alike = (
            shadow.stride() == tensor.stride()
            and shadow.storage_offset() == tensor.storage_offset()
            and shadow.untyped_storage().nbytes() * tensor.itemsize
            == storage.nbytes() * shadow.itemsize
        )
        if alike:
            self._held[storage] = shadow, tensor.dtype
        else:
            self._held.pop(storage, None)
            self.of(tensor).copy_(shadow)

    def widened(self, value: Any, found: list[Tensor]) -> Any:
        """An argument as the shadow's operation takes it. Its real floats are added to `found`."""
        if isinstance(value, Tensor):
            if value.dtype not in WIDE and not self._discrete:
                return value
            found.append(value)
            return self.of(value)
        if isinstance(value, list | tuple):
            return [self.widened(each, found) for each in value]
        return WIDE.get(value, value) if isinstance(value, torch.dtype) else value


class NarrowShadows(ShadowMemory):
    """Shadows for a run that is in float64 already, where a float64 tensor stands for itself."""

    def of(self, tensor: Tensor) -> Tensor:
        if WIDE[tensor.dtype] is tensor.dtype and tensor not in self:
            return tensor
        return super().of(tensor)

    def own(self, tensor: Tensor) -> Tensor:
        """A shadow that can be changed: the run then sees it, and the tensor is untouched."""
        return super().of(tensor.detach())
