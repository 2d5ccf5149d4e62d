"""Puts the user's modules, tensors and random state back after each of a check's many passes."""

import copy
import random
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from nnassay._errors import InputError
from nnassay.numerics._internals import pytree
from nnassay.numerics._shadows import WIDE
from nnassay.sites import float64_device

_TORCHS_OWN = frozenset(vars(nn.Module()))


class ModuleState:
    """The tensors and modes of every module that it is shown, and of other things as they are met.

    Args:
        counters: Whether a module's numbers, and what its lists and dicts hold, are put back too.

    Attributes:
        roots: The modules that no earlier one holds.
        paths: Each module's name within its root.
    """

    def __init__(self, *, counters: bool = False) -> None:
        self.roots: list[nn.Module] = []
        self.paths: dict[nn.Module, str] = {}
        self._counters = counters
        self._slots: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._steppers: set[Optimizer | LRScheduler] = set()
        self._values: dict[Tensor, tuple[Tensor, Tensor, Tensor | None]] = {}
        self._storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}

    def watch(self, root: nn.Module, *_: Any) -> None:
        if torch.compiler.is_compiling() or root in self.paths:
            return
        self.roots.append(root)
        for path, module in root.named_modules():
            if module in self.paths:
                continue
            self.paths[module] = path.replace("_orig_mod.", "")
            tables = (vars(module), module._buffers, module._parameters)
            self._slots += [(table, dict(table.items())) for table in tables]
            for name, each in (item for table in tables for item in table.items()):
                if isinstance(each, Tensor):
                    self.keep(each, path)
                elif self._counters and type(each) in (list, dict) and name not in _TORCHS_OWN:
                    self._containers.append((each, copy.copy(each)))

    def watch_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and optimizer not in self._steppers:
            self._steppers.add(optimizer)
            self._keep_nested(optimizer.state)
            self._keep_nested(optimizer.param_groups)

    def watch_scheduler(self, scheduler: LRScheduler) -> None:
        if scheduler not in self._steppers:
            self._steppers.add(scheduler)
            self._keep_nested(vars(scheduler))

    def _keep_nested(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.keep(value)
        elif isinstance(value, Optimizer):
            self.watch_optimizer(value)
        elif isinstance(value, LRScheduler):
            self.watch_scheduler(value)
        elif isinstance(value, list | dict):
            self._containers.append((value, copy.copy(value)))
            for each in value.values() if isinstance(value, dict) else value:
                self._keep_nested(each)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watches every module that is called and optimizer that steps, wherever they are held."""
        hook = nn.modules.module.register_module_forward_pre_hook(self.watch)
        steps = register_optimizer_step_pre_hook(self.watch_optimizer)
        with hook, steps, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* when there are global hooks")
            yield

    def keep(self, tensor: Tensor, path: str = "") -> None:
        """Its values and its `grad` will be put back."""
        if tensor in self._values:
            return
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(
                f"The module '{path}' has a tensor with no values yet. Load its weights or, if it "
                "is lazy, call it once first."
            )
        check_device(tensor)
        if tensor.layout is torch.strided:
            gradient = tensor.grad if tensor.is_leaf else None
            self._values[tensor] = tensor.data, tensor.detach().clone(), gradient

    def keep_storage(self, storage: torch.UntypedStorage) -> None:
        """For one that may belong to no module, such as a cache that a function closes over."""
        if storage not in self._storages:
            self._storages[storage] = storage.clone()

    def keep_generator(self, generator: torch.Generator) -> None:
        self._generators.setdefault(generator._cdata, (generator, generator.get_state()))  # type: ignore[attr-defined]

    def stand_in(self) -> None:
        """Until `restore`, modules hold views of their tensors, which a float64 run widens.

        Some layers compare their weights' dtype with their input's before any operation runs.
        """
        for module in self.paths:
            for table in (module._parameters, module._buffers):
                for name, each in table.items():
                    if each is not None and each.dtype in WIDE and each in self._values:
                        table[name] = each.view_as(each)  # type: ignore[assignment]

    @contextmanager
    def repeatably(self, seed: int) -> Iterator[None]:
        """Starts from one state of torch's generators, and leaves everything as it found it."""
        gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed)
            # Autocast keeps casts of the weights, which differ from one of our passes to the next.
            torch.clear_autocast_cache()
            try:
                yield
            finally:
                torch.clear_autocast_cache()
                self.restore()

    def restore(self) -> None:
        kinds = (Tensor, list, tuple, *((int, float) if self._counters else ()))
        for table, before in self._slots:
            for name, now in list(table.items()):
                was = before.get(name)
                if now is was:
                    continue
                if name == "training" or isinstance(now, kinds) or isinstance(was, Tensor):
                    if name in before:
                        table[name] = was
                    else:
                        del table[name]
        for container, content in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for storage, content in self._storages.items():
            current, kept = (
                torch.empty(0, dtype=torch.uint8, device=x.device).set_(x)
                for x in (storage, content)
            )
            if current.shape == kept.shape and not current.equal(kept):
                current.copy_(kept)
        for generator, state in self._generators.values():
            generator.set_state(state)
        for tensor, (data, value, gradient) in self._values.items():
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
            if not _unchanged(data, value):
                with torch.inference_mode(data.is_inference()):
                    data.copy_(value)
            if tensor.is_leaf and tensor.grad is not gradient:
                tensor.grad = gradient


def _unchanged(first: Tensor, second: Tensor) -> bool:
    """Eight bytes at a time where it can, since this reads every weight after every pass."""
    plain = type(first) is Tensor and first.dtype in WIDE and not first.is_complex()
    aligned = plain and not (first.nbytes % 8 or first.storage_offset() * first.itemsize % 8)
    if aligned and first.numel() > 4096 and first.is_contiguous() and second.is_contiguous():
        first, second = (each.view(-1).view(torch.int64) for each in (first, second))
    return first.equal(second)


def check_device(tensor: Tensor) -> None:
    """Raises `InputError` if the tensor's shadow could not live beside it."""
    if float64_device(tensor.device) != tensor.device:
        raise InputError(
            f"The device {tensor.device} has no float64, which this check needs. Move the model "
            "and its inputs to cpu."
        )


@contextmanager
def undisturbed() -> Iterator[None]:
    """Gives back Python's and NumPy's random state, and leaves inference mode meanwhile."""
    python, numpy, recording = random.getstate(), np.random.get_state(), torch.is_grad_enabled()
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(recording):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def converted(
    inputs: Any,
    held: Iterable[Tensor],
    modules: Iterable[nn.Module],
    dtype: torch.dtype | None,
    device: str | None,
) -> Any:
    """The inputs, cast and moved. The held tensors and the modules' are changed in place.

    `Module.to` would cast a complex weight to a real dtype, and drop half of it.
    """

    def convert(tensor: Tensor) -> Tensor:
        kind = dtype if tensor.is_floating_point() else None
        if dtype and tensor.is_complex():
            kind = torch.promote_types(dtype, torch.complex64)
        return tensor.to(device=device, dtype=kind)

    for module in modules:
        module._apply(convert)
    for tensor in held:
        tensor.data = convert(tensor.data)
    return pytree.tree_map_only(Tensor, convert, inputs)
