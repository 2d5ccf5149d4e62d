"""Greedy decoding of many rows, only as far as it takes to know whether each is right.

Decoding is speculative. A row carries a draft (a right answer, where one fits), one pass gives
the model's own choice at each position of the draft, and the row goes on from the first
difference.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from nnassay.lm._engines import Edit, Engine, FastEngine, PlainEngine, Row
from nnassay.lm._matching import Matcher, Status, agreed
from nnassay.lm._model import TOKENS_A_PASS, LanguageModel
from nnassay.lm._text import Question, Tokens


@dataclass(frozen=True)
class Reply:
    """`log_prob` is summed over an answer's tokens, and pools all right answers."""

    right: bool
    log_prob: float
    said: str


class Decoder(Matcher):
    """An engine for some questions, and what is known of each continuation of them."""

    def __init__(self, model: LanguageModel, questions: Sequence[Question], *, fast: bool) -> None:
        super().__init__(model.codec, model.context, questions)
        self.model = model
        prompts = [question.prompt for question in questions]
        self._engine: Engine = (
            FastEngine(model, prompts, [question.spellings[0] for question in questions])
            if fast
            else PlainEngine(model, prompts)
        )

    def logits(
        self, rows: Sequence[Row], tokens: Tensor | None = None
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Batches of row indices, with their logits as [row, 1 + draft length, token]."""
        alike = defaultdict(list)
        for i, kind in enumerate(_kinds(rows)):
            alike[kind].append(i)
        vocabulary = self.model.codec.vocabulary if tokens is None else len(tokens)
        for (_, length), members in alike.items():
            at_once = max(1, self.model.memory // (16 * vocabulary * (length + 1)))
            for batch in _even_batches(members, min(at_once, self._engine.batch_size(length))):
                features = self._engine.features([rows[i] for i in batch])
                logits = self._engine.logits(features.flatten(0, 1), tokens)
                yield batch, logits.unflatten(0, features.shape[:2])

    def replies(
        self, edits: Sequence[Edit | None], questions: range, *, whole_words: bool
    ) -> list[Reply]:
        """Each edit's reply to each of these questions, edit by edit, through the full head."""
        cases = [Row(q, (), edit) for edit, q in product(edits, questions)]
        # Answers that differ only in their last token share a row.
        endings = defaultdict(list)
        for c, case in enumerate(cases):
            for tokens in self.questions[case.prompt].spellings:
                endings[c, tokens[:-1]].append(tokens[-1])
        keys = list(endings)
        log_probs = np.full(len(cases), -np.inf)
        said: list[Tokens] = [()] * len(cases)
        for batch, logits in self.logits([cases[c]._replace(draft=draft) for c, draft in keys]):
            for i, guess in zip(batch, logits.argmax(dim=2).tolist(), strict=True):
                c, draft = keys[i]
                said[c] = max(said[c], agreed(draft, guess), key=len)
            answers = [(k, i, end) for k, i in enumerate(batch) for end in endings[keys[i]]]
            rows = torch.tensor([[k] for k, _, _ in answers])
            ids = torch.tensor([(*keys[i][1], end) for _, i, end in answers])
            picked = logits[rows, torch.arange(ids.shape[1]), ids]
            sums = (picked - logits.logsumexp(dim=2)[rows[:, 0]]).sum(dim=1)
            with np.errstate(invalid="ignore"):
                np.logaddexp.at(log_probs, [keys[i][0] for _, i, _ in answers], sums.tolist())
        said = self.finish(cases, said, whole_words=whole_words)
        return [
            Reply(self.status(case.prompt, tokens) == Status.RIGHT, log_prob, self.text(tokens))
            for case, tokens, log_prob in zip(cases, said, log_probs.tolist(), strict=True)
        ]

    def finish(
        self,
        rows: Sequence[Row],
        said: Sequence[Tokens],
        *,
        whole_words: bool = False,
        shortlist: Tensor | None = None,
    ) -> list[Tokens]:
        """Carries on from what each row is known to have said, until it is decided.

        Args:
            rows: With a draft to try first, for a row that has said nothing yet.
            whole_words: Whether a wrong reply goes on to the end of its word.
            shortlist: Choose among these tokens alone, and stop once an answer is spelled.
        """
        said = list(said)
        undecided = (Status.OPEN, Status.SPELLED) if shortlist is None else (Status.OPEN,)
        going = list(range(len(rows)))
        while going := [
            i for i in going if self.goes_on(rows[i].prompt, said[i], undecided, whole_words)
        ]:
            current = []
            for i in going:
                draft = self._draft(rows[i].prompt, said[i] or rows[i].draft)
                if shortlist is not None:
                    draft = max(said[i], draft[:-1], key=len)
                current.append(rows[i]._replace(draft=draft))
            for batch, logits in self.logits(self._evened(current), shortlist):
                best = logits.argmax(dim=2)
                guesses = (best if shortlist is None else shortlist[best]).tolist()
                for k, guess in zip(batch, guesses, strict=True):
                    # Rounding may differ between batches, and what was said stays said.
                    before = said[going[k]]
                    said[going[k]] = agreed(current[k].draft, [*before, *guess[len(before) :]])
        return said

    def _evened(self, rows: Sequence[Row]) -> list[Row]:
        """Pads a few short drafts to a longer length, where that is cheaper than another pass."""
        kinds = _kinds(rows)
        counts = Counter(kinds)
        lengths: dict[tuple[int, int], int] = {}
        longer = (-2, 0)
        for layer, length in sorted(counts, reverse=True):
            if longer[0] != layer or (longer[1] - length) * counts[layer, length] > TOKENS_A_PASS:
                longer = layer, length
            lengths[layer, length] = longer[1]
        padded = []
        for row, kind in zip(rows, kinds, strict=True):
            room = self.model.context - len(self.questions[row.prompt].prompt)
            padding = (self.model.codec.start,) * (min(lengths[kind], room) - len(row.draft))
            padded.append(row._replace(draft=row.draft + padding))
        return padded

    def _draft(self, question: int, said: Tokens) -> Tokens:
        """What was said, continued by an answer that starts that way if there is one."""
        spellings = self.questions[question].spellings
        return next((tokens for tokens in spellings if tokens[: len(said)] == said), said)


def _kinds(rows: Sequence[Row]) -> list[tuple[int, int]]:
    """Rows of one kind share a pass: those of one layer, or of all the layers that have few."""
    layers = [row.edit.layer if row.edit else -1 for row in rows]
    counts = Counter(layers)
    return [
        (layer if counts[layer] > TOKENS_A_PASS // 2 else -1, len(row.draft))
        for layer, row in zip(layers, rows, strict=True)
    ]


def _even_batches(members: list[int], most: int) -> Iterator[list[int]]:
    size = math.ceil(len(members) / math.ceil(len(members) / most))
    return (members[start : start + size] for start in range(0, len(members), size))
