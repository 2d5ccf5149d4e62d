"""The unit of work: what a job is given, and what it returns."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import safe_open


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
    """

    key: str
    title: str
    params: Mapping[str, Any]
    seed: int = 0
    needs: Mapping[str, "Job"] = field(default_factory=dict)
    keep: bool = False


@dataclass(frozen=True)
class Stage:
    """Jobs that need only earlier stages, and so may run in any order."""

    name: str
    jobs: Sequence[Job]


@dataclass
class Output:
    """A job's evidence rows, and its artifact: arrays, with facts that JSON can hold."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)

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
    def facts(self) -> dict[str, Any]:
        with safe_open(self.path, "np") as stored:
            return json.loads(stored.metadata()["facts"])


def slug(*parts: str) -> str:
    """A file name made of these parts' letters and digits."""
    return "-".join(re.sub(r"[^a-z0-9]+", "-", part.lower()).strip("-")[:40] for part in parts)
