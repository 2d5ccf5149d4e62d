"""The record of what a run is, which decides whether a folder may be resumed."""

import platform
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from nnassay.runs._command import Command

FORMAT = 1

_PACKAGES = ("nnassay", "torch", "transformers", "numpy", "scipy", "pandas")


@cache
def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        for distribution in metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found


class Manifest(BaseModel):
    """`manifest.json`.

    Attributes:
        config: Every setting that can change a row.
        hashes: Of the weights, tokenizers and data.
        probes: What each arm or function gave on a few items from across the data. Code cannot be
            hashed in full, so a folder is resumed only if these come out the same again.
        details: Facts about the inputs that the report shows, such as the splits' sizes.
        notes: What the user should know of how the inputs were read.
        command: What started the run, if a command did. It takes no part in resuming.
        finished: Whether every job has run.
        evidence: The files in `evidence/` when it finished. Early runs did not list them.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: int = FORMAT
    assay: str
    config: dict[str, Any]
    hashes: dict[str, str]
    probes: dict[str, list[float | None]] = {}
    details: dict[str, Any] = {}
    notes: list[str] = []
    versions: dict[str, str] = Field(default_factory=_versions)
    command: Command | None = None
    finished: bool = False
    evidence: list[str] = []

    def differences(self, new: "Manifest") -> Iterator[str]:
        """What keeps `new` from being the same run, each as a phrase."""
        if self.assay != new.assay:
            yield f"it is a {self.assay} run"
            return
        before, after = (each.model_dump(mode="json")["config"] for each in (self, new))
        for key in before | after:
            if before.get(key) != after.get(key):
                yield f"{key} was {before.get(key)!r} and is now {after.get(key)!r}"
        for key in self.hashes.keys() & new.hashes.keys():
            if self.hashes[key] != new.hashes[key]:
                yield f"the {key} changed"
