"""Tells one set of weights or data from another."""

import hashlib
from collections.abc import Iterable, Mapping

import torch
from torch import nn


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
