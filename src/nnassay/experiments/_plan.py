"""The jobs of a recipe: fits, searches on the select split, and tests."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from nnassay._errors import InputError
from nnassay.evidence import Arm, to_table
from nnassay.experiments._case import Case, Setting, Strata, Trial
from nnassay.experiments._search import Search, run_search
from nnassay.runs import (
    Artifact,
    Dispatcher,
    Job,
    Layout,
    Manifest,
    Needs,
    Output,
    Result,
    RunFolder,
    Runner,
    Stage,
)
from nnassay.verdicts import Claim

Work = Callable[[Any, Job, Needs], Output]
"""`work(case, job, needs)`."""

CHOSEN = "chosen"
"""Under this name a test job needs the search whose choice it is to use."""

_REPLAY_TOLERANCE = 1e-3


class Plan:
    """Collects jobs in stages, and runs them.

    Each method takes the job without its work: its key, title, seed and needs.

    Args:
        stages: Their names, in order. A job may need only jobs of earlier stages.
    """

    def __init__(self, *stages: str) -> None:
        self.stages: dict[str, list[Job]] = {name: [] for name in stages}
        self._work: dict[str, tuple[Case | None, Work]] = {}

    def add(self, stage: str, job: Job, case: Case | None, work: Work) -> Job:
        """Any work, on a case or on none, such as a fit that several arms share."""
        assert job.key not in self._work, job.key
        job = replace(job, do=Plan._do)
        self._work[job.key] = case, work
        self.stages[stage].append(job)
        return job

    def search(
        self, stage: str, job: Job, case: Case, arm: Arm, search: Callable[[Needs], Search]
    ) -> Job:
        """Finds each draw's best setting, which `chosen_in` reads from the job's artifact."""
        return self.add(stage, job, case, partial(_search, arm, search))

    def score(
        self,
        stage: str,
        job: Job,
        case: Case,
        arms: Sequence[Arm | tuple[Arm, Setting]],
        strata: Strata,
        split: str = "test",
    ) -> Job:
        """Scores every draw of these arms on every item. The job's `params` become columns.

        An arm runs at the setting given with it, or else at the one that the search under
        `needs[CHOSEN]` chose, if there is one. Where arms had searches of their own, each is
        needed under `chosen_for(arm)`.
        """
        return self.add(stage, job, case, partial(_score, arms, strata, split))

    def sort(self, stage: str, key: Callable[[Any], Any], *, reverse: bool = False) -> None:
        """Orders a stage's jobs by their cases, so that each model need load only once."""
        self.stages[stage].sort(key=lambda job: key(self._work[job.key][0]), reverse=reverse)

    def run(
        self,
        runner: Runner,
        *,
        manifest: Manifest,
        claims: Sequence[Claim],
        schema: pa.Schema,
        layout: Layout,
        replayed: Mapping[str, Sequence[Job]] | None = None,
    ) -> Result:
        """Measures, judges and reports.

        Args:
            replayed: For a recipe whose probe would need a fit of its own: under each name for a
                message, jobs of which the first finished one must give the same again.
        """
        if replayed and runner.out is not None:
            folder = RunFolder(runner.out)
            folder.check_usable(manifest)
            for name, jobs in replayed.items():
                self._check_replay(name, jobs, folder, schema)
        stages = [Stage(name, jobs) for name, jobs in self.stages.items() if jobs]
        return runner.run(
            stages, Dispatcher(self), manifest=manifest, claims=claims, schema=schema, layout=layout
        )

    def _do(self, job: Job, needs: Needs) -> Output:
        case, work = self._work[job.key]
        with case.running(job, needs) if case else nullcontext():
            return work(case, job, needs)

    def _check_replay(
        self, name: str, jobs: Sequence[Job], folder: RunFolder, schema: pa.Schema
    ) -> None:
        whole = (j for j in jobs if all(map(folder.is_done, (j, *j.needs.values()))))
        if (job := next(whole, None)) is None:
            return
        needs = {role: folder.artifact(need) for role, need in job.needs.items()}
        again = self._do(replace(job, params={**job.params, "replay": True}), needs)
        stored = pd.read_parquet(folder.path / "evidence" / f"{job.key}.parquet")
        pairs = [_paired_values(to_table(again.rows, schema).to_pandas(), stored)]
        if not again.rows and (again.arrays or folder.has_artifact(job)):
            arrays = folder.artifact(job).arrays if folder.has_artifact(job) else {}
            pairs += [(new, arrays.get(key)) for key, new in again.arrays.items()]
        if not all(_same(new, old) for new, old in pairs):
            raise InputError(
                f"{folder.path} holds another run: {name} no longer gives what is stored there. "
                "Its code, a value that it reads, the metric or the model has changed, or it draws "
                "random numbers that trial.seed does not set. Choose another folder with out=; "
                "nothing was changed."
            )


def is_replay(job: Job) -> bool:
    """Whether only a sample of the job is to be done, to compare with what is stored."""
    return bool(job.params.get("replay"))


def chosen_for(arm: Arm) -> str:
    return f"{CHOSEN} for {arm.name}"


def chosen_in(search: Artifact) -> list[Setting]:
    """Each draw's best setting."""
    return search.facts["settings"]


def _search(
    arm: Arm, search_for: Callable[[Needs], Search], case: Case, job: Job, needs: Needs
) -> Output:
    trials, search = case.trials(arm, job, needs), search_for(needs)
    if is_replay(job):
        trials, search = trials[:1], search.thinned()
    ranked, rows = run_search(case, trials, search)
    best = [own[0] for own in ranked]
    output = case.record({e.trial: e.scores for e in best}, search.strata, "select", job, needs)
    output.rows += rows
    output.facts["settings"] = [dict(each.trial.columns) for each in best]
    return output


def _score(
    arms: Sequence[Arm | tuple[Arm, Setting]],
    strata: Strata,
    split: str,
    case: Case,
    job: Job,
    needs: Needs,
) -> Output:
    trials: list[Trial] = []
    for entry in arms:
        arm, setting = entry if isinstance(entry, tuple) else (entry, None)
        used = {**needs, CHOSEN: needs[chosen_for(arm)]} if chosen_for(arm) in needs else needs
        drawn = case.trials(arm, job, used)
        if setting is None and CHOSEN in used:
            trials += map(case.at, drawn, chosen_in(used[CHOSEN]))
        else:
            trials += [case.at(trial, setting or {}) for trial in drawn]
    if is_replay(job):
        trials, strata = trials[:1], {name: case.sample(items) for name, items in strata.items()}
    columns = {name: value for name, value in job.params.items() if name != "replay"}
    scored = dict(zip(trials, case.score_strata(trials, strata, split), strict=True))
    output = case.record(scored, strata, split, job, needs)
    for trial, own in scored.items():
        for name, items in strata.items():
            output.rows += case.rows(trial, own[name], items, split=split, stratum=name, **columns)
    return output


def _paired_values(new: pd.DataFrame, stored: pd.DataFrame) -> tuple[Any, Any]:
    """The values of the new rows that name an item, and those stored for the same."""
    keys = [name for name in new if name not in ("value", "said")]
    new, stored = (
        each.astype(dict.fromkeys(keys, str)) for each in (new[new["item"].notna()], stored)
    )
    both = new.merge(stored[[*keys, "value"]], on=keys, how="left", indicator=True)
    found = (both["_merge"] == "both").all()
    return both["value_x"].to_numpy(), both["value_y"].to_numpy() if found else None


def _same(new: Any, old: Any) -> bool:
    if old is None or new.shape != old.shape:
        return False
    new, old = new.astype(float), old.astype(float)
    scale = np.abs(old[np.isfinite(old)]).max(initial=0)
    return np.allclose(new, old, 0, _REPLAY_TOLERANCE * scale, equal_nan=True)
