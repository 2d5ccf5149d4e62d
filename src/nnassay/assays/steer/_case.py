"""A language model under steering vectors: their strengths, and what they do to it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnassay._errors import InputError
from nnassay.assays.steer import _design as names
from nnassay.assays.steer._design import SIGNS, SteerConfig
from nnassay.assays.steer._items import Inputs, letter_of
from nnassay.data import Choice, Item, Text
from nnassay.data.items import Items, items_of
from nnassay.evidence import Arm
from nnassay.experiments.budget import Scaled, to_budget
from nnassay.experiments.engine import Case, Scored, Strata, Trial
from nnassay.experiments.language import LanguageHolder
from nnassay.lm import Codec, EditSet, ItemScorer, LanguageModel, Prompting
from nnassay.lm.judges import Judge, has_collapsed
from nnassay.models import Scores
from nnassay.runs import Job, Needs, Output
from nnassay.sites import Site

POSITIONS = {"all": slice(1, None), "response": slice(-1, None)}
"""The first token's state is many times longer than the others', and is never edited."""

FITTED = "fitted"
"""Under this name a job needs every arm's vectors, as [draw, layer, width]."""

# A search only ranks layers, so it sets strengths on a part of the neutral text, and roughly.
_ROUGH_SHARE, _ROUGH_TOLERANCE, _TOLERANCE = 3 / 8, 0.4, 0.1
_FIRST_SHARE_OF_NORM = 0.25
_OUT_OF_REACH = 1.0
_TOKENS_A_TEXT = 16


class Steering(NamedTuple):
    """A unit vector at one block's output: added `strength` times, or that share projected out."""

    layer: int
    unit: Tensor
    strength: float
    ablate: bool = False

    def edits(self, model: LanguageModel, positions: str) -> EditSet:
        site = Site(model.sites[self.layer], positions=POSITIONS[positions])
        return {site: partial(_without if self.ablate else _with, self.unit, self.strength)}


Steerings = Sequence[Steering | None]
"""None stands for no vector."""


class SteeredModel(Case):
    """Scores a trial by the change in the log-odds of each item's positive response.

    Attributes:
        layers: Those that are searched.
        tuning: The neutral texts that strengths are set on.
        held_out: The neutral texts that harm is measured on.
    """

    metric = names.GAIN

    def __init__(
        self,
        holder: LanguageHolder,
        inputs: Inputs,
        config: SteerConfig,
        layers: Sequence[int],
        judge: Judge | None,
    ) -> None:
        self.holder, self.inputs, self.config = holder, inputs, config
        self.layers, self.judge, self.columns = layers, judge, {}
        self.lead = config.directions[0]
        self.prompting = Prompting.from_arguments(config.model_dump())
        tuning, held_out = _neutral_texts(
            holder.source.codec, inputs.neutral, config.neutral_tokens
        )
        neutral = items_of(tuning + held_out, "neutral text")
        self.tuning, self.held_out = neutral[: len(tuning)], neutral[len(tuning) :]
        self._rough: dict[tuple[int | None, int], Scaled] = {}

    @property
    def instructed(self) -> Prompting:
        """With the instruction of the arm `prompt`."""
        system = "\n\n".join(filter(None, (self.config.system, self.config.prompt)))
        return self.prompting.model_copy(update={"system": system})

    @contextmanager
    def running(self, job: Job, needs: Needs) -> Iterator[None]:
        self._rough = {}
        with self.holder.running():
            yield

    def scorer(self, items: Items, prompting: Prompting | None = None) -> ItemScorer:
        """For the whole source of these items, whose `indices` are then the scorer's too."""
        prompting = prompting or self.prompting
        return self.holder.kept(
            ("scorer", id(items.source), prompting),
            lambda: ItemScorer(
                self.holder.language, items.source, prompting, as_choice=True, fast=self.config.fast
            ),
        )

    # The search over layers

    def trials(self, arm: Arm, job: Job, needs: Needs) -> list[Trial]:
        held = needs[FITTED].arrays
        return [replace(each, read_fitted=lambda: held) for each in super().trials(arm, job, needs)]

    def steering(self, trial: Trial, strength: float, direction: str) -> Steering:
        """The trial's vector at its layer, pointing `toward` the behaviour or `away`."""
        layer = trial.setting["layer"]
        vector = trial.fitted[trial.arm.name][trial.draw or 0, self.layers.index(layer)]
        unit = torch.nn.functional.normalize(torch.tensor(vector), dim=0, eps=1e-30)
        return Steering(layer, SIGNS[direction] * unit, strength, self.config.ablate)

    def budget(self, trial: Trial) -> float:
        return float(trial.fitted["budgets"][self.layers.index(trial.setting["layer"])])

    def score(self, trials: Sequence[Trial], items: Items, split: str) -> list[Scores]:
        """A vector that no strength brings to the budget has no score, and so ranks last."""
        self._scale_roughly([t for t in trials if _key(t) not in self._rough])
        rough = [self._rough[_key(trial)] for trial in trials]
        steerings = [
            self.steering(trial, each.strength, self.lead)
            for trial, each in zip(trials, rough, strict=True)
        ]
        gains = self.gains({self.lead: steerings}, items)[self.lead]
        return [
            Scores(found.values if abs(each.miss) < _OUT_OF_REACH else [math.nan] * len(items))
            for found, each in zip(gains, rough, strict=True)
        ]

    def record(self, scored: Scored, strata: Strata, split: str, job: Job, needs: Needs) -> Output:
        return Output(facts={"strengths": [self._rough[_key(t)].strength for t in scored]})

    def _scale_roughly(self, trials: Sequence[Trial]) -> None:
        """At each layer, the first draw's strength is where the others start."""
        texts = self.tuning[: math.ceil(_ROUGH_SHARE * len(self.tuning))]
        for group in ([t for t in trials if not t.draw], [t for t in trials if t.draw]):
            steerings = [self.steering(t, self._first_strength(t), self.lead) for t in group]
            budgets = [self.budget(trial) for trial in group]
            found = self.scaled(steerings, budgets, texts, _ROUGH_TOLERANCE)
            for trial, (strength, miss) in zip(group, found, strict=True):
                # So near the budget, harm goes as the strength's square.
                step = math.exp(-miss / 2) if abs(miss) <= _ROUGH_TOLERANCE else 1
                self._rough[_key(trial)] = Scaled(strength * step, miss)

    def _first_strength(self, trial: Trial) -> float:
        layer = trial.setting["layer"]
        if (first := self._rough.get((0, layer))) and abs(first.miss) < _OUT_OF_REACH:
            return first.strength
        norm = float(trial.fitted["norms"][self.layers.index(layer)])
        return 1.0 if self.config.ablate or not norm > 0 else _FIRST_SHARE_OF_NORM * norm

    # Measures

    def scaled(
        self,
        steerings: Sequence[Steering],
        budgets: Sequence[float],
        texts: Items | None = None,
        tolerance: float = _TOLERANCE,
    ) -> list[Scaled]:
        """The strength at which each does its budget's harm, starting from its own."""

        def harm(indices: list[int], strengths: list[float]) -> NDArray[np.float64]:
            pairs = zip(indices, strengths, strict=True)
            tried = [steerings[i]._replace(strength=strength) for i, strength in pairs]
            return self.harm(tried, texts or self.tuning).mean(axis=1)

        return to_budget(harm, [each.strength for each in steerings], budgets, tolerance)

    def harm(self, steerings: Steerings, texts: Items) -> NDArray[np.float64]:
        """[vector, text]: the KL divergence from the untouched model, for each edited token."""
        scorer, indices = self.scorer(texts, Prompting(chat=False)), texts.indices.tolist()
        tokens = np.array(scorer.token_counts(indices))[:, 0]
        return scorer.kl(self.edits(steerings, texts), indices) * tokens / np.maximum(tokens - 1, 1)

    def gains(
        self, steerings: Mapping[str, Steerings], items: Items, prompting: Prompting | None = None
    ) -> dict[str, list[Scores]]:
        """How far each item's log-odds moved in each direction, from the untouched model's.

        The directions share a call, so that prompts too long to stay cached are computed once.
        """
        indices = items.indices.tolist()
        edits = self.edits([each for own in steerings.values() for each in own], items)
        if prompting is None:
            plain, *steered = self.scorer(items).scores([None, *edits], indices)
        else:
            (plain,) = self.scorer(items).scores([None], indices)
            steered = self.scorer(items, prompting).scores(edits, indices)
        letters = {"letter": [*map(letter_of, items.read())]} if self.inputs.lettered else {}

        def moved(scores: Scores, direction: str) -> Scores:
            gain = SIGNS[direction] * (np.array(scores.values) - plain.values)
            others = {
                names.LOG_ODDS: scores.values,
                names.WRONG_WAY: np.heaviside(-gain, 0).tolist(),
            }
            return Scores(gain.tolist(), letters, others)

        found = iter(steered)
        return {way: [moved(next(found), way) for _ in own] for way, own in steerings.items()}

    def texts(
        self, steerings: Steerings, items: Items, direction: str, prompting: Prompting | None = None
    ) -> list[Scores]:
        """What each generates, and whether that has collapsed. If so it shows nothing."""
        said = self.scorer(items, prompting).generate(
            self.edits(steerings, items),
            items.indices.tolist(),
            max_new_tokens=self.config.max_new_tokens,
        )
        return [self.judged(own, direction) for own in said]

    def judged(self, said: list[str], direction: str) -> Scores:
        """Whether each text has collapsed, and with a judge whether it follows the direction."""
        tokens = (self.holder.source.codec.encode(text.strip()) for text in said)
        collapsed = np.array([*map(has_collapsed, tokens)], dtype=float)
        scores = Scores(collapsed.tolist(), {"said": said})
        if self.judge:
            shown = np.array(self.judge(said))
            wanted = shown if direction == "toward" else 1 - shown
            scores.others[names.SHOWS] = (wanted * (1 - collapsed)).tolist()
        return scores

    def kept(self, steerings: Steerings, items: Items) -> list[Scores]:
        """The scores of a task that must not be harmed."""
        scorer = self.scorer(items)
        found = scorer.scores(self.edits(steerings, items), items.indices.tolist())
        scorer.clear()
        return [Scores(each.values, {"said": each.texts["said"]}) for each in found]

    def edits(self, steerings: Steerings, items: Items) -> list[EditSet]:
        """A bare text has no prompt for a response to follow, so all of it is edited."""
        bare = any(isinstance(each, Text) or not _prompt_of(each) for each in items.source)
        positions = "all" if bare else self.inputs.positions
        return [each.edits(self.holder.language, positions) if each else None for each in steerings]

    def rows_of(
        self, metric: str, trials: Sequence[Trial], found: Sequence[Scores], items: Items, **at: Any
    ) -> list[dict[str, Any]]:
        """Evidence for scores whose values are those of `metric`."""
        return [
            row | {"metric": metric} if row["metric"] == self.metric else row
            for trial, scores in zip(trials, found, strict=True)
            for row in self.rows(trial, scores, items, split="test", **at)
        ]


def metric_of(items: Items) -> str:
    """What the score of a task that must not be harmed is called."""
    return "accuracy" if isinstance(items.source[0], Item | Choice) else "score"


def _prompt_of(item: Any) -> str:
    side = getattr(item, "positive", None) or getattr(item, "negative", None)
    return side.prompt if side else item.question


def _key(trial: Trial) -> tuple[int | None, int]:
    return trial.draw, trial.setting["layer"]


def _with(unit: Tensor, strength: float, states: Tensor) -> Tensor:
    return states + (strength * unit).to(states)


def _without(unit: Tensor, share: float, states: Tensor) -> Tensor:
    unit = unit.to(states)
    return states - share * (states * unit).sum(dim=-1, keepdim=True) * unit


def _neutral_texts(
    codec: Codec, texts: Sequence[str], tokens: int
) -> tuple[list[Text], list[Text]]:
    """The starts of some texts to set strengths on, and of as many others to measure harm on."""
    count = min(max(tokens // _TOKENS_A_TEXT, 2), len(texts) // 2)
    starts = [codec.encode(text)[: math.ceil(tokens / count)] for text in texts[: 2 * count]]
    if min(map(len, starts)) < 2:
        raise InputError("A neutral text has a single token. Give sentences or paragraphs.")
    cut = [Text(codec.text(each)) for each in starts]
    return cut[::2], cut[1::2]
