"""Exact match on word pairs under thousands of vectors, each put at the prompt's last token."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from nnassay.lm._decoder import Decoder, Reply
from nnassay.lm._engines import Edit, Row
from nnassay.lm._matching import Status, agreed, useful_tokens
from nnassay.lm._model import LanguageModel
from nnassay.lm._text import Question, Tokens

_MaybeEdit = TypeVar("_MaybeEdit", Edit, Edit | None)

_RIVALS_A_PROMPT = 8
_COMMON_TOKENS = 512
_LOWEST = -1e9


class Scorer:
    """One model and a list of questions. No result depends on what was scored before it.

    Questions whose keys and values do not all fit in memory take turns, in groups.
    """

    def __init__(self, model: LanguageModel, questions: Sequence[Question], *, fast: bool) -> None:
        self._model, self._questions, self._fast = model, questions, fast
        longest = max(question.length for question in questions)
        self._bytes_a_question = 2 * longest * model.depth * model.width * model.dtype.itemsize
        self._decoders: dict[tuple[int, int], Decoder] = {}
        self._shortlist: _Shortlist | None = None

    def screen(
        self, edits: Sequence[Edit], count: int | None = None, start: int = 0
    ) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        """Exact matches on the questions from `start` up to `count`, by the cheapest route.

        Returns:
            Two arrays of [edit, question]: whether the reply was right, and a score to break
            ties with, which is the log-probability of the answer's first piece on a shortlist.
        """

        def run() -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
            parts = []
            for first, questions in self._groups(start, count):
                decoder = self._decoder(first)
                self._shortlist = self._shortlist or _Shortlist(decoder)
                parts.append(self._shortlist(_from(first, edits), questions))
                del decoder  # so that the next group has its memory
            correct, answer_log_prob = zip(*parts, strict=True)
            return np.hstack(correct), np.hstack(answer_log_prob)

        return self._model.within_memory(run, self._clear)

    def replies(
        self,
        edits: Sequence[Edit | None],
        *,
        whole_words: bool,
        start: int = 0,
        stop: int | None = None,
    ) -> list[list[Reply]]:
        """Replies as [edit][question], from question `start` up to `stop`, through the full head.

        Args:
            whole_words: Whether a wrong reply goes on to the end of its word, or stops at the
                token that made it wrong.
        """

        def run() -> list[list[Reply]]:
            found: list[list[Reply]] = [[] for _ in edits]
            for first, questions in self._groups(start, stop):
                own = _from(first, edits)
                flat = self._decoder(first).replies(own, questions, whole_words=whole_words)
                for i, reply in enumerate(flat):
                    found[i // len(questions)].append(reply)
            return found

        return self._model.within_memory(run, self._clear)

    @property
    def _size(self) -> int:
        fitting = max(1, self._model.memory // self._bytes_a_question)
        return fitting if self._fast else len(self._questions)

    def _groups(self, start: int, stop: int | None) -> Iterator[tuple[int, range]]:
        """Each group's first question, and the wanted ones as the group numbers them."""
        stop = min(stop or len(self._questions), len(self._questions))
        for first in range(start - start % self._size, stop, self._size):
            yield first, range(max(start - first, 0), min(self._size, stop - first))

    def _decoder(self, first: int) -> Decoder:
        key = first, self._size
        if key not in self._decoders:
            self._clear()
            group = self._questions[first : first + self._size]
            self._decoders[key] = Decoder(self._model, group, fast=self._fast)
        return self._decoders[key]

    def _clear(self) -> None:
        self._decoders, self._shortlist = {}, None


def _from(start: int, edits: Sequence[_MaybeEdit]) -> list[_MaybeEdit]:
    """The edits as a group that begins at this question numbers its prompts."""
    return [replace(e, vector=e.vector[start:]) if e and e.vector.ndim == 2 else e for e in edits]


class _Shortlist:
    """Exact matches for thousands of edits, mostly without the full output head.

    The shortlist holds every token that could lead toward an answer, and some rivals. When a
    token that leads nowhere comes first on it, the reply is wrong whatever the rest of the
    vocabulary scores. Only the replies that this does not rule out are decoded in full.
    """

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
        self, edits: Sequence[Edit], questions: range
    ) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        decoder, column = self._decoder, self._column
        rows = [Row(q, self._openings[q][0][:-1], edit) for edit, q in product(edits, questions)]
        answer_log_prob = np.empty(len(rows))
        said: list[Tokens] = [()] * len(rows)
        for batch, logits in decoder.logits(rows, self._tokens):
            guesses = self._tokens[logits.argmax(dim=2)].tolist()
            log_probs = logits.log_softmax(dim=2).cpu().numpy()
            for i, guess, scores in zip(batch, guesses, log_probs, strict=True):
                q, draft, _ = rows[i]
                best = max(scores[-1, column[opening[-1]]] for opening in self._openings[q])
                answer_log_prob[i] = best + sum(
                    scores[step, column[t]] for step, t in enumerate(draft)
                )
                said[i] = agreed(draft, guess)
        said = decoder.finish(rows, said, shortlist=self._tokens)
        alive = [i for i, row in enumerate(rows) if self._may_be_right(row.prompt, said[i])]
        finalists = [rows[i]._replace(draft=said[i]) for i in alive]
        right = np.zeros(len(rows), dtype=bool)
        for i, reply in zip(alive, decoder.finish(finalists, [()] * len(alive)), strict=True):
            right[i] = decoder.status(rows[i].prompt, reply) == Status.RIGHT
        answer_log_prob = np.nan_to_num(answer_log_prob, nan=_LOWEST, neginf=_LOWEST)
        return right.reshape(-1, len(questions)), answer_log_prob.reshape(-1, len(questions))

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
