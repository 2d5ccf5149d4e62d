"""The equal search: every draw of every arm goes through the same rounds on the select split."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nnassay.experiments._case import Case, Setting, Strata, Trial
from nnassay.models import Scores

WHOLE_GRID = 16
"""A grid of at most this many settings is scored on every item."""

_FEWEST_ITEMS = 16
_FEWEST_SURVIVORS = 3
_MOST_REPLAYED = 64


@dataclass(frozen=True)
class Round:
    """Ranks the settings that are left, and keeps the best.

    Attributes:
        step: Its name in the evidence.
        items: How many of the select items it ranks on; None for all.
        expand: Gives the settings to try in place of each one that the last round kept.
    """

    step: str
    items: int | None
    survivors: int
    expand: Callable[[Setting], Iterable[Setting]] | None = None


@dataclass(frozen=True)
class Search:
    """Settings and rounds, on the first of the strata.

    Attributes:
        floors: For each further stratum, the scores that a setting must keep up on average, item
            by item. One that falls below them ranks behind all that do not.
    """

    settings: Sequence[Setting]
    rounds: Sequence[Round]
    strata: Strata
    floors: Mapping[str, Sequence[float]] = field(default_factory=dict)

    def thinned(self) -> "Search":
        """Its first round, on settings from across the grid."""
        count = len(self.settings)
        picks = np.linspace(0, count - 1, min(count, _MOST_REPLAYED)).round().astype(int)
        return replace(self, settings=[self.settings[i] for i in picks], rounds=self.rounds[:1])


def halving(settings: int, items: int) -> list[Round]:
    """Successive halving: each round keeps half of the settings, and doubles the items."""
    halvings = 0
    while (
        settings > WHOLE_GRID
        and items >> (halvings + 1) >= _FEWEST_ITEMS
        and settings >> (halvings + 1) >= _FEWEST_SURVIVORS
    ):
        halvings += 1
    return [
        Round(
            f"round-{done + 1}",
            items >> (halvings - done),
            1 if done == halvings else math.ceil(settings / 2 ** (done + 1)),
        )
        for done in range(halvings + 1)
    ]


@dataclass
class Candidate:
    """A trial with its scores so far, which later rounds add to."""

    trial: Trial
    scores: dict[str, Scores] = field(default_factory=dict)


def run_search(
    case: Case, trials: Sequence[Trial], search: Search
) -> tuple[list[list[Candidate]], list[dict[str, Any]]]:
    """Each draw's surviving candidates from the best down, and a row for every score used."""
    known: list[dict[tuple[Any, ...], Candidate]] = [{} for _ in trials]
    left = [list(search.settings) for _ in trials]
    rows: list[dict[str, Any]] = []
    for stage in search.rounds:
        if stage.expand:
            left = [[new for old in own for new in stage.expand(old)] for own in left]
        for trial, own, settings in zip(trials, known, left, strict=True):
            for setting in settings:
                if _key(setting) not in own:
                    own[_key(setting)] = Candidate(case.at(trial, setting))
        running = [[own[_key(s)] for s in each] for own, each in zip(known, left, strict=True)]
        strata = _prefixes(search.strata, stage.items)
        everyone = [candidate for own in running for candidate in own]
        _score_missing(case, everyone, strata, search.strata)
        for candidate in everyone:
            rows += _rows(case, candidate, strata, stage.step)
        ranked = [
            sorted(own, key=lambda each: _rank(each, strata, search.floors))[: stage.survivors]
            for own in running
        ]
        left = [[candidate.trial.columns for candidate in own] for own in ranked]
    return ranked, rows


def _shortfall(
    candidate: Candidate, strata: Strata, floors: Mapping[str, Sequence[float]]
) -> float:
    """How far it falls below the floor in the stratum that it harms most; 0 if in none."""
    gaps = [
        _mean(floors[name], len(items)) - _mean(candidate.scores[name].values, len(items))
        for name, items in strata.items()
        if name in floors
    ]
    return max([0.0, *(math.inf if math.isnan(gap) else round(gap, 9) for gap in gaps)])


def _key(setting: Setting) -> tuple[Any, ...]:
    return tuple(setting.items())


def _prefixes(strata: Strata, count: int | None) -> Strata:
    """The first `count` items of the first stratum, and the same share of each other one."""
    whole = len(next(iter(strata.values())))
    count = min(count or whole, whole)
    return {name: items[: -(-count * len(items) // whole)] for name, items in strata.items()}


def _score_missing(
    case: Case, candidates: Sequence[Candidate], strata: Strata, whole: Strata
) -> None:
    """Scores each on those of the items that it has not met."""
    alike = defaultdict(list)
    for each in candidates:
        met = tuple(len(each.scores[name].values) if each.scores else 0 for name in strata)
        alike[met].append(each)
    for met, members in alike.items():
        starts = {n: done for n, done in zip(strata, met, strict=True) if done < len(strata[n])}
        if not starts:
            continue
        new, ahead = ({n: of[n][done:] for n, done in starts.items()} for of in (strata, whole))
        found = case.score_strata([each.trial for each in members], new, "select", ahead)
        for each, scores in zip(members, found, strict=True):
            for name, part in scores.items():
                before = each.scores.get(name)
                each.scores[name] = Scores.joined([before, part]) if before else part


def _rank(
    candidate: Candidate, strata: Strata, floors: Mapping[str, Sequence[float]]
) -> tuple[float, ...]:
    """Lower is better. A setting that breaks the model, as a high learning rate may, comes last."""
    name, items = next(iter(strata.items()))
    scores = candidate.scores[name]
    mean = _mean(scores.values, len(items))
    if not math.isfinite(mean):
        return (math.inf, math.inf)
    # Rounded, so that the last digits, which vary with the threads, decide nothing.
    tie_break = round(_mean(scores.tie_break, len(items)), 3) if scores.tie_break else 0
    return _shortfall(candidate, strata, floors), -mean, -tie_break


def _rows(case: Case, candidate: Candidate, strata: Strata, step: str) -> Iterator[dict[str, Any]]:
    for name, items in strata.items():
        scores = candidate.scores[name]
        bare = Scores(scores.values, {}, scores.others)
        rows = list(
            case.rows(candidate.trial, bare, items, split="select", stratum=name, step=step)
        )
        if scores.tie_break:
            mean = _mean(scores.tie_break, len(items))
            yield rows[0] | {"item": None, "metric": "tie-break", "value": mean}
        yield from rows


def _mean(values: Sequence[float], count: int) -> float:
    with np.errstate(invalid="ignore"):
        return float(np.mean(values[:count]))
