"""Arms that fit and apply themselves: their jobs in each replicate, and the nulls made of them."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.data.items import Items
from nnassay.evidence import Arm, DerivedNull
from nnassay.experiments._case import Case, Scored, Setting, Strata, Trial, draws_of
from nnassay.experiments._design import IDLE, UNTOUCHED, Design, must_act
from nnassay.experiments._nulls import randomized, with_permuted_labels
from nnassay.experiments._plan import CHOSEN, Plan, is_replay
from nnassay.experiments._scoring import ModuleCase
from nnassay.experiments._search import Round, Search, halving
from nnassay.experiments._splits import Splits
from nnassay.models import Scores, differ
from nnassay.runs import Artifact, Job, Needs, Output, slug
from nnassay.sites import Site, dtype_name

STAGES = ("fit", "reference", "select", "test")

_FIT, _REFERENCE = "fit", "reference"
_ALIKE = {
    "randomized": "let fit return a mask or scores in place of indices, and let apply use them",
    "shuffled": "the fit does not depend on the labels, so leave this null out",
}


@dataclass(frozen=True)
class Replicate(Case):
    """One model, or one repeat of training, under every arm of a design.

    Attributes:
        scoring: Scores whatever an arm's `apply` returns.
        sets: The items that are claimed on, and after them any that must not be harmed.
        seed: From which its trials' seeds derive.
    """

    scoring: ModuleCase
    design: Design
    sets: Mapping[str, Splits]
    seed: int
    retain_margin: float = 0
    halving: bool = True

    def __post_init__(self) -> None:
        vars(self).update(metric=self.scoring.metric, columns=self.scoring.columns)

    def strata(self, split: str) -> Strata:
        return {name: getattr(splits, split) for name, splits in self.sets.items()}

    def running(self, job: Job, needs: Needs) -> AbstractContextManager[Any]:
        return self.scoring.running(job, needs)

    def sample(self, items: Items) -> Items:
        return self.scoring.sample(items)

    def score(self, trials: Sequence[Trial], items: Items, split: str) -> list[Scores]:
        return self.scoring.score(trials, items, split)

    def score_strata(
        self, trials: Sequence[Trial], strata: Strata, split: str, ahead: Strata | None = None
    ) -> list[dict[str, Scores]]:
        return self.scoring.score_strata(trials, strata, split, ahead)

    def trials(self, arm: Arm, job: Job, needs: Needs) -> list[Trial]:
        source = getattr(self.scoring.holder, "source", None)
        shared = {"model": self.scoring.model, "tokenizer": source and source.tokenizer}
        fitted = _Fitted(arm, needs.get(_FIT))
        trials = []
        for draw in draws_of(arm):
            # Small enough for every library's generator.
            seed = derive_seed(self.seed, draw) % 2**31
            reads: dict[str, Any] = {
                "read_fit": partial(self._fit_items, arm, seed),
                "read_fitted": partial(fitted.of_draw, draw, seed),
            }
            trials.append(Trial(arm, seed, draw, **shared, **reads))
        return trials

    def at(self, trial: Trial, setting: Setting) -> Trial:
        setting = setting or self.design.settings(trial.arm)[0]
        return replace(trial, setting=self.design.values(trial.arm, setting), columns=setting)

    def fit(self, job: Job, needs: Needs, arm: Arm) -> Output:
        """Each draw's tensors. NumPy lacks some of torch's dtypes, so the facts record them."""
        assert arm.fit is not None
        output = Output(facts={"tensors": []})
        for trial in self.trials(arm, job, needs)[: 1 if is_replay(job) else None]:
            with self.scoring.calling(trial):
                for key, tensor in _checked(self.scoring.call(arm.fit, trial), trial).items():
                    name = str(key) if trial.draw is None else f"{trial.draw}/{key}"
                    plain = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
                    output.arrays[name] = plain.detach().cpu().numpy().copy()
                    about = {"name": name, "key": asdict(key) if isinstance(key, Site) else key}
                    about |= {"dtype": dtype_name(tensor.dtype), "device": str(tensor.device)}
                    output.facts["tensors"].append(about | {"draw": trial.draw})
        return output

    def search(self, arm: Arm, needs: Needs) -> Search:
        """With the reference's scores at hand, a setting must stay within the margin of them."""
        settings, strata = self.design.settings(arm), self.strata("select")
        count = len(next(iter(strata.values())))
        rounds = halving(len(settings), count) if self.halving else [Round("round-1", None, 1)]
        floors = {
            name: (needs[_REFERENCE][f"scores {name}"] - self.retain_margin).tolist()
            for name in (list(strata)[1:] if _REFERENCE in needs else ())
        }
        return Search(settings, rounds, strata, floors)

    def record(self, scored: Scored, strata: Strata, split: str, job: Job, needs: Needs) -> Output:
        first = next(iter(scored))
        if split == "select":
            kept = list(strata)[1:] if first.arm == self.design.reference else []
            means = {n: np.mean([s[n].values for s in scored.values()], axis=0) for n in kept}
            return Output(arrays={f"scores {name}": each for name, each in means.items()})
        if not must_act(first.arm) or is_replay(job):
            return Output()
        note = None
        if self.scoring.holder is not None and self._is_idle(scored, strata):
            note = f"the arm '{first.arm.name}' does nothing: it changes no output"
        elif len(scored) > 1 and (way := _way(first.arm)) and self._draws_are_alike(scored, strata):
            note = f"every draw of the null '{first.arm.name}' does the same: {_ALIKE[way]}"
        row = {**self.columns, **first.arm.columns, "metric": IDLE, "value": float(bool(note))}
        return Output([row | {"note": note}])

    def _draws_are_alike(self, scored: Scored, strata: Strata) -> bool:
        """Then it is the treatment under another name, and would refute a real effect."""
        first, *others = scored
        for name in strata:
            values = ([torch.tensor(scored[trial][name].values)] for trial in others)
            if any(differ([torch.tensor(scored[first][name].values)], each) for each in values):
                return False
        few = {name: self.sample(items) for name, items in strata.items()}
        for setting in self.design.settings(first.arm):
            outputs = (self.scoring.outputs(self.at(trial, setting), few) for trial in scored)
            if any(map(partial(differ, next(outputs)), outputs)):
                return False
        return True

    def _is_idle(self, scored: Scored, strata: Strata) -> bool:
        """Scores that differ settle it cheaply. Only where none do are the logits compared."""
        untouched = Trial(UNTOUCHED, 0)
        for name, items in strata.items():
            start = 0
            for batch in items.parts(self.scoring.batch_size):
                (plain,) = self.score([untouched], batch, "test")
                own = [each[name].values[start : start + len(batch)] for each in scored.values()]
                if any(differ([torch.tensor(plain.values)], [torch.tensor(e)]) for e in own):
                    return False
                start += len(batch)
        plain_outputs = self.scoring.outputs(untouched, strata)
        if any(differ(plain_outputs, self.scoring.outputs(trial, strata)) for trial in scored):
            return False
        # A search may rightly choose a strength of 0, if every other does harm.
        first = next(iter(scored))
        others = [self.at(first, s) for s in self.design.settings(first.arm) if s != first.columns]
        select = {name: self.sample(each) for name, each in self.strata("select").items() if others}
        plain_outputs = self.scoring.outputs(untouched, select) if others else []
        return not any(differ(plain_outputs, self.scoring.outputs(t, select)) for t in others)

    def _fit_items(self, arm: Arm, seed: int) -> Any:
        items = next(iter(self.sets.values())).fit
        if not len(items):
            raise InputError(f"The arm '{arm.name}' reads trial.fit. Give the data a 'fit' split.")
        holder = self.scoring.holder
        held = items.read(holder.device if holder and holder.device != "auto" else None)
        return with_permuted_labels(held, seed) if _way(arm) == "shuffled" else held


def add_replicates(plan: Plan, replicates: Sequence[Replicate]) -> dict[str, list[Job]]:
    """Adds every arm's fit, search and test to a plan that has the `STAGES`.

    Returns:
        The jobs that a resume must replay, as `Plan.run` takes them.
    """
    replayed: dict[str, list[Job]] = {}
    holders = [each.scoring.holder for each in replicates]
    for number, case in enumerate(replicates):
        tag = [f"seed {number}"] if len(replicates) > 1 else []
        # A change to one of several models shows in that replicate alone.
        which = tag if holders.count(holders[number]) == 1 else []
        for stage, arm, job in _Jobs(plan, case, tag).of_every_arm():
            name = f"the {stage} of the arm '{arm.name}'"
            replayed.setdefault(", ".join([name, *(which if stage == "test" else [])]), []).append(
                job
            )
    return replayed


class _Jobs:
    """Those of one replicate."""

    def __init__(self, plan: Plan, case: Replicate, tag: Sequence[str]) -> None:
        self._plan, self._case, self._tag = plan, case, tag
        self._fits: dict[tuple[str, int], Job] = {}
        self._made: list[tuple[str, Arm, Job]] = []

    def of_every_arm(self) -> list[tuple[str, Arm, Job]]:
        case, design = self._case, self._case.design
        guarded = len(case.sets) > 1 and any(design.size(arm) > 1 for arm in design.arms)
        reference: dict[str, Job] = {}
        for arm in sorted(design.arms, key=lambda arm: arm != design.reference):
            needs = self._fit(arm)
            sets_floor = guarded and arm == design.reference
            if design.size(arm) > 1 or sets_floor:
                job = self._job("search", arm, needs | reference, keep=True)
                stage = "reference" if sets_floor else "select"
                job = self._plan.search(stage, job, case, arm, partial(case.search, arm))
                self._made.append(("search", arm, job))
                needs = needs | {CHOSEN: job}
                reference = {_REFERENCE: job} if sets_floor else reference
            job = self._job("test", arm, needs, keep=False)
            job = self._plan.score("test", job, case, [arm], case.strata("test"))
            self._made.append(("test", arm, job))
        return self._made

    def _fit(self, arm: Arm) -> dict[str, Job]:
        if isinstance(arm, DerivedNull) and arm.way == "randomized":
            return self._fit(arm.parent)
        if arm.fit is None:
            return {}
        if (key := (arm.name, id(arm.fit))) not in self._fits:
            job = self._job("fit", arm, {}, keep=True, number=len(self._fits) + 1)
            work = partial(type(self._case).fit, arm=arm)
            self._fits[key] = self._plan.add("fit", job, self._case, work)
            self._made.append(("fit", arm, self._fits[key]))
        return {_FIT: self._fits[key]}

    def _job(
        self, do: str, arm: Arm, needs: dict[str, Job], *, keep: bool, number: int | None = None
    ) -> Job:
        number = number or list(self._case.design.arms).index(arm) + 1
        key = slug(do, str(number), arm.name, *self._tag)
        return Job(key, ", ".join([arm.name, *self._tag]), {}, needs=needs, keep=keep)


class _Fitted:
    """An arm's stored tensors. Only one draw's are held, as they may be as large as the model."""

    def __init__(self, arm: Arm, artifact: Artifact | None) -> None:
        self._arm, self._artifact = arm, artifact
        self._last: tuple[int | None, dict[Any, Tensor]] | None = None

    def of_draw(self, draw: int | None, seed: int) -> dict[Any, Tensor]:
        """A copy, so that an `apply` that changes its tensors in place affects no other."""
        if self._last is None or self._last[0] != draw:
            if isinstance(self._arm, DerivedNull) and self._arm.way == "randomized":
                self._last = draw, randomized(self._stored(draws_of(self._arm.parent)[0]), seed)
            else:
                self._last = draw, self._stored(draw)
        return {key: tensor.clone() for key, tensor in self._last[1].items()}

    def _stored(self, draw: int | None) -> dict[Any, Tensor]:
        stored = self._artifact
        return {
            Site(**each["key"]) if isinstance(each["key"], dict) else each["key"]: torch.tensor(
                stored[each["name"]]
            ).to(each["device"], getattr(torch, each["dtype"]))
            for each in (stored.facts["tensors"] if stored else ())
            if stored and each["draw"] == draw
        }


def _way(arm: Arm) -> str | None:
    return arm.way if isinstance(arm, DerivedNull) else None


def _checked(fitted: Any, trial: Trial) -> dict[Any, Tensor]:
    fix = "Return a dict of tensors under names, as in {'vector': v}."
    if not isinstance(fitted, Mapping):
        raise InputError(f"The fit of {trial} returned a {type(fitted).__name__}. {fix}")
    tensors = {}
    for key, value in fitted.items():
        plain = isinstance(value, Tensor | np.ndarray | np.number | int | float)
        if not isinstance(key, str | int | Site) or not plain:
            raise InputError(f"The fit of {trial} has a {type(value).__name__} at {key!r}. {fix}")
        tensors[key] = torch.as_tensor(value)
    return tensors
