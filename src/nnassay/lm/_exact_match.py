"""Exact match on pairs, by greedy decoding that goes only as far as it takes to decide.

Decoding is speculative. A case carries a draft (a right answer, where one fits), one pass gives
the model's own choice at each position of the draft, and the case goes on from the first
difference.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnassay.lm._edit_sets import Case, Edits
from nnassay.lm._matching import Matcher, Status, agreed, useful_tokens
from nnassay.lm._model import LanguageModel
from nnassay.lm._passes import Passes
from nnassay.lm._text import Question, Tokens

Asked = tuple[int, Edits]
"""A question, by its number, under some edits."""

_UNDECIDED = (Status.OPEN, Status.SPELLED)
_TOKENS_AFTER_AN_ANSWER = 4
_RIVALS_A_PROMPT = 8
_COMMON_TOKENS = 512
_ECHOED_TOKENS = 8
_LOWEST = -1e9


class Reply(NamedTuple):
    """`score` is NaN if the logits were, and `log_probs` has one for each of the item's answers."""

    score: float
    said: str
    log_probs: list[float]


class ExactMatch(Matcher):
    """Decodes replies to these questions. What a case has said is None once its logits are NaN."""

    def __init__(
        self, model: LanguageModel, passes: Passes, questions: Mapping[int, Question]
    ) -> None:
        super().__init__(model.codec, model.context, questions, model.stops)
        self._model, self._passes = model, passes

    def replies(self, asked: Sequence[Asked], *, whole_words: bool) -> list[Reply]:
        """With `whole_words`, a wrong reply goes on to the end of its word."""
        cases = [self._case(each, self.questions[each[0]].spellings[0]) for each in asked]
        short = [i for i, case in enumerate(cases) if self._passes.reruns_cheaply(case)]
        found: dict[int, Reply] = {}
        # A group's prompts stay in memory until all its replies are decided.
        for group in self._passes.groups([cases[i] for i in short], _TOKENS_AFTER_AN_ANSWER):
            own = [asked[short[k]] for k in group]
            log_probs, said = self._along_answers(own, past_the_end=False)
            said = self._finish(own, said, whole_words=whole_words)
            found.update(
                zip([short[k] for k in group], map(self._reply, own, said, log_probs), strict=True)
            )
        if rest := [i for i in range(len(asked)) if i not in found]:
            own = [asked[i] for i in rest]
            log_probs, said = self._along_answers(own, past_the_end=True)
            said = self._passes.generate(
                [self._case(each, tokens or ()) for each, tokens in zip(own, said, strict=True)],
                lambda k, tokens: self.goes_on(own[k][0], tokens, _UNDECIDED, whole_words),
                _TOKENS_AFTER_AN_ANSWER,
            )
            found.update(zip(rest, map(self._reply, own, said, log_probs), strict=True))
        return [found[i] for i in range(len(asked))]

    def screen(self, asked: Sequence[Asked]) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        """Whether each reply is right, and how likely the answer's first piece is on the shortlist.

        When a token that leads nowhere comes first on the shortlist, the reply is wrong whatever
        the rest of the vocabulary scores. Only the other replies go through the full head.
        """
        correct, likelihoods = np.zeros(len(asked), dtype=bool), np.empty(len(asked))
        cases = [self._case(each, self.questions[each[0]].spellings[0]) for each in asked]
        for group in self._passes.groups(cases, _TOKENS_AFTER_AN_ANSWER):
            own = [asked[i] for i in group]
            log_probs, said = self._along_answers(own, on_shortlist=True)
            likelihoods[group] = [max(each) for each in log_probs]
            said = self._finish(own, said, on_shortlist=True)
            alive = {k: s for k, s in enumerate(said) if s and self._may_be_right(own[k][0], s)}
            finalists = [own[k] for k in alive]
            said = self._finish(finalists, [()] * len(alive), drafts=list(alive.values()))
            for k, tokens in zip(alive, said, strict=True):
                correct[group[k]] = self.status(own[k][0], tokens or ()) == Status.RIGHT
        return correct, np.nan_to_num(likelihoods, nan=_LOWEST, neginf=_LOWEST)

    def echoes(self) -> Iterator[Case]:
        """Each prompt followed by those of its last tokens that begin an answer, as a stem does.

        A model that has not grasped the task mostly says these, and they leave the reply open.
        """
        for number, question in self.questions.items():
            for token in dict.fromkeys(question.prompt[-_ECHOED_TOKENS:]):
                if self.goes_on(number, (token,), _UNDECIDED, False):
                    yield Case(question.prompt, (token,), Edits())

    @cached_property
    def shortlist(self) -> Tensor:
        """Every token that could lead toward an answer, and some rivals, in ascending order."""
        questions, codec = self.questions.values(), self._model.codec
        tokens = set(useful_tokens(codec.token_texts, (a for q in questions for a in q.answers)))
        tokens.update(t for q in questions for part in (q.prompt, *q.spellings) for t in part)
        # Vocabularies list frequent tokens early, and a broken state mostly says those.
        tokens.update(range(min(_COMMON_TOKENS, codec.vocabulary)))
        unedited = Edits()
        for _, log_probs in self._passes.log_probs(
            [Case(q.prompt, (), unedited) for q in questions]
        ):
            rivals = log_probs.topk(min(_RIVALS_A_PROMPT, log_probs.shape[1]), dim=1).indices
            tokens.update(rivals.flatten().tolist())
        return torch.tensor(sorted(tokens))

    @cached_property
    def _openings(self) -> dict[int, list[Tokens]]:
        """Each answer up to its first token that is not blank, for the answers that start alike."""
        found = {}
        for number, question in self.questions.items():
            openings = [
                next((s[:n] for n in range(1, len(s)) if self.text(s[:n]).strip(" ")), s)
                for s in question.spellings
            ]
            found[number] = [each for each in openings if each[:-1] == openings[0][:-1]]
        return found

    def _along_answers(
        self, asked: Sequence[Asked], *, past_the_end: bool = False, on_shortlist: bool = False
    ) -> tuple[list[list[float]], list[Tokens | None]]:
        """The right answers' log-probabilities, and what is said until it leaves them all.

        Args:
            past_the_end: Whether to see what follows an answer, which may save a costly pass.
            on_shortlist: Whether to take only the answers' openings, and the shortlist's tokens.
        """
        cases, answers, counts = list[Case](), list[Tokens](), list[int]()
        for number, edits in asked:
            own = self._openings[number] if on_shortlist else self.questions[number].spellings
            whole = past_the_end and edits.route != "alone"
            cases += [self._case((number, edits), each if whole else each[:-1]) for each in own]
            answers += own
            counts.append(len(own))
        among = self.shortlist if on_shortlist else None
        found = zip(cases, self._passes.predict(cases, answers, among), strict=True)
        log_probs: list[list[float]] = []
        said: list[Tokens | None] = []
        for (_, edits), count in zip(asked, counts, strict=True):
            parts = list(islice(found, count))
            log_probs.append([prediction.log_prob for _, prediction in parts])
            # A function that sees whole sequences may not be causal, so no draft is trusted.
            known = [agreed(c.more, p.guesses) for c, p in parts if edits.route != "alone"]
            said.append(_sound(max(known, key=len, default=())))
        return log_probs, said

    def _finish(
        self,
        asked: Sequence[Asked],
        said: Sequence[Tokens | None],
        *,
        drafts: Sequence[Tokens] = (),
        whole_words: bool = False,
        on_shortlist: bool = False,
    ) -> list[Tokens | None]:
        """Carries on from what each case is known to have said, until it is decided.

        Args:
            drafts: What to try first, for cases that have said nothing yet.
            on_shortlist: Choose among its tokens alone, and stop once an answer is spelled.
        """
        found = list(said)
        undecided = _UNDECIDED[:1] if on_shortlist else _UNDECIDED
        going = dict(enumerate(said))
        while open_ones := {
            i: tokens
            for i, tokens in going.items()
            if tokens is not None and self.goes_on(asked[i][0], tokens, undecided, whole_words)
        }:
            cases = []
            for i, tokens in open_ones.items():
                start = tokens or drafts[i]
                spellings = self.questions[asked[i][0]].spellings
                draft = next((each for each in spellings if each[: len(start)] == start), start)
                draft = max(tokens, draft[:-1], key=len) if on_shortlist else draft
                cases.append(self._case(asked[i], draft))
            # What was said stays said, though rounding may differ between batches.
            known = [len(tokens) for tokens in open_ones.values()]
            guesses = self._passes.guesses(cases, known, self.shortlist if on_shortlist else None)
            going = {}
            for (i, tokens), case, new in zip(open_ones.items(), cases, guesses, strict=True):
                found[i] = going[i] = _sound(agreed(case.more, [*tokens, *new]))
        return found

    def _case(self, asked: Asked, more: Tokens) -> Case:
        return Case(self.questions[asked[0]].prompt, more, asked[1])

    def _may_be_right(self, question: int, said: Tokens) -> bool:
        # Once an answer is spelled, almost any token may end it, and the shortlist proves nothing.
        statuses = (self.status(question, said[: end + 1]) for end in range(len(said)))
        return max(statuses) >= Status.SPELLED

    def _reply(self, asked: Asked, said: Tokens | None, log_probs: list[float]) -> Reply:
        if said is None:
            return Reply(np.nan, "", log_probs)
        return Reply(float(self.status(asked[0], said) == Status.RIGHT), self.text(said), log_probs)


def _sound(said: Tokens) -> Tokens | None:
    """None for a reply that ends in NaN logits, whose likeliest token is given as -1."""
    return None if said and said[-1] < 0 else said
