"""Writes a file whole or not at all."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError

from nnassay._errors import RunError, first_line


def write_whole(target: Path, fill: Callable[[Path], object]) -> None:
    """Fills a dot-file, which readers pass over, and renames it into place."""
    part = target.with_name(f".{target.name}.part")
    try:
        target.parent.mkdir(exist_ok=True)
        fill(part)
        with part.open("r+b") as written:
            os.fsync(written.fileno())
        part.replace(target)
    except (OSError, SafetensorError) as error:
        with suppress(OSError):
            part.unlink()
        raise cannot_write(target, error) from None


def cannot_write(target: Path, error: Exception) -> RunError:
    return RunError(
        f"Cannot write {target}: {first_line(error)}. Make room and run the same command again; "
        "finished jobs are kept."
    )
