"""Greedy decoding of many rows, only as far as it takes to know whether each is right.

Decoding is speculative. A row carries a draft (a right answer, where one fits), one pass gives
the model's own choice at each position of the draft, and the row goes on from the first
difference.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from torch import Tensor

from nnassay.lm._engine import Engine, Row
from nnassay.lm._fast import TOKENS_A_PASS, FastEngine
from nnassay.lm._matching import Status, has_ended, status
from nnassay.lm._model import LanguageModel
from nnassay.lm._plain import PlainEngine
from nnassay.lm._question import Question
from nnassay.lm._text import Tokens

_TOKENS_TO_END_A_WORD = 3


class Decoder:
    """An engine for some questions, and what is known of each continuation of them."""

    def __init__(self, model: LanguageModel, questions: Sequence[Question], *, fast: bool) -> None:
        self.model, self.questions = model, questions
        prompts = [question.prompt for question in questions]
        self._engine: Engine = (
            FastEngine(model, prompts, [question.spellings[0] for question in questions])
            if fast
            else PlainEngine(model, prompts)
        )
        self._texts: dict[Tokens, str] = {}
        self._statuses: dict[tuple[int, Tokens], Status] = {}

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
            i for i in going if self._goes_on(rows[i].prompt, said[i], undecided, whole_words)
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

    def status(self, question: int, said: Tokens) -> Status:
        """The first token that makes a reply right or wrong decides it."""
        if (question, said) not in self._statuses:
            found = self.status(question, said[:-1]) if said else Status.OPEN
            if found in (Status.OPEN, Status.SPELLED):
                asked = self.questions[question]
                found = status(self.text(said), asked.answers)
                # A bare space starts a number, unless the tokenizer writes an answer with one.
                if len(said) == 1 and not self.text(said).strip(" "):
                    spaced = any(tokens[0] == said[0] for tokens in asked.spellings)
                    found = found if spaced else Status.WRONG
            self._statuses[question, said] = found
        return self._statuses[question, said]

    def text(self, said: Tokens) -> str:
        if said not in self._texts:
            self._texts[said] = self.model.codec.text(said)
        return self._texts[said]

    def _goes_on(
        self, question: int, said: Tokens, undecided: Sequence[Status], whole_words: bool
    ) -> bool:
        asked = self.questions[question]
        # Every token of a right reply, but for a few blanks, adds a byte of the answer.
        longest = max(len(answer.encode()) for answer in asked.answers) + 4
        if len(said) > min(longest, self.model.context - len(asked.prompt)):
            return False
        found = self.status(question, said)
        if found != Status.WRONG or not whole_words:
            return found in undecided
        recently_open = self.status(question, said[:-_TOKENS_TO_END_A_WORD]) != Status.WRONG
        return recently_open and not has_ended(self.text(said))


def agreed(draft: Tokens, guess: Sequence[int]) -> Tokens:
    """The model's choices, for as long as the draft fed it its own words."""
    end = next((i for i, token in enumerate(draft) if token != guess[i]), len(draft))
    return tuple(guess[: end + 1])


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
