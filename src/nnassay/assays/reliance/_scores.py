"""What a metric and the heads return, checked and put as columns of rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import default_collate

from nnassay._errors import InputError
from nnassay.data.items import inputs_and_labels
from nnassay.models import as_array, item_scores, logits_in, output_of

_NOT_PAIRS = (
    "Without a metric, each stratum must be a tuple (inputs, labels), a dict that holds 'labels', "
    "or a list, Dataset or DataLoader of those. For other items, give metric(model, batch)."
)


@dataclass(frozen=True)
class Scores:
    """A batch's scores, one for each item.

    Attributes:
        texts: Any of the columns `item`, `said` and `expected`.
        others: Further metrics, which are stored and not judged.
    """

    values: list[float]
    texts: dict[str, list[str]] = field(default_factory=dict)
    others: dict[str, list[float]] = field(default_factory=dict)


def accuracy(model: nn.Module, batch: Any) -> Scores:
    """The default metric, for batches of inputs with labels."""
    if isinstance(batch, list) and all(isinstance(item, tuple | dict) for item in batch):
        batch = default_collate(batch)
    inputs, labels = inputs_and_labels(tree_map_only(np.ndarray, torch.as_tensor, batch))
    if labels is None or not any(isinstance(each, Tensor) for each in tree_leaves(inputs)):
        raise InputError(_NOT_PAIRS)
    logits, labels = logits_in(output_of(model, inputs)), torch.as_tensor(labels).cpu()
    if logits is None or logits.ndim != 2 or logits.shape[1] < 2 or labels.ndim != 1:
        raise InputError(
            "Without a metric, the model must give logits as [item, class], and each item must "
            "have one label. For anything else, give metric(model, batch)."
        )
    if strays := set(labels.tolist()) - set(range(logits.shape[1])):
        raise InputError(
            f"The label {min(strays)} is not one of the model's classes, 0 to "
            f"{logits.shape[1] - 1}. Number the classes from 0, or give metric(model, batch)."
        )
    return _matches(logits, labels.long(), len(labels), "The model")


def scores_of(returned: Any, count: int) -> Scores:
    """From a metric's scores, or from its pair of scores and what the model said."""
    if isinstance(returned, Scores):
        # The list [inputs, labels] is two items, and would pass for a batch of many.
        if len(returned.values) != count:
            raise InputError(_NOT_PAIRS)
        return returned
    paired = isinstance(returned, tuple) and len(returned) == 2 and as_array(returned[0]).ndim > 0
    values = item_scores(returned[0] if paired else returned, count)
    said = {"said": _texts(returned[1], count, "The metric")} if paired else {}
    return Scores(values, said)


def head_scores(returned: Any, count: int) -> dict[str, Scores]:
    """From each head's name to its outputs (or logits) and the right ones."""
    pairs = isinstance(returned, Mapping) and all(
        isinstance(pair, tuple | list) and len(pair) == 2 for pair in returned.values()
    )
    if not pairs or not returned:
        raise InputError(
            "The heads function must return a dictionary from each head's name to a pair: its "
            "outputs for the batch, and the right ones."
        )
    return {
        str(name): _matches(said, expected, count, f"The head '{name}'")
        for name, (said, expected) in returned.items()
    }


def _matches(said: Any, expected: Any, count: int, who: str) -> Scores:
    said, expected, broken = as_array(said), as_array(expected), np.zeros(count, dtype=bool)
    if said.ndim == 2 and said.dtype.kind == "f" and len(said) == count:
        said, broken = said.argmax(axis=1), np.isnan(said).any(axis=1)
    texts = {"said": _texts(said, count, who), "expected": _texts(expected, count, who)}
    if (said.dtype.kind in "biuf") != (expected.dtype.kind in "biuf"):
        raise InputError(
            f"{who} gave {texts['said'][0]!r} where {texts['expected'][0]!r} is right. Give both "
            "as class numbers, or both as names."
        )
    return Scores(np.where(broken, np.nan, said == expected).tolist(), texts)


def _texts(held: Any, count: int, who: str) -> list[str]:
    values = as_array(held)
    if values.shape != (count,):
        raise InputError(
            f"{who} gave outputs of shape {values.shape} for {count} items. Give one for each item."
        )
    return [str(value) for value in values.tolist()]
