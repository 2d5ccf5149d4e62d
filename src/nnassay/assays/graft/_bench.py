"""What a worker holds between jobs: one model, and what was last prepared for it."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from nnassay.assays.graft._bridge import Bridge, Layers
from nnassay.assays.graft._experiment import Case, Experiment
from nnassay.assays.graft._offers import Materials
from nnassay.assays.graft._search import Vectors
from nnassay.lm import LanguageModel, Scorer
from nnassay.maps._rows import States
from nnassay.runs import Artifact, Job, Needs

_Held = TypeVar("_Held")


class Bench:
    """Each thing held is a pure function of its key, so holding it changes no row."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self._held: dict[str, tuple[object, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"experiment": self.experiment, "_held": {}}

    def clear(self) -> None:
        self._held.clear()

    def model(self, index: int) -> LanguageModel:
        """Lets go of any other model first."""
        if self._held.get("model", (index,))[0] != index:
            self.clear()
        source = self.experiment.models[index]
        return self._hold(
            "model", index, lambda: source.load(self.experiment.config.batch_mb << 20)
        )

    def case(self, job: Job) -> Case:
        return self.experiment.cases[job.params["case"]]

    def scorer(self, job: Job, questions: str, vectors: Artifact) -> Scorer:
        """For the job's model and task, on the path that the preflight chose.

        Args:
            questions: `select`, `test` or `few_shot_test`.
        """
        m, t = job.params["model"], job.params["task"]
        model, asked = self.model(m), getattr(self.experiment.encoded[m][t], questions)
        build = partial(Scorer, model, asked, fast=vectors.facts["fast"])
        return self._hold("scorer", (m, t, questions), build)

    def materials(self, job: Job, needs: Needs) -> Materials:
        return self._hold("materials", job.params["case"], lambda: self._materials(job, needs))

    def _materials(self, job: Job, needs: Needs) -> Materials:
        case, banks = self.case(job), self.experiment.banks
        prompts = self.experiment.tasks[case.task]
        donor, recipient = needs["donor"], needs["recipient"]
        donor_rows = banks[case.donor].rows_for(banks[case.recipient], prompts)
        recipient_rows = banks[case.recipient].rows_for(banks[case.donor], prompts)
        carried = vectors_in(donor), vectors_in(donor, "unrelated ")
        return Materials(
            bank=Bridge(
                _layers(needs["donor bank"], donor_rows),
                _layers(needs["recipient bank"], recipient_rows, kept=4),
                *carried,
            ),
            task_rows=Bridge(_layers(donor), _layers(recipient, kept=4), *carried),
            own=vectors_in(recipient),
        )

    def _hold(self, slot: str, key: object, build: Callable[[], _Held]) -> _Held:
        if slot not in self._held or self._held[slot][0] != key:
            self._held.pop(slot, None)
            self._held[slot] = key, build()
        return self._held[slot][1]


def tensor(artifact: Artifact, name: str) -> Tensor:
    return torch.from_numpy(artifact[name])


def vectors_in(artifact: Artifact, prefix: str = "") -> Vectors:
    return Vectors(tensor(artifact, f"{prefix}state"), tensor(artifact, f"{prefix}contrast"))


def _layers(artifact: Artifact, rows: Any = slice(None), *, kept: int | None = None) -> Layers:
    """Every arm goes through all the donor's layers, and only a few of the recipient's."""
    return lru_cache(kept)(lambda layer: States(torch.from_numpy(artifact[f"rows {layer}"][rows])))
