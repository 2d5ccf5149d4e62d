"""Every layer's state at chosen positions."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from nnassay._errors import InputError
from nnassay.lm._model import LanguageModel
from nnassay.lm._text import Tokens


def states_at(model: LanguageModel, texts: Sequence[tuple[Tokens, Sequence[int]]]) -> Tensor:
    """Float32 states on the CPU, as [layer, row, width], with a row for each position given."""
    starts = [0, *accumulate(len(positions) for _, positions in texts)]
    states = torch.empty(model.depth, starts[-1], model.width)
    for batch in model.batches([len(ids) for ids, _ in texts]):
        rows = [row for i in batch for row in range(starts[i], starts[i + 1])]
        where = [(b, position) for b, i in enumerate(batch) for position in texts[i][1]]
        taken = batch_states(model, [texts[i][0] for i in batch], where, use_cache=False)
        states[:, rows] = taken.float().cpu()
    return states


def batch_states(
    model: LanguageModel,
    sequences: Sequence[Tokens],
    where: Sequence[tuple[int, int]],
    **inputs: Any,
) -> Tensor:
    """[layer, row, width] from one forward pass, with a row for each (sequence, position)."""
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
