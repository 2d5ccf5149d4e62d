"""A model's state: handing it back as it was given, and telling one from another by a hash."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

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
    for name, tensor in named:
        if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
            content.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            flat = tensor.detach().cpu().contiguous().reshape(-1)
            content.update(flat.view(torch.uint8).numpy().data)
    return content.hexdigest()
