"""Opens a user's text file."""

import os
from pathlib import Path

from nnassay._errors import InputError

MAX_BYTES = 500 * 2**20


def path_of(given: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. `Path.expanduser` would raise for a name like `~draft.csv`."""
    return Path(os.path.expanduser(given))  # noqa: PTH111


def read_text(path: Path) -> str:
    """The file as UTF-8, with or without a byte-order mark."""
    try:
        size = path.stat().st_size
        if size > MAX_BYTES:
            raise InputError(
                f"{path} has {size / 2**20:,.0f} MB, and the limit is {MAX_BYTES // 2**20} MB. "
                "Split the file."
            )
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path} is not UTF-8 text (line {line}). Save it as UTF-8; "
            "in Excel that is the type 'CSV UTF-8'."
        ) from None
