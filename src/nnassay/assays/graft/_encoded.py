"""A graft's texts in one model's tokens."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from nnassay._errors import InputError
from nnassay.assays.graft._config import GraftConfig
from nnassay.assays.graft._prompts import TaskPrompts, bank_texts
from nnassay.data import Item, Template
from nnassay.lm import Question, Source, Tokens

Text = tuple[Tokens, list[int]]
"""Token ids, and the positions to take states at."""


class EncodedTask:
    """One task's prompts, for one model."""

    def __init__(self, source: Source, prompts: TaskPrompts) -> None:
        self.source, self.prompts = source, prompts
        self._template = Template(prompts.config.template)

    @cached_property
    def select(self) -> list[Question]:
        return [self._question([item]) for item in self.prompts.split.select]

    @cached_property
    def test(self) -> list[Question]:
        return [self._question([item]) for item in self.prompts.split.test]

    @cached_property
    def few_shot_test(self) -> list[Question]:
        return [self._question(items) for items in self.prompts.for_test()]

    def for_vector(self, *, unrelated: bool = False) -> tuple[list[Text], list[Text]]:
        """The prompts with their examples, and their queries alone."""
        drawn = self.prompts.for_vector(unrelated=unrelated)
        few, zero = [self._text(items) for items in drawn], [self._text(i[-1:]) for i in drawn]
        if unrelated:
            # These examples are ours, so a short context gets fewer of them and no error.
            for i, items in enumerate(drawn):
                while len(few[i][0]) > self.source.context and len(items) > 1:
                    items = items[1:]
                    few[i] = self._text(items)
        return few, zero

    def check_context(self) -> None:
        """Raises if any prompt, with its answer, is longer than the model can take."""
        split = self.prompts.split
        questions = [*self.select, *self.few_shot_test]
        lengths = [(q.length, i) for q, i in zip(questions, split.select + split.test, strict=True)]
        texts, drawn = self.for_vector()[0], self.prompts.for_vector()
        lengths += [(len(ids), items[-1]) for (ids, _), items in zip(texts, drawn, strict=True)]
        longest, item = max(lengths, key=lambda each: each[0])
        if longest > self.source.context:
            raise InputError(
                f"In the task '{self.prompts.task.name}', the prompt for {item.input[:40]!r} is "
                f"too long: it takes {longest} tokens, and the context of {self.source.name} holds "
                f"{self.source.context}. Lower --shots, or shorten the pairs or the template."
            )

    def _text(self, items: Sequence[Item]) -> Text:
        return self.source.codec.pieces(self._template.parts(items))

    def _question(self, items: Sequence[Item]) -> Question:
        prompt = self._template.prompt(items)
        return Question.of(self.source.codec, prompt, items[-1].outputs, self._template.gap)


class EncodedBank:
    """The bank's texts for one model, each ending where the model's context does.

    Attributes:
        fits: For each row of the whole bank, whether this model has a state for it.
        tasks: For each row of the whole bank, its task's name; None for prose.
    """

    def __init__(self, source: Source, config: GraftConfig) -> None:
        self.texts: list[Text] = []
        self.tasks: list[str | None] = []
        fits = []
        for task, parts in bank_texts(config):
            ids, ends = source.codec.pieces(parts)
            inside = [end for end in ends if end < source.context]
            if inside:
                self.texts.append((ids[: inside[-1] + 1], inside))
            fits += [end < source.context for end in ends]
            self.tasks += [task] * len(ends)
        self.fits = np.array(fits)

    def rows_for(self, other: "EncodedBank", prompts: TaskPrompts) -> NDArray[np.bool_]:
        """Which of this model's rows the other model has too, and are free of the task."""
        kept = {None, *(task.name for task in prompts.bank)}
        free = np.array([task in kept for task in self.tasks])
        return (free & other.fits)[self.fits]
