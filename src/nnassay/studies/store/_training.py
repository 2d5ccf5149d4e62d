"""Trains a model on next words, and its heads on what the store should do."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from nnassay.studies.store._model import StoreModel
from nnassay.studies.store._store import read
from nnassay.studies.store._world import HEADS, IDS, NOTHING, Text

_HEAD_WEIGHT = 0.5
# Most words of a generated story are random. At a weight of 1 their noise drowns the two answers,
# and a few hundred steps do not teach which colour is whose.
_ANSWER_WEIGHT = 20


def tensors(texts: Sequence[Text]) -> tuple[Tensor, Tensor]:
    """Padded tokens as [text, time], and the right operations as [text, time, head]."""
    tokens = np.full((len(texts), max(len(text.tokens) for text in texts)), NOTHING)
    operations = np.full((*tokens.shape, len(HEADS)), NOTHING)
    for i, text in enumerate(texts):
        tokens[i, : len(text.tokens)] = text.tokens
        for name, position in text.stated.items():
            operations[i, position, :2] = IDS[name], text.tokens[position]
            # A statement looks like a question up to here. Its read finds nothing.
            operations[i, position - 1, 2] = IDS[name]
        for name, position in text.asked.items():
            operations[i, position, 2] = IDS[name]
    return torch.from_numpy(tokens), torch.from_numpy(operations)


def train(model: StoreModel, batch: Callable[[], list[Text]], steps: int, rate: float) -> None:
    """AdamW, with the oracle's store. The rate falls to zero over the last quarter."""
    device = model.embedding.weight.device
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, 4 * (1 - step / steps))
    )
    model.train()
    for _ in range(steps):
        tokens, operations = (each.to(device) for each in tensors(batch()))
        loss = _loss(model, tokens, operations)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def _loss(model: StoreModel, tokens: Tensor, operations: Tensor) -> Tensor:
    with model.given(operations):
        logits, heads = model(tokens)
    real, answers = tokens != NOTHING, read(operations)[:, :-1] != NOTHING
    losses = cross_entropy(logits[:, :-1].mT, tokens[:, 1:], reduction="none")
    weights = real[:, 1:] + (_ANSWER_WEIGHT - 1) * answers
    loss = (weights * losses).sum() / real[:, 1:].sum()
    if heads is None:
        return loss
    mean = cross_entropy(heads[real].flatten(0, 1), operations[real].flatten())
    return loss + _HEAD_WEIGHT * len(HEADS) * mean
