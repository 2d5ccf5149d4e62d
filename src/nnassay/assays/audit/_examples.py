"""Reads examples from tensors, arrays, a `Dataset`, a `DataLoader` or any iterable of batches."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from nnassay._errors import InputError, first_line
from nnassay.assays.audit._chain import Inputs
from nnassay.data import DataSet, data_set_of

MAX_BYTES = 16 << 30

_POSITIONAL = ""
_LABELS = ("labels", "label")
_FORMS = "Give (x, y), or a Dataset or DataLoader of such pairs or of dicts that hold 'labels'."


@dataclass(frozen=True)
class Given:
    """Examples in memory.

    Attributes:
        columns: The model's arguments by name, or its one positional argument.
        cut: Whether there were more than these.
    """

    columns: dict[str, Tensor]
    labels: Tensor
    cut: bool = False

    def inputs(self, chosen: Tensor, device: torch.device, dtype: torch.dtype) -> Inputs:
        picked = {
            name: column[chosen].to(device, dtype if column.is_floating_point() else None)
            for name, column in self.columns.items()
        }
        return picked.get(_POSITIONAL, picked)


def read_examples(data: Any, most: int | None = None) -> Given:
    """All the examples or, of more than `most`, a random part (of a stream: its start).

    It draws on torch's global generator, as a loader that shuffles does.
    """
    if isinstance(data, Mapping) or _is_pair(data):
        whole = _batch(data, "The data", single=False)
        return _taken(whole, _some(len(whole.labels), most))
    if hasattr(data, "__getitem__") and not isinstance(data, IterableDataset | list | tuple):
        if isinstance(data, Tensor | np.ndarray):
            raise InputError(f"The data is one array, with no labels. {_FORMS}")
        chosen = _some(len(data), most).tolist()
        whole = _joined((f"Example {i}", _batch(data[i], f"Example {i}", True)) for i in chosen)
        return Given(whole.columns, whole.labels, cut=len(chosen) < len(data))
    if not isinstance(data, Iterable):
        raise InputError(f"The data cannot be a {type(data).__name__}. {_FORMS}")
    whole = _joined(_batches(data, most))
    return _taken(whole, torch.arange(len(whole.labels))[:most])


def data_set_from(train: Any, test: Any) -> DataSet:
    """The examples for training a rule, read once and in full."""
    splits = [read_examples(each) for each in (train, test) if each is not None]
    pairs = []
    for split in splits:
        if len(split.columns) != 1:
            raise InputError(
                f"The examples have the inputs {', '.join(split.columns)}. A rule trains on one."
            )
        (x,) = split.columns.values()
        pairs.append(
            ((x.float() if x.dtype == torch.bfloat16 else x).numpy(), split.labels.numpy())
        )
    return data_set_of(*pairs)


def _is_pair(data: Any) -> bool:
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    return hasattr(data[0], "shape") or (
        isinstance(data[0], Mapping) and not isinstance(data[1], Mapping)
    )


def _some(count: int, most: int | None) -> Tensor:
    return torch.randperm(count)[:most].sort().values


def _taken(whole: Given, chosen: Tensor) -> Given:
    if len(chosen) == len(whole.labels):
        return whole
    columns = {name: column[chosen] for name, column in whole.columns.items()}
    return Given(columns, whole.labels[chosen], cut=True)


def _batches(stream: Iterable[Any], most: int | None) -> Iterator[tuple[str, Given]]:
    count = 0
    for number, item in enumerate(stream):
        batch = _batch(item, f"Batch {number}", single=None)
        yield f"Batch {number}", batch
        count += len(batch.labels)
        if most is not None and count > most:
            return


def _batch(item: Any, place: str, single: bool | None) -> Given:
    """`single` says whether the item lacks a batch axis. None leaves that to its label's shape."""
    if isinstance(item, Mapping) and (key := next((k for k in _LABELS if k in item), None)):
        x, y = {name: value for name, value in item.items() if name != key}, item[key]
    elif isinstance(item, tuple | list) and len(item) == 2:
        x, y = item
    else:
        raise InputError(f"{place} is a {type(item).__name__}, not inputs with labels. {_FORMS}")
    named = x if isinstance(x, Mapping) else {_POSITIONAL: x}
    columns, labels = {name: _tensor(v, place) for name, v in named.items()}, _tensor(y, place)
    if single or (single is None and not labels.ndim):
        columns, labels = {name: each[None] for name, each in columns.items()}, labels[None]
    for column in columns.values():
        if column.shape[:1] != labels.shape[:1] or not labels.ndim:
            raise InputError(
                f"{place} has inputs of shape {tuple(column.shape)} and labels of shape "
                f"{tuple(labels.shape)}. Give one label for each example."
            )
    return Given(columns, labels)


def _tensor(value: Any, place: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().cpu()
    try:
        return torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{place} holds a {type(value).__name__} that is not an array of numbers "
            f"({first_line(error)}). Give tensors, with each label as its class's number."
        ) from None


def _joined(batches: Iterable[tuple[str, Given]]) -> Given:
    kept: list[Given] = []
    size = 0
    for place, batch in batches:
        if kept and _shapes(batch) != _shapes(kept[0]):
            raise InputError(
                f"{place} has inputs of shape {_shapes(batch)}, and the first of "
                f"{_shapes(kept[0])}. Resize or pad them all to one size."
            )
        size += sum(column.nbytes for column in batch.columns.values())
        if size > MAX_BYTES:
            raise InputError(f"The examples take over {MAX_BYTES >> 30} GB. Give fewer of them.")
        kept.append(batch)
    if not kept:
        raise InputError(f"The data holds no examples. {_FORMS}")
    columns = {name: torch.cat([b.columns[name] for b in kept]) for name in kept[0].columns}
    return Given(columns, torch.cat([batch.labels for batch in kept]))


def _shapes(batch: Given) -> str:
    return ", ".join(f"{k} {tuple(v.shape[1:])}".strip() for k, v in sorted(batch.columns.items()))
