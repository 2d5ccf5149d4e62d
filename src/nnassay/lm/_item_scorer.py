"""The one scorer of language-model items: pairs, choices, conversations, contrasts and texts."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial, wraps
from itertools import accumulate, islice
from numbers import Real
from typing import Any, Concatenate, Literal, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnassay._errors import InputError
from nnassay.data import TaskItem
from nnassay.lm._divergence import Divergences
from nnassay.lm._edit_sets import Case, Edit, Edits, EditSet
from nnassay.lm._exact_match import ExactMatch, Reply
from nnassay.lm._matching import contains, token_f1
from nnassay.lm._model import LanguageModel
from nnassay.lm._passes import Passes
from nnassay.lm._prompts import Answer, Encoded, Prompter, Prompting, where
from nnassay.lm._text import Question, Tokens, common_length
from nnassay.models import Scores

Match = Literal["exact", "contains", "f1"] | Callable[[Any, str], float]
Pool = Literal["mean", "last", "differing", "prompt"]

_MATCHES = {"contains": contains, "f1": token_f1}
_Arguments = ParamSpec("_Arguments")
_Found = TypeVar("_Found")


class _Trial(NamedTuple):
    """One item under one edit set."""

    number: int
    item: Encoded
    edits: Edits


def _runs_model(
    method: Callable[Concatenate["ItemScorer", _Arguments], _Found],
) -> Callable[Concatenate["ItemScorer", _Arguments], _Found]:
    @wraps(method)
    def run(self: "ItemScorer", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Found:
        with self.model.running():
            call = partial(method, self, *args, **kwargs)
            try:
                return self.model.within_memory(call, self._free)
            finally:
                self._passes.forget_edits()

    return run


class ItemScorer:
    """Scores items on one model, under any number of edit sets.

    It keeps the unedited model's keys, values and states from call to call, so a change to the
    model itself needs `changed` or `clear`. `indices` choose items, and are by default all.

    Args:
        items: Items as they were read, or pairs that are already in this model's tokens.
        match: How generated text is scored. `exact` is for pairs. `contains`, `f1` or a function
            of the item and its text replace the score of every kind of item.
        as_choice: Whether a pair that has a `wrong` answer is scored as a choice.
        per_length: Whether a choice's log-probability is divided by its length in characters.
        fast: False keeps to plain hooks.
        checked: Whether `preflight` has already allowed the fast path for such prompts.
        repeatable: Whether `scores` and `screen` must give the same bits whatever was scored
            before. All the items are then cached at once, and nothing else stays.
    """

    def __init__(
        self,
        model: LanguageModel,
        items: Sequence[TaskItem | Question],
        prompting: Prompting | None = None,
        *,
        match: Match = "exact",
        as_choice: bool = False,
        per_length: bool = False,
        max_new_tokens: int = 32,
        fast: bool = True,
        checked: bool = False,
        repeatable: bool = False,
    ) -> None:
        if not (callable(match) or match in ("exact", *_MATCHES)):
            raise InputError(
                f"The score cannot be {match!r}. Use exact, contains, f1, or a function of the "
                "item and the generated text."
            )
        if not len(items) or max_new_tokens < 1:
            raise InputError("Scoring needs at least one item, and max_new_tokens of 1 or more.")
        self.model, self.items = model, list(items)
        self._match, self._per_length, self._max_new_tokens = match, per_length, max_new_tokens
        prompter = Prompter(model.codec, model.context, prompting or Prompting())
        self._chat, self._repeatable = prompter.chat, repeatable
        self._encoded = [
            _as_pair(i) if isinstance(i, Question) else prompter.encode(i, as_choice=as_choice)
            for i in self.items
        ]
        lengths = [each.main.prompt + each.main.tokens for each in self._encoded]
        self._new_passes = partial(
            Passes, model, [min(lengths, key=len), max(lengths, key=len)], fast=fast
        )
        self.clear(checked=checked)

    def clear(self, *, checked: bool = False) -> None:
        """Forgets all that it has computed, and what its preflight found."""
        self._passes = self._new_passes(checked=checked)
        self._divergences = Divergences(self.model, self._passes)
        self._exact = ExactMatch(self.model, self._passes, self._questions)

    @contextmanager
    def changed(self) -> Iterator[None]:
        """For a block in which the model is changed. What was cached before is back afterwards."""
        before = self._passes, self._divergences, self._exact
        self.clear()
        try:
            yield
        finally:
            self._passes, self._divergences, self._exact = before

    @_runs_model
    def scores(
        self,
        edit_sets: Sequence[EditSet],
        indices: Sequence[int] | None = None,
        *,
        whole_words: bool = True,
    ) -> list[Scores]:
        """Each edit set's scores, which are NaN where the logits were.

        Args:
            whole_words: Whether a wrong reply to a pair goes on to the end of its word, or stops
                at the token that made it wrong. The scores are the same.
        """
        trials = self._trials(edit_sets, indices)
        self._rewind()
        exact = self._match == "exact"
        pairs = [t for t, trial in enumerate(trials) if exact and trial.item.kind == "pair"]
        asked = [(trials[t].number, trials[t].edits) for t in pairs]
        scored = dict(zip(pairs, self._exact.replies(asked, whole_words=whole_words), strict=True))
        rest = {t: trial for t, trial in enumerate(trials) if t not in scored}
        for (t, trial), own in zip(rest.items(), self._log_probs([*rest.values()]), strict=True):
            value, said = self._by_likelihood(trial.item, own) if exact else (math.nan, "")
            scored[t] = Reply(value, said, own)
        if not exact:
            texts = self._texts(trials, self._max_new_tokens, one_line=not callable(self._match))
            for t, (trial, text) in enumerate(zip(trials, texts, strict=True)):
                scored[t] = Reply(*self._by_text(trial, text), scored[t].log_probs)
        found = [
            Scores([], {"item": [], "said": [], "expected": []}, {"log-prob": []})
            for _ in edit_sets
        ]
        for t, trial in enumerate(trials):
            scores, (value, said, own) = found[t * len(found) // len(trials)], scored[t]
            scores.values.append(math.nan if any(map(math.isnan, own)) else value)
            scores.texts["item"].append(self.items[trial.number].name)
            scores.texts["said"].append(said)
            scores.texts["expected"].append(" | ".join(_right_texts(trial.item)))
            scores.others["log-prob"].append(_log_prob_of_right(trial.item, own))
        return found

    @_runs_model
    def screen(
        self, edits: Sequence[Edit], indices: Sequence[int] | None = None
    ) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        """Exact matches on pairs for a sweep of many vectors, mostly without the full output head.

        Returns:
            Two arrays of [edit, item]: whether the reply was right, and a score to break ties
            with, which is the log-probability of the answer's first piece on a shortlist.
        """
        trials = self._trials(edits, indices)
        if any(trial.item.kind != "pair" for trial in trials):
            raise InputError("Only pairs can be screened. Use scores for other kinds of item.")
        self._rewind(shortlist=True)
        correct, likelihoods = self._exact.screen([(t.number, t.edits) for t in trials])
        return correct.reshape(len(edits), -1), likelihoods.reshape(len(edits), -1)

    @_runs_model
    def log_probs(
        self, edit_sets: Sequence[EditSet], indices: Sequence[int] | None = None
    ) -> list[list[list[float]]]:
        """Summed log-probabilities, as [edit set][item][answer]."""
        return _split(self._log_probs(self._trials(edit_sets, indices)), len(edit_sets))

    @_runs_model
    def generate(
        self,
        edit_sets: Sequence[EditSet],
        indices: Sequence[int] | None = None,
        *,
        max_new_tokens: int | None = None,
    ) -> list[list[str]]:
        """Greedy continuations as [edit set][item]; empty where the logits were NaN."""
        trials = self._trials(edit_sets, indices, generating=True)
        texts = self._texts(trials, max_new_tokens or self._max_new_tokens)
        return _split([text or "" for text in texts], len(edit_sets))

    @_runs_model
    def kl(
        self,
        edit_sets: Sequence[EditSet],
        indices: Sequence[int] | None = None,
        *,
        reference: EditSet = None,
    ) -> NDArray[np.float64]:
        """KL(reference ‖ edited) in nats a token along each item's answer, as [edit set, item]."""
        cases = _split(_along(self._trials([reference, *edit_sets], indices)), len(edit_sets) + 1)
        return self._divergences.between(cases[0], cases[1:])

    @_runs_model
    def top_tokens(
        self, edit_set: EditSet = None, indices: Sequence[int] | None = None
    ) -> dict[str, NDArray[Any]]:
        """The likeliest tokens along each item's answer, for another model's `kl_from`."""
        trials = self._trials([edit_set], indices)
        return self._divergences.top_tokens(_along(trials)) | self._identity(trials)

    @_runs_model
    def kl_from(
        self,
        top_tokens: Mapping[str, NDArray[Any]],
        edit_set: EditSet = None,
        indices: Sequence[int] | None = None,
    ) -> NDArray[np.float64]:
        """KL(other ‖ this) in nats a token for each item, from the other model's `top_tokens`.

        All other tokens count as one, so this is a lower bound on the full divergence.
        """
        trials = self._trials([edit_set], indices)
        own = self._identity(trials)
        if not all(np.array_equal(own[name], top_tokens[name]) for name in own):
            raise InputError(
                f"{self.model.name} and the other model do not write these answers in the same "
                "tokens, so they have no divergence. It needs one tokenizer and one kind of prompt."
            )
        return self._divergences.from_top_tokens(top_tokens, _along(trials))

    @_runs_model
    def states(self, indices: Sequence[int] | None = None, *, pool: Pool = "mean") -> list[Tensor]:
        """Each item's unedited block outputs as [answer, layer, width], in float32 on the CPU.

        Args:
            pool: The `mean` over an answer's tokens, its `last` token, its first token that is
                `differing` from the item's other answers, or the last token of the `prompt`.
        """
        trials = self._trials([None], indices)
        cases, spans = [], []
        for _, item, edits in trials:
            same = min(common_length(item.main.tokens, each.tokens) for each in item.answers)
            for prompt, tokens, _ in item.answers:
                differing = min(same + 1, len(tokens))
                pools = {"mean": (1, len(tokens)), "last": (len(tokens),) * 2}
                pools |= {"differing": (differing,) * 2, "prompt": (0, 0)}
                if pool not in pools:
                    raise InputError(f"The pool cannot be {pool!r}. Use {', '.join(pools)}.")
                spans.append(pools[pool])
                cases.append(Case(prompt, tokens[: pools[pool][1]], edits))
        pooled = {i: s[:, spans[i][0] :].float().mean(dim=1) for i, s in self._passes.states(cases)}
        if not pooled:
            return []
        whole = torch.stack([pooled[i] for i in range(len(cases))]).cpu()
        return list(whole.split([len(trial.item.answers) for trial in trials]))

    @_runs_model
    def shown(self, index: int, edit_set: EditSet = None) -> list[list[dict[str, Any]]]:
        """The item as the model sees it: each answer's tokens, as `text`, `scored` and `edited`."""
        ((_, item, edits),) = self._trials([edit_set], [index])
        found = []
        for prompt, tokens, _ in item.answers:
            length = len(prompt + tokens)
            edited = {p for change in edits.changes for p in change.covered(len(prompt), length)}
            found.append(
                [
                    {"text": text, "scored": i >= len(prompt), "edited": i in edited}
                    for i, text in enumerate(self.model.codec.each_text(prompt + tokens))
                ]
            )
        return found

    def token_counts(self, indices: Sequence[int] | None = None) -> list[list[int]]:
        """How many tokens each answer has, as [item][answer]."""
        items = self._encoded if indices is None else [self._encoded[i] for i in indices]
        return [[len(answer.tokens) for answer in item.answers] for item in items]

    @property
    def notes(self) -> list[str]:
        """What a reader of the results should know."""
        name, unknown = self.model.name, self.model.codec.tokenizer.unk_token_id
        with self.model.running():
            obstacle = self._passes.known_obstacle
        notes = []
        if obstacle:
            notes.append(f"{name} ran on plain passes, and not on the fast path: {obstacle}.")
        if lost := sum(all(unknown in a.tokens for a in item.answers) for item in self._encoded):
            notes.append(f"The tokenizer of {name} cannot spell the answers of {lost} item(s).")
        return notes

    def _free(self) -> None:
        self._passes.clear()
        self._divergences.clear()

    def _trials(
        self,
        edit_sets: Sequence[EditSet],
        indices: Sequence[int] | None,
        *,
        generating: bool = False,
    ) -> list[_Trial]:
        """Edit set by edit set."""
        if isinstance(edit_sets, Mapping):
            raise InputError("Give a list of edit sets, even of one.")
        chosen = range(len(self.items)) if indices is None else [int(i) for i in indices]
        trials = []
        for given in edit_sets:
            read = self._passes.reader.for_items(given, chosen, len(self.items))
            for index, edits in zip(chosen, read, strict=True):
                item = self._encoded[index]
                if not isinstance(given, Edit) and any(each.listed for each in edits.changes):
                    prompt = len(item.prompt if generating else item.main.prompt)
                    length = self.model.context if generating else item.length
                    edits.check_positions(prompt, length, where(self.items[index]))
                trials.append(_Trial(index, item, edits))
        return trials

    def _log_probs(self, trials: Sequence[_Trial]) -> list[list[float]]:
        """[trial][answer]."""
        answers = [(answer, trial.edits) for trial in trials for answer in trial.item.answers]
        cases = [Case(answer.prompt, answer.tokens[:-1], edits) for answer, edits in answers]
        found = iter(self._passes.predict(cases, [answer.tokens for answer, _ in answers]))
        return [[each.log_prob for each in islice(found, len(t.item.answers))] for t in trials]

    @cached_property
    def _questions(self) -> dict[int, Question]:
        """The pairs, by their index."""
        return {
            i: item
            if isinstance(item, Question)
            else Question.from_tokens(
                self.model.codec, own.prompt, _right_texts(own), [a.tokens for a in own.answers]
            )
            for i, (item, own) in enumerate(zip(self.items, self._encoded, strict=True))
            if own.kind == "pair"
        }

    def _rewind(self, *, shortlist: bool = False) -> None:
        """Puts a repeatable scorer's cache in the state that each call starts from."""
        if not self._repeatable:
            return
        self._passes.hold(self._held)
        if shortlist:
            # Making it on first use runs the model too.
            _ = self._exact.shortlist
            self._passes.hold(self._held)

    @cached_property
    def _held(self) -> list[Case]:
        answers = [Case(each.main.prompt, each.main.tokens, Edits()) for each in self._encoded]
        return [*answers, *self._exact.echoes()]

    def _by_likelihood(self, item: Encoded, log_probs: list[float]) -> tuple[float, str]:
        if item.kind == "text":
            return log_probs[0] / len(item.main.tokens), ""
        if len(log_probs) == 1 and item.kind == "contrast":
            return log_probs[0] if item.right else -log_probs[0], ""
        if item.kind == "contrast":
            odds = log_probs[0] - log_probs[1]
            return odds, item.answers[0 if odds > 0 else 1].text
        sizes = [max(len(a.text), 1) if self._per_length else 1 for a in item.answers]
        # A tie goes to a wrong choice.
        best = max(range(len(sizes)), key=lambda i: (log_probs[i] / sizes[i], i not in item.right))
        return float(best in item.right), item.answers[best].text

    def _by_text(self, trial: _Trial, text: str | None) -> tuple[float, str]:
        if text is None:
            return math.nan, ""
        if not callable(self._match):
            answers = _right_texts(trial.item) or [trial.item.main.text]
            return _MATCHES[self._match](text, answers), text
        value = self._match(self.items[trial.number], text)
        if not isinstance(value, Real | np.bool_ | Tensor):
            raise InputError(
                f"The scoring function returned {value!r:.60} for {where(self.items[trial.number])}"
                ". Return one number, or True or False."
            )
        return float(value), text

    def _texts(
        self, trials: Sequence[_Trial], most: int, *, one_line: bool = False
    ) -> list[str | None]:
        """With `one_line`, a reply that is no chat turn ends with its line, as it has no end."""
        model, cases = self.model, [Case(t.item.prompt, (), t.edits) for t in trials]
        one_line = one_line and not self._chat

        def text(said: Tokens) -> str:
            return model.codec.text(said[:-1] if said and said[-1] in model.stops else said)

        def goes_on(i: int, said: Tokens) -> bool:
            if len(said) >= min(most, model.context - len(cases[i].prompt) + 1):
                return False
            ended = said and said[-1] in model.stops
            return not (ended or (one_line and "\n" in text(said).lstrip()))

        found = [s if s is None else text(s) for s in self._passes.generate(cases, goes_on, most)]
        return [t.strip().partition("\n")[0] if t and one_line else t for t in found]

    def _identity(self, trials: Sequence[_Trial]) -> dict[str, NDArray[Any]]:
        answers = [trial.item.main.tokens for trial in trials]
        return {
            "answer tokens": np.array([token for each in answers for token in each], np.int64),
            "answer ends": np.array([*accumulate(map(len, answers))], np.int64),
        }


def _as_pair(question: Question) -> Encoded:
    written = zip(question.spellings, question.answers, strict=False)
    answers = tuple(Answer(question.prompt, *each) for each in written)
    return Encoded("pair", question.prompt, answers, tuple(range(len(answers))))


def _along(trials: Sequence[_Trial]) -> list[Case]:
    """The cases whose positions predict each item's main answer."""
    return [Case(t.item.main.prompt, t.item.main.tokens[:-1], t.edits) for t in trials]


def _right_texts(item: Encoded) -> list[str]:
    return list(dict.fromkeys(item.answers[i].text for i in item.right))


def _log_prob_of_right(item: Encoded, log_probs: list[float]) -> float:
    """Pools the right answers, each once. A lone negative text has its own."""
    if len(item.right) <= 1:
        return log_probs[item.right[0] if item.right else 0]
    distinct = {item.answers[i].tokens: log_probs[i] for i in item.right or (0,)}
    with np.errstate(invalid="ignore"):
        return float(np.logaddexp.reduce(list(distinct.values())))


def _split(flat: list[_Found], parts: int) -> list[list[_Found]]:
    size = len(flat) // max(parts, 1)
    return [flat[k * size : (k + 1) * size] for k in range(parts)]
