"""Tells one set of weights or data from another."""

import hashlib
from collections.abc import Mapping

import torch


def tensors_hash(named: Mapping[str, object]) -> str:
    """The SHA-256 of the names, types, shapes and bytes of the tensors in a state dict."""
    content = hashlib.sha256()
    for name, tensor in named.items():
        if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
            content.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            flat = tensor.detach().cpu().contiguous().reshape(-1)
            content.update(flat.view(torch.uint8).numpy().data)
    return content.hexdigest()
