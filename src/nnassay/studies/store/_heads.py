"""The heads that drive the store. Each kind gives scores as [batch, time, head, word]."""

import torch
from torch import Tensor, nn

from nnassay.studies.store._world import HEADS, NOTHING


class ClassifierHeads(nn.Module):
    """A linear classifier over the vocabulary for each head.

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
