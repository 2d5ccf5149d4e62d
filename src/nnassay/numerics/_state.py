"""Puts the user's modules, tensors and random state back after each of a check's many passes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nnassay._errors import InputError


class ModuleState:
    """The tensors and modes of every module that it is shown.

    Attributes:
        roots: The modules that no earlier one holds.
        paths: Each module's name within its root.
    """

    def __init__(self) -> None:
        self.roots: list[nn.Module] = []
        self.paths: dict[nn.Module, str] = {}
        self._slots: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._values: dict[Tensor, tuple[Tensor, Tensor, Tensor | None]] = {}

    def watch(self, root: nn.Module, *_: Any) -> None:
        if root in self.paths:
            return
        self.roots.append(root)
        for path, module in root.named_modules():
            if module in self.paths:
                continue
            self.paths[module] = path
            tables = (vars(module), module._buffers, module._parameters)
            self._slots += [(table, dict(table)) for table in tables]
            for table in tables:
                for each in table.values():
                    if isinstance(each, Tensor) and each not in self._values:
                        self._keep(each, path)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watches every module that is called, since a function may close over some."""
        with nn.modules.module.register_module_forward_pre_hook(self.watch):
            yield

    def stand_in(self) -> None:
        """Until `restore`, modules hold views of their tensors, which a float64 run widens.

        Some layers compare their weights' dtype with their input's before any operation runs.
        """
        for module in self.paths:
            for table in (module._parameters, module._buffers):
                for name, each in table.items():
                    if each is not None and each.is_floating_point() and each in self._values:
                        table[name] = each.view_as(each)  # type: ignore[assignment]

    def restore(self) -> None:
        for table, before in self._slots:
            for name, now in list(table.items()):
                if now is before.get(name):
                    continue
                if name == "training" or isinstance(now, Tensor | list | tuple):
                    if name in before:
                        table[name] = before[name]
                    else:
                        del table[name]
        for tensor, (data, value, gradient) in self._values.items():
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
            if not data.equal(value):
                data.copy_(value)
            if tensor.is_leaf and tensor.grad is not gradient:
                tensor.grad = gradient

    def _keep(self, tensor: Tensor, path: str) -> None:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(
                f"The module '{path}' has a tensor with no values yet. Load its weights or, if it "
                "is lazy, call it once first."
            )
        if tensor.layout is torch.strided:
            gradient = tensor.grad if tensor.is_leaf else None
            self._values[tensor] = tensor.data, tensor.detach().clone(), gradient
