"""The unit of work: what a job is given, and what it returns."""

import hashlib
import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from nnassay.runs._files import write_whole


@dataclass(frozen=True)
class Checkpoint:
    """Where a long job keeps its work so far. With no path, as in a run with no folder, it is idle.

    A job saves an `Output` as often as it likes, and starts from `load()` if there is one. It must
    then give the rows that it would have given unbroken.

    Attributes:
        owner: Names the run and the job. What was saved under another name is not loaded.
    """

    path: Path | None = None
    owner: str = ""

    def save(self, so_far: "Output") -> None:
        if self.path is not None:
            facts = {"rows": so_far.rows, "own": so_far.facts, "sha256": self._checksum(so_far)}
            write_whole(self.path, Output(arrays=so_far.arrays, facts=facts).write_artifact)

    def load(self) -> "Output | None":
        """What was last saved. None if there is nothing, or it is damaged."""
        if self.path is None:
            return None
        try:
            stored = Artifact(self.path)
            held = stored.facts
            so_far = Output(held["rows"], stored.arrays, held["own"])
            return so_far if held["sha256"] == self._checksum(so_far) else None
        except (OSError, SafetensorError, ValueError, KeyError, TypeError):
            return None

    def discard(self) -> None:
        if self.path is not None:
            self.path.unlink(missing_ok=True)

    def _checksum(self, so_far: "Output") -> str:
        content = hashlib.sha256(json.dumps([self.owner, so_far.rows, so_far.facts]).encode())
        for name in sorted(so_far.arrays):
            array = np.require(so_far.arrays[name], requirements="C")
            content.update(f"{name} {array.dtype} {array.shape}".encode())
            content.update(array.reshape(-1).view(np.uint8).data)
        return content.hexdigest()


@dataclass(frozen=True, eq=False)
class Job:
    """A piece of work that is done once, and whose rows depend on nothing but what it names.

    Attributes:
        key: Unique in the run, and safe as a file name.
        title: What the progress display calls it.
        params: What the assay's `measure` needs to know.
        seed: Derived from labels, never from the order of work.
        needs: The earlier jobs whose artifacts it reads, under the names that it reads them by.
        keep: Whether its artifact stays in the finished folder, or is only for later jobs.
        do: `do(context, job, needs)` does the job, where a `Dispatcher` is the measure.
        checkpoint: Set by `run`, as it hands the job to `measure`.
    """

    key: str
    title: str
    params: Mapping[str, Any]
    seed: int = 0
    needs: Mapping[str, "Job"] = field(default_factory=dict)
    keep: bool = False
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    do: "Callable[[Any, Job, Needs], Output] | None" = None


@dataclass(frozen=True)
class Stage:
    """Jobs that need only earlier stages, and so may run in any order."""

    name: str
    jobs: Sequence[Job]


@dataclass
class Output:
    """A job's evidence rows, and its artifact: arrays, with facts that JSON can hold.

    Attributes:
        files: Other forms of a kept job's artifact, by their suffix, such as `gguf`.
    """

    rows: list[dict[str, Any]] = field(default_factory=list)
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    def write_artifact(self, path: Path) -> None:
        arrays = {name: np.require(array, requirements="C") for name, array in self.arrays.items()}
        safetensors.numpy.save_file(arrays, path, metadata={"facts": json.dumps(self.facts)})


@dataclass(frozen=True)
class Artifact:
    """A stored artifact. Arrays are read one at a time, as they are asked for."""

    path: Path

    def __getitem__(self, name: str) -> NDArray[Any]:
        with safe_open(self.path, "np") as stored:
            return stored.get_tensor(name)

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        return safetensors.numpy.load_file(self.path)

    @property
    def facts(self) -> dict[str, Any]:
        with safe_open(self.path, "np") as stored:
            return json.loads(stored.metadata()["facts"])


Needs = Mapping[str, Artifact]


class Measure(Protocol):
    """An assay's measuring step. A worker keeps one, so it may hold a model between jobs."""

    def __call__(self, job: Job, needs: Needs) -> Output: ...

    def share_machine(self, workers: int) -> None:
        """Called once in each local worker, which should then take only its share of the cores."""


@dataclass(frozen=True)
class Dispatcher:
    """The measure of every assay: it calls each job's own `do`.

    Attributes:
        context: What all the jobs work on, such as models and items. Each worker has a copy.
    """

    context: Any

    def __call__(self, job: Job, needs: Needs) -> Output:
        assert job.do is not None
        return job.do(self.context, job, needs)

    def share_machine(self, workers: int) -> None:
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(max(1, torch.get_num_threads() // workers))


def slug(*parts: str) -> str:
    """A file name made of these parts' letters and digits."""
    return "-".join(re.sub(r"[^a-z0-9]+", "-", part.lower()).strip("-")[:40] for part in parts)
