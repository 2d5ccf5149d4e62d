"""The user's items, in whatever form they came, read one batch at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils import data
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map

from nnassay._errors import InputError
from nnassay._seeds import digest
from nnassay.data.items import Indexed, inputs_and_labels
from nnassay.sites import tensors_hash

Take = Callable[[NDArray[np.int64]], tuple[Any, Any]]
"""The inputs and labels at these indices."""

_FORMS = "Give (inputs, labels) as tensors or arrays, a Dataset with a length, or a DataLoader"


@dataclass(frozen=True)
class Batch:
    """`inputs` is a tensor, a tuple of arguments or a dict of keywords."""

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


@dataclass(frozen=True)
class Items:
    """Some of one source's items. Each is named after the source and its index there."""

    name: str
    take: Take
    indices: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, chosen: Any) -> "Items":
        return replace(self, indices=self.indices[chosen])

    def batch(self) -> Batch:
        """All of them at once."""
        return Batch([f"{self.name} {i}" for i in self.indices], *self.take(self.indices))

    def parts(self, size: int) -> Iterator["Items"]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def batches(self, size: int) -> Iterator[Batch]:
        return map(Items.batch, self.parts(size))


def items_of(given: Any, name: str, *, labelled: bool = True) -> Items:
    """Raises `InputError` unless `given` holds items, and gives the same ones each time."""
    take: _Arrays | _Dataset
    if isinstance(given, data.DataLoader):
        take = _Dataset(Indexed.of(given, name), labelled)
    elif isinstance(given, tuple | list) and len(given) == 2 and labelled:
        take = _Arrays(name, *given)
    elif _is_dataset(given) and (labelled or not isinstance(given, list)):
        take = _Dataset(Indexed.of(given, name), labelled)
    elif labelled or isinstance(given, data.IterableDataset):
        raise InputError(f"The {name} items cannot be a {type(given).__name__}. {_FORMS}.")
    else:
        take = _Arrays(name, given, None)
    if not len(take):
        raise InputError(f"There are no {name} items. Check the filter that chose them.")
    items = Items(name, take, np.arange(len(take)))
    if items[:8].batch().digest != items[:8].batch().digest:
        raise InputError(
            f"The {name} items differ from one reading to the next, so the arms would not see the "
            "same inputs. Switch random augmentation off."
        )
    return items


def _is_dataset(given: Any) -> bool:
    indexed = hasattr(given, "__len__") and hasattr(given, "__getitem__")
    return indexed and not (
        isinstance(given, str | tuple | Mapping | data.IterableDataset)
        or hasattr(given, "__array__")
    )


class _Arrays:
    """Tensors or arrays with one item on each line. A memory-mapped array stays on disk."""

    def __init__(self, name: str, inputs: Any, labels: Any) -> None:
        self._held = [None if part is None else _stacked(part, name) for part in (inputs, labels)]
        lengths = sorted({len(part) for part in tree_leaves(self._held) if part is not None})
        if len(lengths) != 1:
            raise InputError(
                f"The {name} inputs and labels have the lengths {lengths}. Give each one line for "
                "every item."
            )
        self._length = lengths[0]

    def __len__(self) -> int:
        return self._length

    def __call__(self, indices: NDArray[np.int64]) -> tuple[Any, Any]:
        def lines(part: Any) -> Tensor | None:
            return None if part is None else torch.as_tensor(part[indices]).detach()

        inputs, labels = tree_map(lines, self._held)
        return inputs, labels


def _stacked(part: Any, name: str) -> Any:
    if isinstance(part, Mapping):
        return {key: _stacked(each, name) for key, each in part.items()}
    if isinstance(part, tuple):
        return tuple(_stacked(each, name) for each in part)
    try:
        array = part if isinstance(part, Tensor) else np.asarray(part)
    except (ValueError, RuntimeError, TypeError):
        raise InputError(
            f"The {name} items have unequal lengths. Pad them to one length and label the padding "
            "-100, or give a DataLoader whose collate_fn pads."
        ) from None
    if not array.ndim or (isinstance(array, np.ndarray) and array.dtype.kind not in "biuf"):
        raise InputError(f"The {name} items hold something that is no array of numbers. {_FORMS}.")
    return array


@dataclass(frozen=True)
class _Dataset:
    """Items that are `(inputs, labels)`, or dicts with the key `labels`."""

    source: Indexed
    labelled: bool

    def __len__(self) -> int:
        return len(self.source)

    def __call__(self, indices: NDArray[np.int64]) -> tuple[Any, Any]:
        inputs, labels = inputs_and_labels(self.source.batch(indices))
        if self.labelled and labels is None:
            raise InputError(
                f"The {self.source.name} items have no labels. Make each (inputs, labels), or a "
                "dict with the key 'labels'."
            )
        return inputs, labels
