"""What a recipe tells the engine: how its arms become trials, and how a trial is scored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from nnassay._seeds import derive_seed
from nnassay.data.items import Items
from nnassay.evidence import Arm
from nnassay.models import Scores
from nnassay.runs import Job, Needs, Output

Setting = Mapping[str, Any]
"""One point of a search, as the evidence's columns show it. JSON can hold it."""

Strata = Mapping[str, Items]
"""Sets of items, by the name that they have in the `stratum` column."""


TAGS = ("cluster", "stratum")
"""The columns that items may bring with them."""


def _nothing() -> None:
    return None


@dataclass(frozen=True, eq=False)
class Trial:
    """One draw of one arm, at one setting: what an arm's `fit` and `apply` are handed.

    Attributes:
        seed: For this draw and replicate, and the same in every arm.
        draw: Its number, if the arm is random.
        setting: Each name of the search with its value here.
        columns: The setting, as the evidence shows it.
    """

    arm: Arm
    seed: int
    draw: int | None = None
    model: Any = field(default=None, repr=False)
    tokenizer: Any = field(default=None, repr=False)
    setting: dict[str, Any] = field(default_factory=dict)
    columns: Setting = field(default_factory=dict, repr=False)
    read_fit: Callable[[], Any] = field(default=_nothing, repr=False)
    read_fitted: Callable[[], Any] = field(default=_nothing, repr=False)

    @cached_property
    def fit(self) -> Any:
        """The items of the fit split, as one batch in the form that the data came in."""
        return self.read_fit()

    @cached_property
    def fitted(self) -> Any:
        """What this arm's `fit` returned."""
        return self.read_fitted()

    def forget(self) -> None:
        """Frees what it has read, which it reads again if it is asked."""
        for name in ("fit", "fitted"):
            vars(self).pop(name, None)

    def __str__(self) -> str:
        draw = [] if self.draw is None else [f"draw {self.draw}"]
        shown = [f"{name}={value}" for name, value in self.columns.items() if value is not None]
        return ", ".join([f"the arm '{self.arm.name}'", *draw, *shown])


Scored = Mapping[Trial, Mapping[str, Scores]]
"""Each trial's scores in each stratum."""


class Case(ABC):
    """A model, with the way that its arms are run and scored. A run has one or several.

    Whatever a case keeps between jobs must be a pure function of its key, so that the order of
    jobs, and which worker does them, changes no row.

    Attributes:
        metric: What the rows call the score.
        columns: What all of its rows have, such as the replicate's `seed`.
    """

    metric: str
    columns: Mapping[str, Any]

    @abstractmethod
    def running(self, job: Job, needs: Needs) -> AbstractContextManager[Any]:
        """The context that each of its jobs runs in."""

    @abstractmethod
    def score(self, trials: Sequence[Trial], items: Items, split: str) -> list[Scores]:
        """Each trial's scores. The trials come together, so that they can share their work."""

    def score_strata(
        self, trials: Sequence[Trial], strata: Strata, split: str, ahead: Strata | None = None
    ) -> list[dict[str, Scores]]:
        """Each trial's scores in each stratum.

        Args:
            ahead: The same items, followed by all that a search may yet ask for. A trial that is
                dear to set up may be scored on those instead.
        """
        scored = {name: self.score(trials, items, split) for name, items in strata.items()}
        return [{name: scored[name][i] for name in strata} for i in range(len(trials))]

    def trials(self, arm: Arm, job: Job, needs: Needs) -> list[Trial]:
        """One for each draw, at no setting yet."""
        return [Trial(arm, derive_seed(job.seed, draw or 0), draw) for draw in draws_of(arm)]

    def at(self, trial: Trial, setting: Setting) -> Trial:
        return replace(trial, setting=dict(setting), columns=setting)

    def sample(self, items: Items) -> Items:
        """Some from across these, which score alone as they do among the rest."""
        return items

    def record(self, scored: Scored, strata: Strata, split: str, job: Job, needs: Needs) -> Output:
        """What else a job stores, given the trials that it chose on select or scored on test."""
        return Output()

    def rows(
        self, trial: Trial, scores: Scores, items: Items, **columns: Any
    ) -> Iterator[dict[str, Any]]:
        """The evidence for the first of a trial's scores, which are those of these items."""
        shared = {**self.columns, **trial.arm.columns, "draw": trial.draw, **trial.columns}
        shared |= columns
        own: dict[str, Sequence[Any]] = {"item": items.names, **scores.texts}
        own |= {name: items.tag(name) for name in TAGS if name in items.tags}
        metrics = {self.metric: scores.values} | scores.others
        for i in range(len(items)):
            row = shared | {name: values[i] for name, values in own.items()}
            for metric, values in metrics.items():
                yield row | {"metric": metric, "value": values[i]}


def draws_of(arm: Arm) -> Sequence[int | None]:
    return [None] if arm.draws is None else range(arm.draws)
