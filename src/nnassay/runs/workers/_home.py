"""Lets a worker on another machine use files that lie with the main process, its home.

The worker asks, and the main process reads or writes. So there is still one writer, and no disk
need be shared.
"""

import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from nnassay._seeds import digest
from nnassay.runs._files import expanded, locked, write_whole
from nnassay.runs._job import Artifact, Checkpoint, Output

ask_home: ContextVar[Callable[[Callable[[], Any]], Any]] = ContextVar("ask_home")
"""Has the main process make a call, and returns the result. Set only in a worker on Ray."""

_CHUNK = 64 << 20
# A trainer's folder also holds pickles, which are never read and can be larger than the model.
_PICKLES = {".bin", ".ckpt", ".pkl", ".pt", ".pth"}

_Listing = list[tuple[str, int, int]]


def _at_home(function: Callable[..., Any], *arguments: Any) -> Any:
    return ask_home.get()(partial(function, *arguments))


class HomeArtifact(Artifact):
    """Only the arrays that a job asks for travel."""

    def __getitem__(self, name: str) -> NDArray[Any]:
        return _at_home(Artifact(self.path).__getitem__, name)

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        return _at_home(attrgetter("arrays"), Artifact(self.path))

    @property
    def facts(self) -> dict[str, Any]:
        return _at_home(attrgetter("facts"), Artifact(self.path))


class HomeCheckpoint(Checkpoint):
    """It outlives the worker's machine, so that any other worker can go on from it."""

    def save(self, so_far: Output) -> None:
        if self.path is not None:
            _at_home(Checkpoint(self.path, self.owner).save, so_far)

    def load(self) -> Output | None:
        return _at_home(Checkpoint(self.path, self.owner).load)


def folder_here(name: str | os.PathLike[str]) -> str:
    """Where this process can read the model's folder that the main process calls `name`.

    A machine that lacks the same files at the same path gets a copy, once, in its cache. A name
    that is no folder, such as one on the hub, comes back as it is.
    """
    if ask_home.get(None) is None:
        return os.fspath(expanded(name) if os.fspath(name).startswith("~") else name)
    folder = _at_home(_absolute, name)
    listing = _at_home(_listing, folder)
    if not listing:
        return os.fspath(name)
    return str(folder if _listing(folder) == listing else _copy(folder, listing))


def _absolute(name: str | os.PathLike[str]) -> Path:
    return expanded(name).absolute()


def _listing(folder: Path) -> _Listing:
    """Each file's name, size and time of change."""
    files = [each for each in folder.glob("[!.]*") if each.suffix not in _PICKLES]
    return sorted((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file())


def _copy(folder: Path, listing: _Listing) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    copy = cache / "nnassay" / digest(str(folder), listing)
    with locked(copy, wait=True):
        for name, size, _ in listing:
            if not (copy / name).exists():
                write_whole(copy / name, partial(_fetch, folder / name, size))
    return copy


def _fetch(source: Path, size: int, target: Path) -> None:
    with target.open("wb") as file:
        for start in range(0, size, _CHUNK):
            file.write(_at_home(_read, source, start))


def _read(source: Path, start: int) -> bytes:
    with source.open("rb") as file:
        file.seek(start)
        return file.read(_CHUNK)
