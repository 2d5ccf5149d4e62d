"""Reads examples from tensors, arrays, a `Dataset`, a `DataLoader` or any iterable of batches."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map
from torch.utils.data import DataLoader, IterableDataset

from nnassay._errors import InputError, first_line
from nnassay._seeds import derive_seed
from nnassay.data import DataSet, data_set_of
from nnassay.data.items import inputs_and_labels
from nnassay.sites import preserved

MAX_BYTES = 16 << 30
_FORMS = "Give (x, y), or a Dataset or DataLoader of such pairs or of dicts that hold 'labels'."


@dataclass(frozen=True)
class Sample:
    """Examples in memory.

    Attributes:
        inputs: A tensor, a tuple of them or a dict of them, with one example on each line.
        cut: Whether there were more than these.
        from_start: Whether these are then the first of a stream, and not a random part.
    """

    inputs: Any
    labels: Tensor
    cut: bool = False
    from_start: bool = False

    @property
    def columns(self) -> dict[str, Tensor]:
        """Each tensor of the inputs, by its place in them."""
        return {keystr(path): each for path, each in tree_leaves_with_path(self.inputs)}

    def fetch(self, chosen: Any) -> tuple[Any, Tensor]:
        return tree_map(lambda column: column[chosen], self.inputs), self.labels[chosen]


def read_examples(data: Any, most: int | None = None) -> Sample:
    """All the examples or, of more than `most`, a random part, since data is often sorted by class.

    Of a stream it takes the start. It draws on torch's global generator, as a loader may.
    """
    if isinstance(data, Mapping) or _is_pair(data):
        return _part(_batch(data, "The data", single=False), most)
    if isinstance(data, list | tuple):
        return _part(_joined(_batches(data, None)), most)
    if isinstance(data, Tensor | np.ndarray):
        raise InputError(f"The data is one array, with no labels. {_FORMS}")
    if hasattr(data, "__getitem__") and not isinstance(data, IterableDataset):
        chosen = _some(len(data), most).tolist()
        whole = _joined((f"Example {i}", _batch(data[i], f"Example {i}", True)) for i in chosen)
        return replace(whole, cut=len(chosen) < len(data))
    if not isinstance(data, Iterable):
        raise InputError(f"The data cannot be a {type(data).__name__}. {_FORMS}")
    if most is not None and (shorter := _shorter_loader(data, most)):
        return replace(_joined(_batches(shorter, None)), cut=True)
    whole = _joined(_batches(data, most))
    if most is None or len(whole.labels) <= most:
        return whole
    return Sample(*whole.fetch(slice(most)), cut=True, from_start=True)


def data_set_from(train: Any, test: Any, seed: int, *, regression: bool = False) -> DataSet:
    """The examples to train on, read once and in full."""
    with preserved():
        torch.manual_seed(derive_seed(seed, "examples"))
        splits = [read_examples(train), *([] if test is None else [read_examples(test)])]
    pairs = []
    for split in splits:
        if len(split.columns) != 1:
            raise InputError(
                f"The examples have the inputs {', '.join(split.columns)}. Training takes one."
            )
        (x,) = split.columns.values()
        pairs.append((_array(x), _array(split.labels)))
    return data_set_of(*pairs, regression=regression)


def _array(tensor: Tensor) -> Any:
    """NumPy has no bfloat16, and float32 holds it exactly."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _is_pair(data: Any) -> bool:
    """As against two batches, or two examples."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    inputs = isinstance(data[0], Mapping) or isinstance(data, tuple)
    return hasattr(data[0], "shape") or (inputs and not isinstance(data[1], tuple | Mapping))


def _some(count: int, most: int | None) -> Tensor:
    return torch.randperm(count)[:most].sort().values


def _part(whole: Sample, most: int | None) -> Sample:
    chosen = _some(len(whole.labels), most)
    return whole if len(chosen) == len(whole.labels) else Sample(*whole.fetch(chosen), cut=True)


def _shorter_loader(loader: Any, most: int) -> DataLoader[Any] | None:
    """A loader of `most` of this one's examples. A subclass may do more than load, so it stays."""
    indexed = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
    batches = list(loader.batch_sampler or ()) if indexed else []
    every = [index for batch in batches for index in batch]
    if len(every) <= most:
        return None
    chosen = [every[i] for i in _some(len(every), most).tolist()]
    return DataLoader(loader.dataset, len(batches[0]), sampler=chosen, collate_fn=loader.collate_fn)


def _batches(stream: Iterable[Any], most: int | None) -> Iterator[tuple[str, Sample]]:
    count = 0
    for number, item in enumerate(stream):
        batch = _batch(item, f"Batch {number}", single=None)
        yield f"Batch {number}", batch
        count += len(batch.labels)
        if most is not None and count > most:
            return


def _batch(item: Any, place: str, single: bool | None) -> Sample:
    """`single` says whether the item lacks a batch axis. None leaves that to its label's shape."""
    x, y = inputs_and_labels(item)
    if y is None:
        raise InputError(f"{place} is a {type(item).__name__}, not inputs with labels. {_FORMS}")
    batch = Sample(_tensors(x, place), _tensor(y, place))
    if single or (single is None and not batch.labels.ndim):
        batch = Sample(*batch.fetch(None))
    for column in batch.columns.values():
        if column.shape[:1] != batch.labels.shape[:1] or not batch.labels.ndim:
            raise InputError(
                f"{place} has inputs of shape {tuple(column.shape)} and labels of shape "
                f"{tuple(batch.labels.shape)}. Give one label for each example."
            )
    return batch


def _tensors(inputs: Any, place: str) -> Any:
    if isinstance(inputs, Mapping):
        return {name: _tensor(inputs[name], place) for name in sorted(inputs)}
    if isinstance(inputs, tuple) and all(hasattr(each, "shape") for each in inputs):
        return tuple(_tensor(each, place) for each in inputs)
    return _tensor(inputs, place)


def _tensor(value: Any, place: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().cpu()
    try:
        return torch.from_numpy(np.require(value, requirements=["C", "W", "E"]))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{place} holds a {type(value).__name__} that is not an array of numbers "
            f"({first_line(error)}). Give tensors, with each label as its class's number."
        ) from None


def _joined(batches: Iterable[tuple[str, Sample]]) -> Sample:
    kept: list[Sample] = []
    size, first = 0, ""
    for place, batch in batches:
        columns = batch.columns
        shapes = ", ".join(f"{k} {tuple(v.shape[1:])}".strip() for k, v in columns.items())
        if not kept:
            first = shapes
        if shapes != first:
            raise InputError(
                f"{place} has inputs of shape {shapes}, and the first of {first}. Resize or pad "
                "them all to one size."
            )
        size += sum(column.nbytes for column in columns.values())
        if size > MAX_BYTES:
            raise InputError(f"The examples take over {MAX_BYTES >> 30} GB. Give fewer of them.")
        kept.append(batch)
    if not kept:
        raise InputError(f"The data holds no examples. {_FORMS}")
    inputs = tree_map(lambda *parts: torch.cat(parts), *(batch.inputs for batch in kept))
    return Sample(inputs, torch.cat([batch.labels for batch in kept]))
