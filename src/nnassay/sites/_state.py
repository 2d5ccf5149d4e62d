"""A model's state: handing it back as it was given, and telling one from another by a hash."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn


@contextmanager
def preserved(*models: nn.Module) -> Iterator[None]:
    """Restores each module's train/eval mode and buffers, and the global RNG, on the way out.

    Buffers are restored in place, so those that modules share stay shared.
    """
    modules = [module for model in models for module in model.modules()]
    modes = [(module, module.training, dict(module._buffers.items())) for module in modules]
    buffers = [(each, each.detach().clone()) for model in models for each in model.buffers()]
    with forked_rng():
        try:
            yield
        finally:
            for module, training, slots in modes:
                module.training = training
                # A TorchScript module has a fixed set of buffers, in a table that is no dict.
                if isinstance(module._buffers, dict):
                    module._buffers.clear()
                for name, buffer in slots.items():
                    module._buffers[name] = buffer
            with torch.no_grad():
                for held, value in buffers:
                    if not held.equal(value):
                        held.copy_(value)


@contextmanager
def forked_rng() -> Iterator[None]:
    """Restores every generator that `torch.manual_seed` seeds, on the way out.

    That is each accelerator's too, wherever the models are. One that has not started yet is
    started, since torch would keep the seed and apply it whenever the user first needs the device.
    """
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for backend in (torch.cuda, torch.mps, torch.xpu):
            # A forked process cannot start CUDA, and is not seeded either.
            with suppress(RuntimeError):
                for device in range(backend.device_count()):
                    stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


def tensors_hash(named: Mapping[str, object]) -> str:
    """The SHA-256 of the names, types, shapes and bytes of these tensors."""
    return _hash(named.items())


def weights_hash(model: nn.Module) -> str:
    """That of the state dict. Weights that `device_map` offloaded are read one at a time."""
    return _hash(
        (name, _offloaded(model, name) if getattr(each, "is_meta", False) else each)
        for name, each in model.state_dict().items()
    )


def _offloaded(model: nn.Module, name: str) -> object:
    from accelerate.utils import align_module_device

    path, _, own_name = name.rpartition(".")
    owner = model.get_submodule(path)
    with align_module_device(owner):
        return getattr(owner, own_name)


def _hash(named: Iterable[tuple[str, object]]) -> str:
    content = hashlib.sha256()
    for name, held in named:
        for tensor in _plain_tensors(held):
            content.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            flat = tensor.detach().cpu().contiguous().reshape(-1)
            content.update(flat.view(torch.uint8).numpy().data)
    return content.hexdigest()


def _plain_tensors(held: Any) -> Iterator[torch.Tensor]:
    """The numbers of a weight, also where it is packed in a tuple, quantized or sparse."""
    if isinstance(held, tuple | list):
        for each in held:
            yield from _plain_tensors(each)
    elif not isinstance(held, torch.Tensor) or held.is_meta:
        return
    elif hasattr(held, "__tensor_flatten__"):
        yield from _plain_tensors([getattr(held, name) for name in held.__tensor_flatten__()[0]])
    elif held.is_quantized:
        yield held.dequantize()
    elif held.layout != torch.strided:
        sparse = held.detach().to_sparse_coo().coalesce()
        yield from (sparse.indices(), sparse.values())
    else:
        yield held.resolve_conj()
