"""The record of what a run is, which decides whether a folder may be resumed."""

import math
import os
import platform
import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic_core import to_jsonable_python

from nnassay._seeds import digest
from nnassay._settings import Settings
from nnassay.runs._files import expanded

FORMAT = 2

_PACKAGES = ("nnassay", "torch", "transformers", "numpy", "scipy", "pandas")
# How far a probe's number may move, as a share of its size and absolutely. Other thread counts,
# hardware or versions sum in another order, which 16-bit floats and TF32 feel far more.
_SAME_MACHINE, _OTHER_MACHINE, _OTHER_MACHINE_16_BITS = (1e-4, 0.0), (1e-3, 1e-6), (3e-2, 1e-3)


class Command(BaseModel):
    """All of a command that can change a row, and so neither its folder nor its workers.

    Attributes:
        words: Those after `nnassay`.
        settings: Those that came from the file of `--config`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    words: list[str]
    settings: dict[str, Any] = {}


_recorded: ContextVar[tuple[Path, Command] | None] = ContextVar("command", default=None)


@contextmanager
def recording(command: Command, out: str | os.PathLike[str]) -> Iterator[None]:
    """A run that starts in `out` meanwhile records the command. One that resumes keeps its own."""
    token = _recorded.set((expanded(out), command))
    try:
        yield
    finally:
        _recorded.reset(token)


def command_for(folder: Path) -> Command | None:
    """None for any other folder: a study, or the user's own file, may make runs of its own."""
    out, command = _recorded.get() or (None, None)
    return command if out == folder else None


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
        determinism: The flags and hardware that decide how torch rounds. `Runner` fills it.
        command: What started the run, if a command did. It takes no part in resuming.
        finished: Whether every job has run.
        evidence: The files in `evidence/` when it finished. In format 1 it may be empty.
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
    determinism: dict[str, str | int | bool] = {}
    command: Command | None = None
    finished: bool = False
    evidence: list[str] = []

    @field_validator("probes")
    @classmethod
    def _finite(cls, probes: dict[str, list[float | None]]) -> dict[str, list[float | None]]:
        """JSON has no NaN."""
        return {
            name: [each if each is not None and math.isfinite(each) else None for each in numbers]
            for name, numbers in probes.items()
        }

    @property
    def identity(self) -> str:
        """A hash of what tells this run from any other."""
        return digest(self.model_dump(mode="json", include={"assay", "config", "hashes", "probes"}))

    def differences(self, new: "Manifest") -> Iterator[str]:
        """The settings, weights and data that keep `new` from being the same run, as phrases."""
        if self.assay != new.assay:
            yield f"it is a {self.assay} run"
            return
        before, after = (each.model_dump(mode="json")["config"] for each in (self, new))
        for key in before | after:
            added_or_dropped = self.format < new.format and (key in before) != (key in after)
            if added_or_dropped and _is_default(key, after.get(key), redone=bool(new.probes)):
                continue
            if before.get(key) != after.get(key):
                yield f"{key} was {before.get(key)!r} and is now {after.get(key)!r}"
        for key in self.hashes:
            if self.hashes[key] != new.hashes.get(key, self.hashes[key]):
                yield f"the {key} changed"

    def changed_probes(self, new: "Manifest") -> Iterator[str]:
        """The arms or functions that no longer give what they gave, rounding aside, as phrases."""
        tolerance = _SAME_MACHINE
        if (self.determinism, self.versions) != (new.determinism, new.versions):
            coarse = self._has_16_bits() or new._has_16_bits()
            tolerance = _OTHER_MACHINE_16_BITS if coarse else _OTHER_MACHINE
        for name, before in self.probes.items():
            if difference := _first_difference(before, new.probes.get(name, before), *tolerance):
                yield f"the behaviour of {name} changed (on the same items, {difference})"

    def _has_16_bits(self) -> bool:
        """TF32 has the 10 bits of float16."""
        named = f"{self.config.get('dtype')} {self.determinism.get('autocast')}"
        return "float16" in named or self.determinism.get("matmul_precision") in ("tf32", "bf16")


def determinism_flags() -> dict[str, str | int | bool]:
    """Torch's settings that can change a result's last digits; none if torch is not loaded."""
    if (torch := sys.modules.get("torch")) is None:
        return {}
    on_gpu = torch.cuda.is_initialized()
    kind = "cuda" if on_gpu else "cpu"
    matmul = torch.backends.cuda.matmul
    flags = {
        "threads": torch.get_num_threads(),
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "autocast": torch.is_autocast_enabled(kind) and str(torch.get_autocast_dtype(kind)),
        "matmul_precision": _precision(matmul if on_gpu else torch.backends.mkldnn, "matmul"),
    }
    if on_gpu:
        flags |= {
            "gpu": torch.cuda.get_device_name(),
            "cudnn_precision": _precision(torch.backends.cudnn, "conv"),
            "cudnn_benchmark": torch.backends.cudnn.benchmark,
            "cudnn_deterministic": torch.backends.cudnn.deterministic,
            "reduced_precision_fp16": matmul.allow_fp16_reduced_precision_reduction,
            "reduced_precision_bf16": matmul.allow_bf16_reduced_precision_reduction,
            "cublas_workspace": os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""),
        }
    return flags


def _precision(backend: Any, operation: str) -> str:
    """That of float32 products. Once `fp32_precision` has been set, reading `allow_tf32` raises."""
    named = getattr(getattr(backend, operation, backend), "fp32_precision", None)
    if named is None:
        named = "tf32" if getattr(backend, "allow_tf32", False) else "ieee"
    return "ieee" if named == "none" else named


def _is_default(name: str, value: Any, *, redone: bool) -> bool:
    """Whether a program that was written before this setting existed would get this value.

    Args:
        redone: Whether no old row will be kept. Then a key that no user can set is let through.
    """
    defaults, kinds = [], [Settings]
    while kinds:
        kind = kinds.pop()
        kinds += kind.__subclasses__()
        if (field := kind.model_fields.get(name)) and not field.is_required():
            defaults.append(to_jsonable_python(field.get_default(call_default_factory=True)))
    return value in (None, "", [], {}, *defaults) or (not defaults and (redone or value is False))


def _first_difference(
    before: Sequence[float | None], after: Sequence[float | None], share: float, floor: float
) -> str | None:
    if len(before) != len(after):
        return f"{len(before)} numbers became {len(after)}"
    # A number near zero, such as a logit, is rounded as coarsely as its neighbours are.
    typical = statistics.median([abs(each) for each in before if each] or [0.0])
    for old, new in zip(before, after, strict=True):
        if old is None or new is None:
            same = old is new
        else:
            same = abs(old - new) <= floor + share * max(abs(old), typical)
        if not same:
            shown = ("no finite number" if each is None else f"{each:.6g}" for each in (old, new))
            return " became ".join(shown)
    return None
