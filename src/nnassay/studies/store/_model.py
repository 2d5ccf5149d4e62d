"""A small causal language model, with a key-value store in mid-stack and heads that drive it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nnassay._errors import InputError
from nnassay.studies.store._claims import StoreConfig, Variant
from nnassay.studies.store._texts import HEADS, NOTHING

_ATTENTION_HEADS = 4


class Prediction(NamedTuple):
    """The next word's logits, and the heads' scores where the model has heads."""

    logits: Tensor
    heads: Tensor | None


class StoreModel(nn.Module):
    """A transformer with tied embeddings and ALiBi.

    Half-way up, the heads drive the store, and `injection` gives what is added to the stream:
    the embedding of the word read, times the variant's strength.
    """

    def __init__(self, vocabulary: int, config: StoreConfig, variant: Variant) -> None:
        super().__init__()
        width, self.context = config.width, config.context
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        # Two layers alone did not learn to bind an object to its colour.
        self.recent = nn.Linear(2 * width, width, bias=False)
        self.blocks = nn.ModuleList(_Block(width) for _ in range(config.layers))
        self.norm = nn.LayerNorm(width)
        self.heads: nn.Module | None = None
        if variant.heads == "classifier":
            self.heads = ClassifierHeads(width, vocabulary)
        elif variant.heads == "pointer":
            self.heads = PointerHeads(width, vocabulary, config.context)
        self.injection = _Injection(variant.strength, variant.dropout)
        self._given: Tensor | None = None

    @contextmanager
    def given(self, operations: Tensor) -> Iterator[None]:
        """Drives the store by these operations, and not by the heads."""
        before, self._given = self._given, operations
        try:
            yield
        finally:
            self._given = before

    def forward(self, tokens: Tensor) -> Prediction:
        length = tokens.shape[1]
        if length > self.context:
            raise InputError(
                f"A story has {length} tokens, and the context holds {self.context}. "
                "Raise the setting context."
            )
        hidden = self.embedding(tokens)
        shifted = nn.functional.pad(hidden, (0, 0, 2, 0))
        hidden = hidden + self.recent(torch.cat([shifted[:, 1:-1], shifted[:, :-2]], dim=2))
        bias, scores = _alibi(length).to(hidden), None
        for layer, block in enumerate(self.blocks):
            if self.heads is not None and layer == len(self.blocks) // 2:
                scores = self.heads(hidden, tokens)
                operations = scores.argmax(dim=3) if self._given is None else self._given
                hidden = hidden + self.injection(read(operations), self.embedding)
            hidden = block(hidden, bias)
        return Prediction(self.norm(hidden) @ self.embedding.weight.T, scores)


class _Injection(nn.Module):
    """In training, a share `dropout` of the stories get nothing."""

    def __init__(self, strength: float, dropout: float) -> None:
        super().__init__()
        self.strength, self.dropout = strength, dropout

    def forward(self, words: Tensor, embedding: nn.Embedding) -> Tensor:
        kept = words != NOTHING
        if self.training and self.dropout:
            kept &= (torch.rand(len(words), 1) >= self.dropout).to(words.device)
        return self.strength * embedding(words) * kept[:, :, None]


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, hidden: Tensor, bias: Tensor) -> Tensor:
        parts = self.attend(hidden).unflatten(2, (3, _ATTENTION_HEADS, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=bias)
        hidden = hidden + self.project(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


def _alibi(length: int) -> Tensor:
    """[1, head, time, time]: a penalty that grows with distance, and bars the future."""
    back = torch.arange(length)[:, None] - torch.arange(length)
    slopes = 2 ** (-8 * torch.arange(1, _ATTENTION_HEADS + 1) / _ATTENTION_HEADS)
    return (-slopes[None, :, None, None] * back).masked_fill(back < 0, -torch.inf)


def read(operations: Tensor) -> Tensor:
    """The word that each position reads from the store, as [batch, time].

        read[t] = value[s], for the latest s < t with key[s] = wanted[t]

    Keys and values are words of the vocabulary. A write needs both, and a read that finds no write
    gives nothing.

    Args:
        operations: [batch, time, 3]: the key to write, the value to write and the key to read.
    """
    keys, values, wanted = operations.unbind(dim=2)
    times = torch.arange(keys.shape[1], device=keys.device)
    written = (keys != NOTHING) & (values != NOTHING)
    found = (wanted[:, :, None] == keys[:, None]) & written[:, None] & (times < times[:, None])
    latest = torch.where(found, times, -1).amax(dim=2)
    return values.gather(1, latest.clamp(min=0)).masked_fill(latest < 0, NOTHING)


class ClassifierHeads(nn.Module):
    """A linear classifier over the vocabulary for each head, as [batch, time, head, word].

    A word that is never a target in training has only ever been pushed down, so it is never given.
    """

    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.classes = nn.Linear(width, len(HEADS) * vocabulary)

    def forward(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        return self.classes(self.norm(hidden)).unflatten(2, (len(HEADS), -1))


class PointerHeads(nn.Module):
    """Heads that point at a token in the context, or at nothing.

        score[t, s] = query(h[t]) · key(h[s]) / √d + distance(h[t])[t - s],  for s ≤ t

    A word's probability is the attention on the positions that hold it, so no weight belongs to
    any one word.
    """

    _SIZE = 16

    def __init__(self, width: int, vocabulary: int, context: int) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.norm = nn.LayerNorm(width)
        self.sizes = [self._SIZE, self._SIZE, context, 1]
        self.parts = nn.Linear(width, len(HEADS) * sum(self.sizes))

    def forward(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        parts = self.parts(self.norm(hidden)).unflatten(2, (len(HEADS), -1)).transpose(1, 2)
        query, key, by_distance, nothing = parts.split(self.sizes, dim=3)
        times = torch.arange(tokens.shape[1], device=tokens.device)
        back = times[:, None] - times
        scores = query @ key.mT / self._SIZE**0.5
        scores = scores + by_distance.gather(3, back.clamp(min=0).expand_as(scores))
        weights = torch.cat([nothing, scores.masked_fill(back < 0, -torch.inf)], dim=3).softmax(3)
        words = nn.functional.pad(tokens, (1, 0), value=NOTHING)[:, None, None].expand_as(weights)
        chances = weights.new_zeros(*weights.shape[:3], self.vocabulary)
        chances = chances.scatter_add(3, words, weights)
        return (chances + torch.finfo(chances.dtype).tiny).log().transpose(1, 2)
