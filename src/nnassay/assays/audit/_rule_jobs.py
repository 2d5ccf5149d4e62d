"""The two jobs of an audit of rules: to train a network, and to measure it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from nnassay._seeds import derive_seed
from nnassay.assays.audit._cases import Case
from nnassay.assays.audit._feed import Feed
from nnassay.assays.audit._rows import Row
from nnassay.assays.audit._training import Training
from nnassay.assays.audit.diagnostics import (
    accuracy_rows,
    health_rows,
    history_rows,
    layer_rows,
    shuffled,
)
from nnassay.data import DataSet
from nnassay.runs import Artifact, Job, Needs, Output
from nnassay.sites import SharesCores
from nnassay.training import Step, credits_of


@dataclass(frozen=True)
class RuleJobs(SharesCores):
    """The cases agree on every setting that concerns the data."""

    data: DataSet
    cases: Sequence[Case]

    def __call__(self, job: Job, needs: Needs) -> Output:
        case: Case = self.cases[job.params["case"]]
        frozen = job.params["frozen"]
        training = Training(case.rule, self._feed, case.config, job.seed, frozen=frozen)
        if not needs:
            return self._train(job, case, training)
        rows = self._test(job, case, training, needs["trained"])
        return Output(case.subject.labelled(rows, frozen=frozen, seed=job.seed))

    @cached_property
    def _feed(self) -> Feed:
        return Feed(self.data, self.cases[0].config)

    @cached_property
    def _order(self) -> Tensor:
        return shuffled(len(self._feed.test_y), self.cases[0].config.seed)

    def _train(self, job: Job, case: Case, training: Training) -> Output:
        so_far = job.checkpoint.load() or Output(facts={"epochs": 0, "diverged": False})
        if so_far.arrays:
            training.restore(so_far.arrays)
        rows, facts, frozen = so_far.rows, so_far.facts, job.params["frozen"]
        probe = self._feed.test(self._order[: case.config.probe])
        while facts["epochs"] != case.config.epochs and not facts["diverged"]:
            loss = training.epoch(facts["epochs"], 0.0 if frozen else case.penalty)
            facts = {"epochs": facts["epochs"] + 1, "diverged": not math.isfinite(loss)}
            seen = [
                {"metric": "loss", "value": loss},
                *history_rows(training.chain.trace(*probe)),
            ]
            when = {"split": "history", "seed": job.seed, "step": facts["epochs"]}
            rows += case.subject.labelled(seen, frozen=frozen, **when)
            job.checkpoint.save(Output(rows, training.arrays(optimizer=True), facts))
        return Output(rows, training.arrays(optimizer=False), facts)

    def _test(self, job: Job, case: Case, training: Training, trained: Artifact) -> list[Row]:
        training.restore(trained.arrays)
        config, fetch, chain = case.config, self._feed.test, training.chain
        rows = accuracy_rows(training.network, fetch, self._order, config.batch_size)
        if job.params["frozen"]:
            return rows
        health = health_rows(chain, fetch, self._order[: config.examples], config.batch_size)
        if trained.facts["diverged"]:
            note = f"the loss of seed {job.seed} was not finite in epoch {trained.facts['epochs']}"
            verdict = {"value": 1.0, "note": f"training diverged: {note}"}
            health = [row | verdict if row["metric"] == "non-finite" else row for row in health]
        probe = fetch(self._order[: config.probe])
        credits = dict(enumerate(credits_of(training.rule, Step(training.network, *probe))))
        seed = derive_seed(job.seed, "nulls")
        return rows + health + layer_rows(chain, chain.trace(*probe), credits, config.draws, seed)
