"""Scores a model's greedy answers under many edits, within a memory budget."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from nnassay.lm._decoder import Decoder
from nnassay.lm._engine import Edit
from nnassay.lm._model import LanguageModel
from nnassay.lm._question import Question
from nnassay.lm._replies import Reply, replies
from nnassay.lm._screen import Screen

_MaybeEdit = TypeVar("_MaybeEdit", Edit, Edit | None)


class Scorer:
    """One model and a list of questions. No result depends on what was scored before it.

    Questions whose keys and values do not all fit in memory take turns, in groups.
    """

    def __init__(self, model: LanguageModel, questions: Sequence[Question], *, fast: bool) -> None:
        self._model, self._questions, self._fast = model, questions, fast
        longest = max(question.length for question in questions)
        kept = 2 * longest * model.depth * model.width * model.dtype.itemsize
        self._size = max(1, model.memory // kept) if fast else len(questions)
        self._decoders: dict[int, Decoder] = {}
        self._screen: Screen | None = None

    def screen(
        self, edits: Sequence[Edit], count: int | None = None
    ) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        """Exact matches on the first `count` questions, by the cheapest route.

        Returns:
            Two arrays of [edit, question]: whether the reply was right, and a score to break
            ties with, which is the log-probability of the answer's first piece on a shortlist.
        """
        count = min(count or len(self._questions), len(self._questions))
        parts = []
        for start in range(0, count, self._size):
            decoder = self._decoder(start)
            self._screen = self._screen or Screen(decoder)
            parts.append(self._screen(_from(start, edits), min(self._size, count - start)))
        right, lean = zip(*parts, strict=True)
        return np.hstack(right), np.hstack(lean)

    def replies(self, edits: Sequence[Edit | None], *, whole_words: bool) -> list[list[Reply]]:
        """Replies as [edit][question], through the full head.

        Args:
            whole_words: Whether a wrong reply goes on to the end of its word, or stops at the
                token that made it wrong.
        """
        found: list[list[Reply]] = [[] for _ in edits]
        for start in range(0, len(self._questions), self._size):
            flat = replies(self._decoder(start), _from(start, edits), whole_words=whole_words)
            for i, reply in enumerate(flat):
                found[i * len(edits) // len(flat)].append(reply)
        return found

    def _decoder(self, start: int) -> Decoder:
        if start not in self._decoders:
            self._decoders, self._screen = {}, None
            group = self._questions[start : start + self._size]
            self._decoders[start] = Decoder(self._model, group, fast=self._fast)
        return self._decoders[start]


def _from(start: int, edits: Sequence[_MaybeEdit]) -> list[_MaybeEdit]:
    """The edits as a group that begins at this question numbers its prompts."""
    return [replace(e, vector=e.vector[start:]) if e and e.vector.ndim == 2 else e for e in edits]
