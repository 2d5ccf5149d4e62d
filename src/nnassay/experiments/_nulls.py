"""What `Arm.randomized` and `Arm.shuffled` do to fitted tensors and to labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.data import Choice, Contrast, Item, TaskItem
from nnassay.data.items import LABEL_KEYS


def randomized(tensors: Mapping[Any, Tensor], seed: int) -> dict[Any, Tensor]:
    """Random tensors with the same norms. They are drawn on the CPU, alike for any device."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "randomized"))
    drawn = {}
    for key, tensor in tensors.items():
        if (tensor.is_floating_point() or tensor.is_complex()) and not _is_mask(tensor):
            own = torch.atleast_1d(tensor.cpu()).to(
                torch.promote_types(tensor.dtype, torch.float32)
            )
            noise = torch.randn(own.shape, generator=generator, dtype=own.dtype)
            lengths = (each.norm(dim=-1, keepdim=True) for each in (own, noise))
            new = noise * next(lengths) / next(lengths).clamp(min=1e-30)
        else:
            new = tensor.cpu().flatten()[torch.randperm(tensor.numel(), generator=generator)]
        drawn[key] = new.reshape(tensor.shape).to(tensor)
    return drawn


def _is_mask(tensor: Tensor) -> bool:
    ones = int((tensor == 1).sum())
    return 0 < ones == int(tensor.count_nonzero()) < tensor.numel()


def with_permuted_labels(batch: Any, seed: int) -> Any:
    """The same batch, in the same form, with each item's label moved to a random item."""
    rng = np.random.default_rng(derive_seed(seed, "shuffled"))
    if isinstance(batch, list) and isinstance(batch[0], TaskItem):
        return _texts(batch, rng)
    if isinstance(batch, list) and all(isinstance(each, tuple | Mapping) for each in batch):
        labels = _permuted([each[_label_key(each)] for each in batch], rng)
        return list(map(_relabelled, batch, labels))
    return _relabelled(batch, _permuted(batch[_label_key(batch)], rng))


def _label_key(held: Any) -> Any:
    # A list is what a collate_fn made of tuples only if its parts are columns.
    stacked = isinstance(held, list) and isinstance(held[0], Tensor | Mapping)
    if (stacked or isinstance(held, tuple)) and len(held) > 1:
        return -1
    for key in LABEL_KEYS if isinstance(held, Mapping | pd.DataFrame) else ():
        if key in held:
            return key
    raise InputError(
        "The items have no labels to shuffle. Give them as (inputs, labels), or with the key "
        "'labels'; or leave the shuffled null out."
    )


def _relabelled(held: Any, labels: Any) -> Any:
    if isinstance(held, pd.DataFrame):
        return held.assign(**{_label_key(held): labels})
    if isinstance(held, Mapping):
        return {**held, _label_key(held): labels}
    parts = (*held[:-1], labels)
    return type(held)(*parts) if hasattr(held, "_fields") else type(held)(parts)


def _permuted(labels: Any, rng: np.random.Generator) -> Any:
    order = rng.permutation(len(labels)).tolist()
    if isinstance(labels, pd.Series):
        return labels.iloc[order].set_axis(labels.index)
    return labels[order] if isinstance(labels, Tensor | np.ndarray) else [labels[i] for i in order]


def _texts(items: Sequence[Any], rng: np.random.Generator) -> list[Any]:
    if isinstance(items[0], Item):
        answers = _permuted([(item.outputs, item.wrong) for item in items], rng)
        return [replace(i, outputs=o, wrong=w) for i, (o, w) in zip(items, answers, strict=True)]
    if isinstance(items[0], Choice):
        return [replace(item, answer=int(rng.integers(len(item.choices)))) for item in items]
    if not isinstance(items[0], Contrast):
        raise InputError(
            f"{items[0].plural.capitalize()} have no labels. Leave the shuffled null out."
        )
    # Exactly half of each kind, since with a coin for each a part of the true direction survives.
    kinds = [(item.positive is None, item.negative is None, item.letter) for item in items]
    swapped: set[int] = set()
    for kind in dict.fromkeys(kinds):
        own = [i for i, each in enumerate(kinds) if each == kind]
        swapped.update(rng.permutation(own)[: (len(own) + rng.integers(2)) // 2].tolist())
    return [
        replace(item, positive=item.negative, negative=item.positive) if i in swapped else item
        for i, item in enumerate(items)
    ]
