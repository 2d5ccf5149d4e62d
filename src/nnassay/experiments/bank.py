"""The bank: task-free texts on which two language models' states pair up, row by row.

Maps between the models are fitted on those rows, so that they know nothing of the task.
"""

import re
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnassay._errors import InputError
from nnassay._seeds import derive_seed, digest
from nnassay.data import Template, bank_prose, bank_tasks
from nnassay.experiments.language import LanguageHolder
from nnassay.lm import LanguageModel, Source, Tokens, states_at
from nnassay.maps import AffineMap, Paired, States, fit_map
from nnassay.runs import Artifact, Output, cache
from nnassay.sites import float64_device

Text = tuple[Tokens, list[int]]
"""Token ids, and the positions to take states at."""

BankTexts = Sequence[tuple[str | None, list[str]]]
"""Each text's task, or None for prose, and the text, cut at each place where a state is taken."""

Layers = Callable[[int], States]
"""Gives a layer's rows."""

_PAIRS_A_PROMPT = 10


def bank_texts(template: str, seed: int) -> BankTexts:
    """Few-shot prompts with a row at each arrow, and then prose with a row at each word."""
    texts: list[tuple[str | None, list[str]]] = []
    for task in bank_tasks():
        rng = np.random.default_rng(derive_seed(seed, "bank", task.name))
        items = [task.items[i] for i in rng.permutation(len(task.items))]
        for start in range(0, len(items), _PAIRS_A_PROMPT):
            texts.append(
                (task.name, Template(template).parts(items[start : start + _PAIRS_A_PROMPT]))
            )
    return texts + [(None, re.findall(r"\W*\w+", paragraph)) for paragraph in bank_prose()]


class Bank:
    """The bank's texts in one model's tokens, each ending where the model's context does.

    Attributes:
        fits: For each row of the whole bank, whether this model has a state for it.
    """

    def __init__(self, source: Source, texts: BankTexts) -> None:
        self._texts: list[Text] = []
        self._tasks: list[str | None] = []
        fits = []
        for task, parts in texts:
            ids, ends = source.codec.pieces(parts)
            if inside := [end for end in ends if end < source.context]:
                self._texts.append((ids[: inside[-1] + 1], inside))
            fits += [end < source.context for end in ends]
            self._tasks += [task] * len(ends)
        self.fits = np.array(fits)

    def states(self, holder: LanguageHolder) -> Output:
        """A job's output, which `layers_in` reads. A named model's comes from the cache.

        A model in memory may have hooks or attributes that no hash covers, so it is always run.
        """

        def run() -> Output:
            return Output(arrays=as_rows(finite_states(holder.language, self._texts)))

        if holder.source.given is not None:
            return run()
        software = [version(name) for name in ("nnassay", "torch", "transformers")]
        kind = holder.language.device.type
        arithmetic = holder.dtype, kind, torch.is_autocast_enabled(kind)
        return cache.cached(digest(holder.hashes(), self._texts, software, arithmetic), run)

    def rows_shared_with(self, other: "Bank", without: Collection[str] = ()) -> NDArray[np.bool_]:
        """Which of this model's rows the other model has too, less those of the tasks named."""
        free = np.array([task not in without for task in self._tasks])
        return (free & other.fits)[self.fits]


class LayerMaps:
    """Fits a map from any of the donor's layers to any of the recipient's.

    Args:
        order: The recipient's row that each of the donor's is paired with, if not its own.
    """

    def __init__(self, donor: Layers, recipient: Layers, order: Tensor | None = None) -> None:
        self.donor, self.recipient, self._order = donor, recipient, order
        # The kinds of map come one after another, and share a pair's cross-covariance.
        self._paired = lru_cache(maxsize=1)(Paired)

    def fit(self, donor_layer: int, recipient_layer: int, kind: str) -> AffineMap:
        source, target = self.donor(donor_layer), self.recipient(recipient_layer)
        return fit_map(kind, self._paired(source, target, self._order))

    def shuffled(self, seed: int, rows: int) -> "LayerMaps":
        """The null that is fitted on mismatched rows, of which there are this many."""
        order = torch.randperm(rows, generator=torch.Generator().manual_seed(seed))
        return LayerMaps(self.donor, self.recipient, order)


def finite_states(model: LanguageModel, texts: Sequence[Text]) -> Tensor:
    """[layer, row, width]."""
    states = states_at(model, texts)
    if not all(layer.isfinite().all() for layer in states):
        raise InputError(
            f"{model.name} gives states that are not finite in {model.dtype}. Use float32 or "
            "bfloat16, and check the weights for NaN."
        )
    return states


def as_rows(states: Tensor) -> dict[str, NDArray[Any]]:
    """An array for each layer, so that one can be read without the rest."""
    return {f"rows {layer}": rows.numpy() for layer, rows in enumerate(states)}


def layers_in(
    artifact: Artifact,
    rows: Any = slice(None),
    *,
    kept: int | None = None,
    device: torch.device | str = "cpu",
) -> Layers:
    """Reads each layer when it is first needed, and holds the last `kept` of them.

    Args:
        device: The model's, on which maps are then solved.
    """

    def states(layer: int) -> States:
        return States(torch.from_numpy(artifact[f"rows {layer}"][rows]), float64_device(device))

    return lru_cache(kept)(states)
