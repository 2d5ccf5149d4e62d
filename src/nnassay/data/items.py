"""The user's items, in whatever container they came."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch.utils import data

from nnassay._errors import InputError, first_line

_LABEL_KEYS = ("labels", "label")


@dataclass(frozen=True)
class Indexed:
    """A `Dataset`, or a `DataLoader`'s, from which an assay chooses the items itself.

    Attributes:
        name: What messages call it, as in "the target items".
    """

    name: str
    dataset: Any
    collate: Callable[[Any], Any]

    @classmethod
    def of(cls, given: Any, name: str) -> Self:
        if not isinstance(given, data.DataLoader):
            return cls(name, given, data.default_collate)
        plain = isinstance(given.sampler, data.SequentialSampler | data.RandomSampler)
        if not plain or given.batch_size is None:
            raise InputError(
                f"The {name} DataLoader draws its own items, and the assay must choose them by "
                "index. Give a Dataset with a length, or a Subset of it."
            )
        return cls(name, given.dataset, given.collate_fn)

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, indices: Iterable[Any]) -> Any:
        items = [self.dataset[int(i)] for i in indices]
        try:
            return self.collate(items)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"The {self.name} items do not stack into a batch: {first_line(error)}. Make them "
                "tensors of one shape, or give a DataLoader whose collate_fn does."
            ) from None


def inputs_and_labels(batch: Any) -> tuple[Any, Any]:
    """The labels are a dict's `labels`, or a tuple's last part. None if there are none."""
    inputs, labels = batch, None
    if isinstance(batch, Mapping):
        inputs = {key: part for key, part in batch.items() if key not in _LABEL_KEYS}
        labels = next((batch[key] for key in _LABEL_KEYS if key in batch), None)
    elif isinstance(batch, tuple | list):
        *parts, labels = batch if len(batch) > 1 else (*batch, None)
        inputs = parts[0] if len(parts) == 1 else tuple(parts)
    return dict(inputs) if isinstance(inputs, Mapping) else inputs, labels
