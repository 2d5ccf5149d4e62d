"""The one reader of items in memory: tensors, arrays, lists, frames, Datasets and DataLoaders."""

import hashlib
import re
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils import data
from torch.utils._pytree import tree_flatten_with_path

from nnassay._errors import InputError, first_line
from nnassay._seeds import digest
from nnassay.sites import tensors_hash

LABEL_KEYS = ("labels", "label")

_FORMS = "Give (inputs, labels) as tensors or arrays, a list, a Dataset, or a DataLoader"
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_HASHED_AT_ONCE = 256
_NUMBERING = ("id", "idx")


@dataclass(frozen=True)
class Batch:
    """Items as a model takes them: `inputs` is a tensor, a tuple of them or a dict of keywords."""

    names: list[str]
    inputs: Any
    labels: Any

    @property
    def digest(self) -> str:
        parts, _ = tree_flatten_with_path((self.inputs, self.labels))
        plain = [part for _, part in parts if isinstance(part, str | int | float)]
        return digest(tensors_hash({str(path): part for path, part in parts}), plain)

    def real(self, state: Tensor) -> Tensor:
        """Which of a state's rows are not padding, going by the inputs' `attention_mask`."""
        mask = self.inputs.get("attention_mask") if isinstance(self.inputs, Mapping) else None
        if isinstance(mask, Tensor) and mask.shape == state.shape[:-1]:
            return mask.to(state.device, torch.bool)
        return state.new_ones(state.shape[:-1], dtype=torch.bool)


@dataclass(frozen=True, eq=False)
class Items:
    """Some of one source's items. They are read a batch at a time, so a source may be on disk.

    Attributes:
        name: What messages call them, as in "the target items".
        source: As the user gave it. A tuple or a mapping holds columns of one length.
        indices: Which of the source's items these are, in order.
        tags: Evidence columns, such as `item` and `cluster`, for each item of the whole source.
        labelled: Whether a batch must have labels. If not, columns are all inputs.
    """

    name: str
    source: Any
    indices: NDArray[np.int64]
    tags: Mapping[str, Sequence[str | None]]
    labelled: bool = True

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, chosen: Any) -> Self:
        return replace(self, indices=self.indices[chosen])

    def tagged(self, **tags: Sequence[str | None]) -> Self:
        return replace(self, tags={**self.tags, **tags})

    def unlabelled(self) -> Self:
        return replace(self, labelled=False)

    def tag(self, column: str) -> list[str | None]:
        """These items' values in one column; None where the source has none."""
        values = self.tags.get(column)
        return [values[i] for i in self.indices] if values is not None else [None] * len(self)

    @property
    def names(self) -> list[str]:
        """The evidence's `item` column: by default, the source's name and the index there."""
        named = zip(self.tag("item"), self.indices, strict=True)
        return [f"{self.name} {i}" if name is None else name for name, i in named]

    def parts(self, size: int) -> Iterator[Self]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def spread(self, count: int) -> Self:
        """At most `count` of them, evenly spaced from the first to the last."""
        return self[np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(int)]

    def read(self, device: Any = None) -> Any:
        """All of them in the source's own form. Tensors are copies, on `device` if given."""
        return _moved(self._take(self.source), device)

    def batch(self) -> Batch:
        """All of them as tensors."""
        held = self._take(self.source)
        collated = isinstance(self.source, data.Dataset | data.DataLoader)
        if self.labelled or collated or _is_records(held):
            return Batch(self.names, *examples_in(held, self.name, self.labelled, collated))
        return Batch(self.names, _tensors(held, self.name), None)

    def batches(self, size: int) -> Iterator[Batch]:
        return map(Items.batch, self.parts(size))

    def digest(self) -> str:
        """A hash of the items' content."""
        content = hashlib.sha256()
        for part in self.parts(_HASHED_AT_ONCE):
            _feed(content.update, part._take(self.source))
        return content.hexdigest()

    def fingerprints(self) -> Iterator[bytes]:
        """A hash of each item's inputs alone, whatever its container, dtype, padding and number."""
        for i in range(len(self)):
            held = self[i : i + 1]._take(self.source)
            if isinstance(held, pd.DataFrame):
                held = held.to_dict("list")
            elif _is_records(held) and not isinstance(self.source, data.Dataset | data.DataLoader):
                held = held[0]
            inputs = inputs_and_labels(held)[0]
            if isinstance(inputs, dict):
                keys = [key for key in sorted(inputs, key=str) if key not in self.tags]
                keys = [key for key in keys if key not in _NUMBERING] or keys
                mask = inputs.get("attention_mask")
                inputs = {key: _unpadded(inputs[key], mask) for key in keys}
            content = hashlib.blake2b(digest_size=16)
            _feed(content.update, inputs, by_value=True)
            yield content.digest()

    def check_steady(self) -> None:
        """Raises unless reading them twice gives the same items."""
        if self[:8].digest() != self[:8].digest():
            raise InputError(
                f"The {self.name} items differ from one reading to the next, so the arms would not "
                "see the same inputs. Switch random augmentation off."
            )

    def _take(self, held: Any) -> Any:
        if isinstance(held, tuple | Mapping):
            return _mapped(held, self._take)
        if isinstance(held, Tensor):
            return held[torch.from_numpy(self.indices.copy())].detach()
        if isinstance(held, np.ndarray):
            return held[self.indices]
        if isinstance(held, pd.DataFrame | pd.Series):
            return held.iloc[self.indices]
        if isinstance(held, data.Dataset | data.DataLoader):
            dataset, collate = _opened(held, self.name)
            return _stacked([dataset[i] for i in self.indices.tolist()], collate, self.name)
        return [held[i] for i in self.indices.tolist()]


def items_of(given: Any, name: str) -> Items:
    """Raises `InputError` unless `given` holds at least one item."""
    lengths = sorted(_lengths(given, name))
    if len(lengths) > 1:
        raise InputError(
            f"The {name} items have columns of the lengths {lengths}. Give each column one line "
            "for every item; or if each part is an item, give them as a list."
        )
    if not any(lengths):
        raise InputError(f"There are no {name} items. Check the filter that chose them.")
    return Items(name, given, np.arange(lengths[0]), {})


def _opened(given: Any, name: str) -> tuple[Any, Callable[[Any], Any]]:
    """What to index for an item, and the function that stacks items into a batch."""
    if not isinstance(given, data.DataLoader):
        return given, data.default_collate
    plain = isinstance(given.sampler, data.SequentialSampler | data.RandomSampler)
    if not plain or given.batch_size is None:
        raise InputError(
            f"The {name} DataLoader draws its own items, and the assay must choose them by "
            "index. Give a Dataset with a length, or a Subset of it."
        )
    return given.dataset, given.collate_fn


def _stacked(items: list[Any], collate: Callable[[Any], Any], name: str) -> Any:
    try:
        return collate(items)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"The {name} items do not stack into a batch: {first_line(error)}. Make them "
            "tensors of one shape, or give a DataLoader whose collate_fn does."
        ) from None


def inputs_and_labels(batch: Any) -> tuple[Any, Any]:
    """The labels are a dict's `labels`, or a tuple's last part. None if there are none."""
    inputs, labels = batch, None
    if isinstance(batch, Mapping):
        inputs = {key: part for key, part in batch.items() if key not in LABEL_KEYS}
        labels = next((batch[key] for key in LABEL_KEYS if key in batch), None)
    elif isinstance(batch, tuple | list):
        *parts, labels = batch if len(batch) > 1 else (*batch, None)
        inputs = parts[0] if len(parts) == 1 else tuple(parts)
    return dict(inputs) if isinstance(inputs, Mapping) else inputs, labels


def examples_in(
    held: Any, name: str, labelled: bool = True, collated: bool = False
) -> tuple[Any, Any]:
    """The inputs and labels, as tensors, of a batch that `Items.read` gave."""
    if not collated and _is_records(held):
        held, collated = _stacked(held, data.default_collate, name), True
    inputs, labels = inputs_and_labels(held)
    if labelled and labels is None:
        raise InputError(
            f"The {name} items have no labels. Make each (inputs, labels), or a dict with the key "
            "'labels'."
        )
    if collated or isinstance(held, list):
        # A collate_fn made these, and may have left text in them for the model to tokenize.
        return inputs, labels
    return _tensors(inputs, name), None if labels is None else _tensors(labels, name)


def _is_records(held: Any) -> bool:
    """Whether it is a list of whole items, as against columns that were stacked."""
    return isinstance(held, list) and all(isinstance(each, tuple | Mapping) for each in held)


def _lengths(held: Any, name: str) -> set[int]:
    if isinstance(held, tuple | Mapping):
        columns = held.values() if isinstance(held, Mapping) else held
        return {length for column in columns for length in _lengths(column, name)}
    held, _ = _opened(held, name)
    indexed = hasattr(held, "__getitem__") and hasattr(held, "__len__")
    stream = isinstance(held, str | bytes | data.IterableDataset)
    if not indexed or stream or getattr(held, "ndim", 1) == 0:
        raise InputError(
            f"The {name} items hold a {type(held).__name__} where items should be. {_FORMS}."
        )
    return {len(held)}


def _tensors(part: Any, name: str) -> Any:
    if isinstance(part, tuple | Mapping):
        return _mapped(part, lambda each: _tensors(each, name))
    if isinstance(part, Tensor):
        return part
    try:
        array = np.array(part)
    except (ValueError, RuntimeError, TypeError):
        raise InputError(
            f"The {name} items have unequal lengths. Pad them to one length and label the padding "
            "-100, or give a DataLoader whose collate_fn pads."
        ) from None
    if isinstance(part, list) and array.dtype.kind == "U":
        return part
    if not array.ndim or array.dtype.kind not in "biuf":
        raise InputError(f"The {name} items hold something that is no array of numbers. {_FORMS}.")
    return torch.from_numpy(array)


def _unpadded(part: Any, mask: Any) -> Any:
    if mask is None or not isinstance(part, Tensor | np.ndarray | list):
        return part
    real = torch.as_tensor(mask).bool()
    with suppress(TypeError, ValueError, IndexError):
        return torch.as_tensor(part)[real]
    return part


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


def _feed(update: Callable[[bytes], None], held: Any, *, by_value: bool = False) -> None:
    """`by_value` hashes numbers as float32, so that a copy in another dtype is the same item."""
    if isinstance(held, pd.DataFrame | pd.Series):
        held = held.to_numpy()
    if by_value and isinstance(held, Tensor):
        held = (held.float() if held.is_floating_point() else held).detach().cpu().numpy()
    if by_value and isinstance(held, int | float | np.number):
        held = np.array(held)
    if isinstance(held, Tensor):
        update(tensors_hash({"": held}).encode())
    elif isinstance(held, np.ndarray) and held.dtype != object:
        if by_value and held.dtype.kind in "biuf":
            held = held.astype(np.float32 if held.dtype.kind == "f" else float).astype(float) + 0.0
        update(held.tobytes())
    elif isinstance(held, Mapping):
        _feed(update, list(held.items()), by_value=by_value)
    elif isinstance(held, tuple | list | np.ndarray):
        for part in held:
            _feed(update, part, by_value=by_value)
    elif hasattr(held, "__array_interface__"):
        _feed(update, np.asarray(held), by_value=by_value)
    else:
        # An address in memory is no part of an item, and a set's order differs between processes.
        shown = sorted(map(repr, held)) if isinstance(held, set | frozenset) else held
        update(described(shown).encode() + b"\0")


def described(value: object) -> str:
    """Its `repr`, less any address in memory."""
    return _ADDRESS.sub("", repr(value))
