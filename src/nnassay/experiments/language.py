"""Language models in the engine: their holder, and their items on the fast path."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from nnassay.data import Choice, Item, Task
from nnassay.data.items import Items
from nnassay.experiments._case import Trial
from nnassay.experiments._design import ExperimentConfig
from nnassay.experiments._scoring import Edits, ModuleCase, default_metric, noted
from nnassay.lm import (
    ItemScorer,
    LanguageModel,
    ModelSource,
    Prompting,
    Source,
    check_items,
    source_of,
)
from nnassay.models import Holder, Scores, is_language_model

_BATCH_BYTES = 512 << 20


class LanguageHolder(Holder):
    """A causal language model. One that was named loads its weights when they are first needed.

    Args:
        memory: About how many bytes one batch may take.
    """

    def __init__(self, role: str, source: Source, memory: int = _BATCH_BYTES) -> None:
        super().__init__(role, source.given)
        self.source, self._memory = source, memory
        self._hashes: dict[str, str] = {}

    @classmethod
    def named(
        cls,
        given: ModelSource,
        role: str,
        device: str | None,
        dtype: str | None,
        memory: int = _BATCH_BYTES,
    ) -> "LanguageHolder":
        return cls(role, source_of(given, role, device, dtype), memory)

    @property
    def language(self) -> LanguageModel:
        return self._load(lambda: self.source.load(self._memory))

    @property
    def module(self) -> nn.Module:
        return self.language.outer

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def device(self) -> str:
        return self.source.device

    @property
    def dtype(self) -> str:
        return self.source.dtype

    def hashes(self) -> dict[str, str]:
        if self.source.given is not None:
            return self.source.hashes(self.language)
        self._hashes = self._hashes or self.source.hashes(self.language)
        return self._hashes

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), self.language.running():
            yield


class LanguageCase(ModuleCase):
    """Text items, each scored as its kind asks. Edits share the passes that they can.

    Args:
        scoring: Keywords for `ItemScorer`.
    """

    holder: LanguageHolder

    def __init__(
        self,
        holder: LanguageHolder,
        metric: str,
        prompting: Prompting,
        scoring: Mapping[str, Any],
        **options: Any,
    ) -> None:
        super().__init__(holder, default_metric, metric, **options)
        self.prompting, self._scoring = prompting, scoring

    def scorer(self, items: Items) -> ItemScorer:
        """For the whole source of these items, whose `indices` are then the scorer's too."""
        key = ("scorer", id(items.source), self.prompting, *self._scoring.items())
        make = partial(ItemScorer, self.holder.language, items.source, self.prompting)
        return self.holder.kept(key, partial(make, fast=self.fast, **self._scoring))

    def under_edits(self, edited: Mapping[Trial, Edits], items: Items, split: str) -> list[Scores]:
        sets = [
            {site: noted(trial)(change) for site, change in edits.items()} or None
            for trial, edits in edited.items()
        ]
        self.seed_batch(items)
        found = self.scorer(items).scores(sets, items.indices.tolist(), whole_words=split == "test")
        return [_named_by_the_items(each) for each in found]

    def can_score(self, model: Any) -> bool:
        if isinstance(model, str):
            return "{input}" in model
        return isinstance(model, nn.Module) or is_language_model(model)

    def as_it_is(self, trial: Trial, model: Any, items: Items) -> Scores:
        """`model` may also be a template, for the same model under another prompt."""
        self.seed_batch(items)
        if model is self.model:
            with (scorer := self.scorer(items)).changed():
                return _named_by_the_items(scorer.scores([None], items.indices.tolist())[0])
        language, prompting = self.holder.language, self.prompting
        if isinstance(model, str):
            prompting = Prompting.of(prompting.model_dump() | {"template": model})
        else:
            given = (model, self.holder.source.tokenizer) if isinstance(model, nn.Module) else model
            language = LanguageHolder.named(given, f"model of {trial}", None, None).language
        scorer = ItemScorer(language, items.read(), prompting, fast=self.fast, **self._scoring)
        return _named_by_the_items(scorer.scores([None])[0])

    def prompts(self, items: Items) -> list[dict[str, str]]:
        answers = self.scorer(items).shown(int(items.indices[0]))
        marked = (
            "".join(f"⟦{t['text']}⟧" if t["scored"] else t["text"] for t in a) for a in answers
        )
        return [{"item": items.names[0], "text, with the scored tokens marked": m} for m in marked]


def language_case(
    holder: Any, tasks: Sequence[Task], match: str | None, config: ExperimentConfig, **options: Any
) -> LanguageCase:
    """For an experiment on these tasks. An item past the model's window is refused at once."""
    prompting = Prompting.from_arguments(config.model_dump())
    for task in tasks:
        check_items(holder.source, task.items, prompting)
    rates = all(task.kind in (Item, Choice) for task in tasks)
    name = match or ("accuracy" if rates else "score")
    return LanguageCase(holder, name, prompting, {"match": match or "exact"}, **options)


def _named_by_the_items(scores: Scores) -> Scores:
    return replace(scores, texts={k: each for k, each in scores.texts.items() if k != "item"})
