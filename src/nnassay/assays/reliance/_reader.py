"""One language model as a metric: exact match of its greedy answers."""

import math
from collections.abc import Iterator, Sequence

from torch import nn

from nnassay._errors import InputError
from nnassay.assays.reliance._config import LanguageConfig
from nnassay.assays.reliance._restore import evaluating
from nnassay.assays.reliance._scores import Scores
from nnassay.assays.reliance._tasks import Asked, Prompts
from nnassay.data import Template
from nnassay.lm import Question, Scorer, Source, preflight

_PREFLIGHT_TOKENS = 128


class Reader:
    """The arms of one model share its tokenized prompts.

    Attributes:
        obstacle: Why the model runs on plain passes; None on the fast path.
    """

    def __init__(self, source: Source, prompts: Prompts, config: LanguageConfig) -> None:
        self.source, self._prompts = source, prompts
        gap = Template(config.template).gap
        self.questions = {
            asked: Question.of(source.codec, asked.prompt, asked.outputs, gap)
            for stratum in prompts.strata.values()
            for asked in stratum
        }
        self._check_context(source.context)
        self.model = source.load(config.batch_mb << 20)
        self.obstacle: str | None = None if config.fast else "it was switched off"

    def __call__(self, _: nn.Module, batch: Sequence[Asked]) -> Scores:
        questions = [self.questions[asked] for asked in batch]
        with self.model.running():
            scorer = Scorer(self.model, questions, fast=self.obstacle is None)
            replies = scorer.replies([None], whole_words=True)[0]
        return Scores(
            # A model whose logits are NaN has not given a wrong answer: it has given none.
            [math.nan if math.isnan(each.log_prob) else float(each.right) for each in replies],
            {
                "item": [asked.input for asked in batch],
                "expected": [" | ".join(asked.outputs) for asked in batch],
                "said": [each.said for each in replies],
            },
            {"log-prob": [each.log_prob for each in replies]},
        )

    def wrap(self, outer: nn.Module) -> None:
        """Runs the model through its wrapper, where the wrapper does a part of the work."""
        self.model.outer = outer
        adapter = getattr(outer, "active_peft_config", None)
        added = getattr(adapter, "num_virtual_tokens", None) or 0
        self.model.context -= added
        self._check_context(self.model.context)
        if added or getattr(adapter, "alora_invocation_tokens", None):
            self.obstacle = "this kind of adapter works on the whole sequence"

    def choose_path(self) -> None:
        """Keeps to the fast path only if its logits are those of plain passes."""
        if self.obstacle:
            return
        by_length = sorted(self.questions.values(), key=lambda question: len(question.prompt))
        room = min(_PREFLIGHT_TOKENS, self.model.context - 2)
        prompts = [question.prompt[:room] for question in (by_length[0], by_length[-1])]
        draft = (by_length[0].spellings[0] * 2)[:2]
        with evaluating(self.model.outer), self.model.running():
            self.obstacle = preflight(self.model, prompts, draft).obstacle

    def notes(self) -> Iterator[str]:
        name, unknown = self.source.name, self.source.tokenizer.unk_token_id
        if self.obstacle:
            yield f"{name} ran on plain passes, and not on the fast path: {self.obstacle}."
        for stratum, items in self._prompts.strata.items():
            spellings = (self.questions[asked].spellings for asked in items)
            if lost := sum(all(unknown in tokens for tokens in each) for each in spellings):
                yield (
                    f"The tokenizer of {name} cannot spell {lost} of the answers of {stratum}, "
                    "which therefore count as wrong."
                )

    def samples(self) -> Iterator[dict[str, str]]:
        """Each stratum's first item, as the model sees it."""
        for stratum, items in self._prompts.strata.items():
            question, names = self.questions[items[0]], self.source.codec.names
            yield {
                "model": self.source.name,
                "stratum": stratum,
                "tokens": " ".join(names(question.prompt)),
                "answer": " ".join(names(question.spellings[0])),
            }

    def _check_context(self, context: int) -> None:
        asked, longest = max(self.questions.items(), key=lambda each: each[1].length)
        if longest.length > context:
            raise InputError(
                f"The prompt for {asked.input[:40]!r} is too long: it takes {longest.length} "
                f"tokens, and the context of {self.source.name} holds {context}. Lower --shots, or "
                "shorten the pair or the template."
            )
