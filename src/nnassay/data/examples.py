"""Reads labelled examples into memory at once, for the assays that train on them.

Beyond what `items` reads, it takes lists of batches and streams, and can keep a random part.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path, tree_map
from torch.utils.data import DataLoader, IterableDataset

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.data import DataSet, data_set_of
from nnassay.data.items import Items, examples_in, inputs_and_labels, items_of
from nnassay.sites import preserved

MAX_BYTES = 16 << 30
_FORMS = "Give (x, y), or a Dataset or DataLoader of such pairs or of dicts that hold 'labels'."


class Sample(NamedTuple):
    """`inputs` is a tensor, or a tuple or dict of them. The notes say what was left out."""

    inputs: Any
    labels: Tensor
    notes: Sequence[str]


def read_examples(data: Any, most: int | None = None) -> Sample:
    """All the examples or, of more than `most`, a random part, since data is often sorted by class.

    Of a stream it takes the start. It draws on torch's global generator, as a loader may.
    """
    items, notes = _read(data, most)
    inputs, labels = items.read() if notes else items.source
    return Sample(inputs, labels, notes)


def _read(data: Any, most: int | None) -> tuple[Items, list[str]]:
    cut = [f"Only {most:,} of the examples were used. `examples=` sets how many."] if most else []
    if isinstance(data, Tensor | np.ndarray):
        raise InputError(f"The data is one array, with no labels. {_FORMS}")
    if isinstance(data, Mapping | list | tuple):
        is_batch = isinstance(data, Mapping) or _is_pair(data)
        whole = _batch(data, "The data", False) if is_batch else _joined(_batches(data))
        chosen = _some(len(whole), most)
        return whole[chosen], cut if len(chosen) < len(whole) else []
    if hasattr(data, "__getitem__") and not isinstance(data, IterableDataset):
        chosen = _some(len(data), most)
        part = _joined((f"Example {i}", _batch(data[i], f"Example {i}", True)) for i in chosen)
        return part, cut if len(chosen) < len(data) else []
    if not isinstance(data, Iterable):
        raise InputError(f"The data cannot be a {type(data).__name__}. {_FORMS}")
    if most is not None and (shorter := _shorter_loader(data, most)):
        return _joined(_batches(shorter)), cut
    start = _joined(_batches(data, most))
    if most is None or len(start) <= most:
        return start, []
    cut.append("They are the first of the stream, so shuffle it if it is sorted by class.")
    return start[:most], cut


def data_set_from(train: Any, test: Any, seed: int, *, regression: bool = False) -> DataSet:
    """The examples to train on, read once and in full."""
    with preserved():
        torch.manual_seed(derive_seed(seed, "examples"))
        splits = [_read(each, None)[0] for each in ([train] if test is None else [train, test])]
    pairs = []
    for split in splits:
        x, *others, y = tree_leaves(split.source)
        if others:
            raise InputError(f"The examples have the inputs {_shapes(split)}. Training takes one.")
        pairs.append((numpy_of(x), numpy_of(y)))
    return data_set_of(*pairs, regression=regression)


def numpy_of(tensor: Tensor) -> NDArray[Any]:
    """NumPy has no bfloat16, and float32 holds it exactly."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _is_pair(data: Any) -> bool:
    """As against two batches, or two examples."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    inputs = isinstance(data[0], Mapping) or isinstance(data, tuple)
    return hasattr(data[0], "shape") or (inputs and not isinstance(data[1], tuple | Mapping))


def _some(count: int, most: int | None) -> list[int]:
    return torch.randperm(count)[:most].sort().values.tolist()


def _shorter_loader(loader: Any, most: int) -> DataLoader[Any] | None:
    """A loader of `most` of this one's examples. A subclass may do more than load, so it stays."""
    indexed = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
    batches = list(loader.batch_sampler or ()) if indexed else []
    every = [index for batch in batches for index in batch]
    if len(every) <= most:
        return None
    chosen = [every[i] for i in _some(len(every), most)]
    return DataLoader(loader.dataset, len(batches[0]), sampler=chosen, collate_fn=loader.collate_fn)


def _batches(stream: Iterable[Any], most: int | None = None) -> Iterator[tuple[str, Items]]:
    count = 0
    for number, each in enumerate(stream):
        batch = _batch(each, f"Batch {number}", single=None)
        yield f"Batch {number}", batch
        count += len(batch)
        if most is not None and count > most:
            return


def _batch(given: Any, place: str, single: bool | None) -> Items:
    """`single` says whether it lacks a batch axis. None leaves that to its label's shape."""
    x, y = inputs_and_labels(given)
    if y is None:
        raise InputError(f"{place} is a {type(given).__name__}, not inputs with labels. {_FORMS}")
    if single is None:
        single = not isinstance(y, list | tuple) and not getattr(y, "ndim", 0)
    try:
        pair = examples_in((_columns(x, single), _columns(y, single)), "given")
        if not all(isinstance(each, Tensor) for each in tree_leaves(pair)):
            raise InputError("It holds text. Give tensors, with each label as its class's number.")
        return items_of(pair, "given")
    except (TypeError, ValueError) as error:
        raise InputError(f"{place}: {error}") from None


def _columns(part: Any, single: bool) -> Any:
    """With a batch axis, on the CPU. A tuple of numbers is one column, and of arrays several."""
    if isinstance(part, Mapping):
        return {name: _columns(part[name], single) for name in sorted(part)}
    if isinstance(part, tuple) and all(getattr(each, "ndim", 0) for each in part):
        return tuple(_columns(each, single) for each in part)
    if isinstance(part, Tensor):
        return (part[None] if single else part).detach().cpu()
    return [part] if single else list(part) if isinstance(part, tuple) else part


def _shapes(batch: Items) -> str:
    columns = tree_leaves_with_path(batch.source[0])
    return ", ".join(f"{keystr(path)} {tuple(each.shape[1:])}".strip() for path, each in columns)


def _joined(batches: Iterable[tuple[str, Items]]) -> Items:
    kept: list[Any] = []
    size, first = 0, None
    for place, batch in batches:
        shapes = _shapes(batch)
        if shapes != (first := first or shapes):
            raise InputError(
                f"{place} has inputs of shape {shapes}, and the first of {first}. Resize or pad "
                "them all to one size."
            )
        size += sum(column.nbytes for column in tree_leaves(batch.source))
        if size > MAX_BYTES:
            raise InputError(f"The examples take over {MAX_BYTES >> 30} GB. Give fewer of them.")
        kept.append(batch.source)
    if not kept:
        raise InputError(f"The data holds no examples. {_FORMS}")
    return items_of(tree_map(lambda *parts: torch.cat(parts), *kept), "given")
