"""Results that several runs can share, kept under the user's cache folder up to a size limit."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from nnassay._errors import InputError, RunError
from nnassay.runs._files import expanded
from nnassay.runs._job import Checkpoint, Output

_DEFAULT_GB = "4"
_ENTRY = re.compile(r"\.?nnassay-[0-9a-f]+\.safetensors(\.part)?")


def folder() -> Path:
    return expanded(os.environ.get("NNASSAY_CACHE") or user_cache_path("nnassay", appauthor=False))


def limit() -> int:
    """In bytes. At 0 nothing is read or written."""
    given = os.environ.get("NNASSAY_CACHE_GB") or _DEFAULT_GB
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", given):
        raise InputError(
            f"NNASSAY_CACHE_GB cannot be {given!r}. Give gigabytes, or 0 for no cache."
        )
    return int(float(given) * 1e9)


def entries() -> list[Path]:
    """From the most recently used. Other files in the folder are never touched."""
    own = [path for path in folder().glob("*") if _ENTRY.fullmatch(path.name)]
    return sorted(own, key=lambda path: -path.stat().st_mtime)


def cached(key: str, make: Callable[[], Output]) -> Output:
    """What `make` gives. An entry that is damaged, or cannot be written, only costs the time.

    Args:
        key: A hash of everything that the result depends on.
    """
    room, path = limit(), folder() / f"nnassay-{key}.safetensors"
    entry = Checkpoint(path, key)
    output = (room and entry.load()) or None
    is_new = output is None
    output = output or make()
    if 0 < sum(array.nbytes for array in output.arrays.values()) < room:
        with suppress(OSError, RunError):
            path.parent.mkdir(parents=True, exist_ok=True)
            if is_new:
                entry.save(output)
            path.touch()
            shrink(room)
    return output


def shrink(room: int) -> None:
    """Deletes the least recently used entries, until the rest take at most this many bytes."""
    for path in entries():
        room -= path.stat().st_size or 1
        if room < 0:
            path.unlink(missing_ok=True)
