"""What the readers of data sets share: a folder's visible entries, and the limits on size."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from nnassay._errors import InputError

MAX_BYTES = 8 * 2**30
MAX_EXAMPLES = 10_000_000
_LITTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir"})


def entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's folders and its files by name, without what file managers leave behind."""
    with os.scandir(folder) as found:
        seen = sorted(
            (entry.name, entry.is_dir())
            for entry in found
            if not entry.name.startswith(".") and entry.name.casefold() not in _LITTER
        )
    return (
        [folder / name for name, is_folder in seen if is_folder],
        [folder / name for name, is_folder in seen if not is_folder],
    )


def check_size(source: Path | str, shape: Sequence[int], itemsize: int = 1) -> None:
    """Refuses an array of examples from its shape alone, before any memory is spent on it."""
    size = math.prod(shape) * itemsize
    if size > MAX_BYTES or (shape and shape[0] > MAX_EXAMPLES):
        raise InputError(
            f"{source} holds {shape[0]:,} examples of {size / 2**30:,.1f} GB in all, and the "
            f"limits are {MAX_EXAMPLES:,} and {MAX_BYTES // 2**30} GB. Use fewer or smaller ones."
        )
