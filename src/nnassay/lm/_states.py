"""Every layer's state at chosen positions."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from nnassay._errors import InputError
from nnassay.lm._model import LanguageModel
from nnassay.lm._text import Tokens

Texts = Sequence[tuple[Tokens, Sequence[int]]]
"""Token ids, each with the positions to take a row at."""


def states_at(model: LanguageModel, texts: Texts) -> Tensor:
    """Float32 states on the CPU, as [layer, row, width], with a row for each position given."""
    states = torch.empty(model.depth, sum(len(positions) for _, positions in texts), model.width)
    for batch, rows in batched(model, texts):
        taken = batch_states(model, [texts[i] for i in batch], use_cache=False)
        states[:, rows] = taken.float().cpu()
    return states


def batched(
    model: LanguageModel, texts: Texts, before: int = 0
) -> Iterator[tuple[list[int], list[int]]]:
    """Each batch's texts, and where its rows belong among those of all the texts.

    Args:
        before: The tokens that precede each text, whose keys and values take memory too.
    """
    starts = [0, *accumulate(len(positions) for _, positions in texts)]
    kept = 16 * before * model.depth * model.width
    for batch in model.batches([len(ids) for ids, _ in texts], extra=kept):
        yield batch, [row for i in batch for row in range(starts[i], starts[i + 1])]


def batch_states(model: LanguageModel, texts: Texts, **inputs: Any) -> Tensor:
    """[layer, row, width] from one forward pass."""
    sequences = [ids for ids, _ in texts]
    where = [(i, position) for i, (_, positions) in enumerate(texts) for position in positions]
    index = tuple(torch.tensor(where, dtype=torch.long).reshape(-1, 2).T)
    taken = torch.empty(
        model.depth, len(where), model.width, dtype=model.dtype, device=model.device
    )

    def keep(layer: int, hidden: Tensor) -> Tensor:
        if hidden.ndim != 3 or (len(hidden), hidden.shape[2]) != (len(sequences), model.width):
            raise InputError(
                f"The blocks of {model.name} put out {tuple(hidden.shape)}, and not one residual "
                "stream of [batch, token, width]. Use a model that has one."
            )
        taken[layer] = hidden[index]
        return hidden

    with model.editing({layer: partial(keep, layer) for layer in range(model.depth)}):
        model.run_blocks(model.depth - 1, input_ids=model.pad(sequences), **inputs)
    return taken
