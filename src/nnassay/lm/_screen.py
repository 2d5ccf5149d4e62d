"""Exact matches for thousands of edits, mostly without the full output head.

A shortlist holds every token that could lead toward an answer, and some rivals. When a token
that leads nowhere comes first on it, the reply is wrong whatever the rest of the vocabulary
scores. Only the replies that this does not rule out are decoded in full.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray

from nnassay.lm._decoder import Decoder, agreed
from nnassay.lm._engine import Edit, Row
from nnassay.lm._matching import Status, useful_tokens
from nnassay.lm._text import Tokens

_RIVALS_A_PROMPT = 8
_COMMON_TOKENS = 512
_LOWEST = -1e9


class Screen:
    """A shortlist for a decoder's questions. It is the same for every edit."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        questions, codec = decoder.questions, decoder.model.codec
        tokens = set(useful_tokens(codec.token_texts, (a for q in questions for a in q.answers)))
        tokens.update(t for q in questions for part in (q.prompt, *q.spellings) for t in part)
        # Vocabularies list frequent tokens early, and a broken state mostly says those.
        tokens.update(range(min(_COMMON_TOKENS, codec.vocabulary)))
        for _, logits in decoder.logits([Row(q, (), None) for q in range(len(questions))]):
            rivals = logits.topk(min(_RIVALS_A_PROMPT, logits.shape[2]), dim=2).indices
            tokens.update(rivals.flatten().tolist())
        self._tokens = torch.tensor(sorted(tokens), device=decoder.model.device)
        self._column = {token: place for place, token in enumerate(sorted(tokens))}
        self._openings = [self._openings_of(question.spellings) for question in questions]

    def __call__(
        self, edits: Sequence[Edit], count: int
    ) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        decoder, column = self._decoder, self._column
        rows = [Row(q, self._openings[q][0][:-1], edit) for edit, q in product(edits, range(count))]
        lean = np.empty(len(rows))
        said: list[Tokens] = [()] * len(rows)
        for batch, logits in decoder.logits(rows, self._tokens):
            guesses = self._tokens[logits.argmax(dim=2)].tolist()
            log_probs = logits.log_softmax(dim=2).cpu().numpy()
            for i, guess, scores in zip(batch, guesses, log_probs, strict=True):
                q, draft, _ = rows[i]
                best = max(scores[-1, column[opening[-1]]] for opening in self._openings[q])
                lean[i] = best + sum(scores[step, column[t]] for step, t in enumerate(draft))
                said[i] = agreed(draft, guess)
        said = decoder.finish(rows, said, shortlist=self._tokens)
        alive = [i for i, row in enumerate(rows) if self._may_be_right(row.prompt, said[i])]
        finalists = [rows[i]._replace(draft=said[i]) for i in alive]
        right = np.zeros(len(rows), dtype=bool)
        for i, reply in zip(alive, decoder.finish(finalists, [()] * len(alive)), strict=True):
            right[i] = decoder.status(rows[i].prompt, reply) == Status.RIGHT
        lean = np.nan_to_num(lean, nan=_LOWEST, neginf=_LOWEST)
        return right.reshape(-1, count), lean.reshape(-1, count)

    def _may_be_right(self, question: int, said: Tokens) -> bool:
        # Once an answer is spelled, almost any token may end it, and the shortlist proves nothing.
        statuses = (self._decoder.status(question, said[: end + 1]) for end in range(len(said)))
        return max(statuses) >= Status.SPELLED

    def _openings_of(self, spellings: Sequence[Tokens]) -> list[Tokens]:
        """Each answer up to its first token that is not blank, for the answers that start alike."""
        openings = [
            next((s[:n] for n in range(1, len(s)) if self._decoder.text(s[:n]).strip(" ")), s)
            for s in spellings
        ]
        return [opening for opening in openings if opening[:-1] == openings[0][:-1]]
