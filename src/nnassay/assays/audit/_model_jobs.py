"""The jobs of the audit of a trained model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from nnassay._errors import blamed_on
from nnassay._seeds import derive_seed
from nnassay.assays.audit._chain import Chain, Trace
from nnassay.assays.audit._rows import Row, Subject
from nnassay.assays.audit._twin import trained_twin
from nnassay.assays.audit.diagnostics import accuracy_rows, health_rows, layer_rows
from nnassay.data.examples import Sample
from nnassay.runs import Job, Needs, Output, Stage
from nnassay.sites import SharesCores
from nnassay.training import checked_credits

Credit = Callable[[list[Tensor], Tensor], Sequence[Tensor | None]]
Frozen = nn.Module | float | Callable[[nn.Module], object]


@dataclass(frozen=True)
class Specimen:
    """A model with its examples, in the shuffled `order`, and perhaps its rule's credit."""

    chain: Chain
    given: Sample
    order: Tensor
    at_once: int
    probe: int
    credit: Credit | None

    def accuracy(self, model: nn.Module) -> list[Row]:
        return accuracy_rows(model.eval(), self.given.fetch, self.order, self.at_once)

    @cached_property
    def trace(self) -> Trace:
        return self.chain.trace(*self.given.fetch(self.order[: self.probe]))

    @cached_property
    def credits(self) -> dict[int, Tensor]:
        """Those that are not zero throughout, by their state."""
        if self.credit is None:
            return {}
        states, error = self.trace.states, self.trace.error
        with blamed_on("The function `credit`", "It gets the list of states, and the error."):
            given = self.credit([state.clone() for state in states], error.to(states[-1]))
        checked = checked_credits(given, states, "The function `credit`")
        return {at: credit for at, credit in enumerate(checked) if credit.any()}


@dataclass(frozen=True)
class ModelJobs(SharesCores):
    """`history` holds the rows of earlier audits of the same training."""

    specimen: Specimen
    subject: Subject
    frozen: Frozen | None
    draws: int
    step: int
    history: list[Row]

    def plan(self, seed: int) -> list[Stage]:
        titles = {"health": "growth, gradient and drift", "accuracy": "accuracy"}
        titles |= {"frozen": "the twin with frozen blocks"} if callable(self.frozen) else {}
        jobs = [Job(key, title, {}, derive_seed(seed, key)) for key, title in titles.items()]
        jobs += [
            Job(f"layer-{at}", f"the credit at layer {at}", {"layer": at}, derive_seed(seed, at))
            for at in self.subject.layers
        ]
        return [Stage("test", jobs)]

    def __call__(self, job: Job, needs: Needs) -> Output:
        torch.manual_seed(job.seed)
        own, labelled = self.specimen, self.subject.labelled
        if job.key == "health":
            rows = health_rows(own.chain, own.given.fetch, own.order, own.at_once)
            followed = [row for row in rows if row["metric"] in ("growth", "gradient-norm")]
            now = labelled(followed, split="history", step=self.step)
            return Output([*labelled(rows), *self.history, *now])
        if job.key == "accuracy":
            return Output(labelled(own.accuracy(own.chain.model)))
        if job.key == "frozen":
            return Output(labelled(own.accuracy(self._twin()), frozen=True))
        credits = {job.params["layer"]: own.credits[job.params["layer"]]}
        return Output(labelled(layer_rows(own.chain, own.trace, credits, self.draws, job.seed)))

    def _twin(self) -> nn.Module:
        assert callable(self.frozen)
        if isinstance(self.frozen, nn.Module):
            return self.frozen
        return trained_twin(self.specimen.chain.model, self.specimen.chain.blocks, self.frozen)
