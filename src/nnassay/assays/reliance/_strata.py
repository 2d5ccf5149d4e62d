"""The user's items, in whatever container they came, as strata that give batches."""

import hashlib
import re
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from nnassay._errors import InputError
from nnassay.data.items import Indexed
from nnassay.sites import tensors_hash

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@dataclass(frozen=True)
class Stratum:
    """Items that are judged together. A tuple or a mapping holds columns of one length."""

    name: str
    items: Any

    def __post_init__(self) -> None:
        if not len(self):
            raise InputError(f"The stratum '{self.name}' is empty. Give it items, or leave it out.")

    def __len__(self) -> int:
        lengths = self._lengths(self.items)
        if len(lengths) > 1:
            raise InputError(
                f"The stratum '{self.name}' has columns of {min(lengths)} and of {max(lengths)} "
                "items. Make them equal; or if each part is an item, give them as a list."
            )
        return next(iter(lengths), 0)

    def batch(self, indices: Sequence[int], device: Any) -> Any:
        """These items in the stratum's own form, with tensors copied to the device."""
        return _moved(self._take(self.items, list(indices)), device)

    def digest(self) -> str:
        """A hash of the items' content."""
        content = hashlib.sha256()
        for start in range(0, len(self), 256):
            _feed(content.update, self._take(self.items, list(range(start, len(self))[:256])))
        return content.hexdigest()

    def _lengths(self, held: Any) -> set[int]:
        if isinstance(held, tuple | Mapping):
            columns = held.values() if isinstance(held, Mapping) else held
            return {length for column in columns for length in self._lengths(column)}
        held = Indexed.of(held, f"'{self.name}'").dataset
        indexed = hasattr(held, "__getitem__") and hasattr(held, "__len__")
        if not indexed or isinstance(held, str | bytes) or getattr(held, "ndim", 1) == 0:
            raise InputError(
                f"The stratum '{self.name}' has a {type(held).__name__} where items should be. "
                "Give a list, a Dataset, a DataLoader, or a tuple such as (inputs, labels)."
            )
        return {len(held)}

    def _take(self, held: Any, indices: list[int]) -> Any:
        if isinstance(held, tuple | Mapping):
            return _mapped(held, lambda column: self._take(column, indices))
        if isinstance(held, Tensor | np.ndarray):
            return held[indices]
        if isinstance(held, pd.DataFrame | pd.Series):
            return held.iloc[indices]
        if isinstance(held, Dataset | DataLoader):
            return Indexed.of(held, f"'{self.name}'").batch(indices)
        return [held[i] for i in indices]


def _moved(held: Any, device: Any) -> Any:
    if isinstance(held, Tensor):
        return held.to(device, copy=True)
    # A tokenizer's batch is a UserDict.
    if isinstance(held, tuple | list | dict | UserDict):
        return _mapped(held, lambda part: _moved(part, device))
    return held


def _mapped(held: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(held, Mapping):
        return {name: change(part) for name, part in held.items()}
    parts = map(change, held)
    return type(held)(*parts) if hasattr(held, "_fields") else type(held)(parts)


def _feed(update: Callable[[bytes], None], held: Any) -> None:
    if isinstance(held, pd.DataFrame | pd.Series):
        held = held.to_numpy()
    if isinstance(held, Tensor):
        update(tensors_hash({"": held}).encode())
    elif isinstance(held, np.ndarray) and held.dtype != object:
        update(held.tobytes())
    elif isinstance(held, Mapping):
        _feed(update, list(held.items()))
    elif isinstance(held, tuple | list | np.ndarray):
        for part in held:
            _feed(update, part)
    elif hasattr(held, "__array_interface__"):
        _feed(update, np.asarray(held))
    else:
        # An address in memory is no part of an item, and a set's order differs between processes.
        shown = sorted(map(repr, held)) if isinstance(held, set | frozenset) else held
        update(_ADDRESS.sub("", repr(shown)).encode() + b"\0")
