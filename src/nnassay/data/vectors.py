"""Vectors for a model's blocks: read from safetensors, `.npy` or GGUF, and written as GGUF."""

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnassay._errors import InputError, first_line
from nnassay.data import path_of

MAX_FILE_BYTES = 256 << 20

_BLOCK = re.compile(r"(-?\d+)|(?:.*[._/-])?(?:direction|layers?|blocks?|h)[._]?(\d+)", re.I)
_FORMS = "Give one vector, one for each block, or vectors named as 9, direction.9 or layers.9"


def read_vectors(given: Any, depth: int, width: int) -> dict[int | None, Tensor]:
    """A user's vectors by layer. One that names no layer stands under None."""
    is_file = isinstance(given, str | os.PathLike)
    who = str(given) if is_file else "The vector"
    held = _read_file(path_of(given)) if is_file else given
    found: dict[int | None, Tensor] = {}
    for name, value in (held if isinstance(held, Mapping) else {"": held}).items():
        rows = _as_rows(value, who)
        if rows.ndim != 2 or rows.shape[1] != width or len(rows) not in (1, depth):
            raise InputError(
                f"{who} holds the shape {tuple(np.shape(value))}, and the model has {depth} "
                f"blocks of width {width}. {_FORMS}."
            )
        block = _BLOCK.fullmatch(str(name))
        layers = range(depth) if len(rows) > 1 else [int(block[1] or block[2]) if block else None]
        for layer, row in zip(layers, rows, strict=True):
            if layer is not None and layer not in range(depth):
                raise InputError(
                    f"{who} has a vector for block {layer}, and the model's blocks are 0 to "
                    f"{depth - 1}. Use the model that it was made for."
                )
            if layer in found or (found and None in (layer, *found)):
                raise InputError(f"{who} has several vectors for one block. {_FORMS}.")
            found[layer] = row
    if not (found := {layer: row for layer, row in found.items() if row.any()}):
        raise InputError(f"{who} holds nothing but zeros. Give a vector that has a direction.")
    return found


def control_vector(vector: NDArray[np.float32], layer: int, architecture: str) -> bytes:
    """A GGUF file, whose `direction.N` llama.cpp adds to the output of block N, for N from 1."""
    import gguf

    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "vector.gguf"), "controlvector")
        writer.add_string("controlvector.model_hint", architecture)
        writer.add_uint32("controlvector.layer_count", 1)
        writer.add_tensor(f"direction.{layer}", vector)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()


def _as_rows(value: Any, who: str) -> Tensor:
    try:
        tensor = value.detach() if isinstance(value, Tensor) else torch.tensor(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        tensor = None
    if tensor is None or not tensor.is_floating_point() or not tensor.float().isfinite().all():
        raise InputError(f"{who} holds something other than finite real numbers. {_FORMS}.")
    return torch.atleast_2d(tensor.squeeze()).to("cpu", torch.float32, copy=True)


def _read_file(path: Path) -> Any:
    kind = path.suffix.lower()
    if kind not in (".safetensors", ".npy", ".gguf"):
        raise InputError(
            f"{path} is no .safetensors, .npy or .gguf file. Save the vector as one of those; "
            "pickles, such as .pt files, are refused."
        )
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise ValueError(f"it has {size >> 20:,} MB, and the limit is {MAX_FILE_BYTES >> 20}")
        if kind == ".npy":
            return np.load(path, mmap_mode="r", allow_pickle=False)
        if kind == ".safetensors":
            return safetensors.torch.load_file(path)
        import gguf

        return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    except Exception as error:  # the three readers share no base class
        raise InputError(
            f"Cannot read a vector from {path}: {first_line(error)}. Check the path and the file."
        ) from error
