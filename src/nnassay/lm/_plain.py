"""Plain hooks: the whole sequence through the whole model. Slow, and right for any causal LM."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nnassay.lm._engine import Row, changes
from nnassay.lm._model import LanguageModel
from nnassay.lm._text import Tokens


class PlainEngine:
    """The engine that the fast path is checked against, and falls back on."""

    def __init__(self, model: LanguageModel, prompts: Sequence[Tokens]) -> None:
        self._model, self._prompts = model, prompts

    def batch_size(self, draft_length: int) -> int:
        tokens = max(map(len, self._prompts)) + draft_length
        return self._model.batch_size(tokens, extra=8 * tokens * self._model.codec.vocabulary)

    def features(self, rows: Sequence[Row]) -> Tensor:
        model = self._model
        batch = torch.arange(len(rows))
        last = torch.tensor([len(self._prompts[row.prompt]) - 1 for row in rows])
        ids = model.pad([self._prompts[row.prompt] + row.draft for row in rows])
        with model.editing(changes(rows, last)):
            logits = model.plain_logits(ids)
        return logits[batch[:, None], last[:, None] + torch.arange(len(rows[0].draft) + 1)]

    def logits(self, features: Tensor, tokens: Tensor | None = None) -> Tensor:
        return (features if tokens is None else features[:, tokens]).float()
