"""Reads NumPy's .npz archives, and never their pickles."""

import re
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnassay._errors import InputError, first_line
from nnassay.data.sets._files import check_size
from nnassay.data.sets._set import DataSet, Part, checked

_WORDS = {
    **dict.fromkeys(("x", "images", "inputs", "data", "features"), "x"),
    **dict.fromkeys(("y", "labels", "targets", "target"), "y"),
}
_CHANNELS = (1, 3, 4)
# zipfile raises RuntimeError for a password or an unknown compression, and NumPy parses a header.
_DAMAGE = (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)


def read_npz(path: Path, *, regression: bool) -> DataSet:
    """The arrays `x` and `y`, and `x_test` and `y_test` if they are there."""
    try:
        archive = zipfile.ZipFile(path)
    except _DAMAGE:
        raise InputError(
            f"{path} is not an .npz archive, or is cut short or damaged. Save it with np.savez."
        ) from None
    with archive:
        members = _members(path, archive.namelist())
        arrays = {key: _array(path, archive, member) for key, member in members.items()}
        unused = [Path(name).stem for name in archive.namelist() if name not in members.values()]
    parts = [
        Part(
            _channels_first(arrays[split, "x"]),
            arrays[split, "y"],
            *(f"{path}, array {Path(members[split, kind]).stem!r}" for kind in "xy"),
        )
        for split in ("train", "test")
        if (split, "x") in arrays
    ]
    notes = [f"These arrays of {path.name} were not used: {', '.join(unused)}."] * bool(unused)
    return checked(path.stem, parts, notes=notes, regression=regression)


def _members(path: Path, names: list[str]) -> dict[tuple[str, str], str]:
    """The member that holds each split's x and y, under names like X_train or test_labels."""
    members: dict[tuple[str, str], str] = {}
    for name in names:
        words = set(re.split(r"[_\- ]", name.casefold().removesuffix(".npy")))
        if (kind := _WORDS.get("".join(words - {"train", "test"}))) is not None:
            key = ("test" if "test" in words else "train", kind)
            if members.setdefault(key, name) != name:
                raise InputError(f"{path} has both {members[key]} and {name}. Keep one of them.")
    complete = all(("train", kind) in members for kind in "xy")
    if not complete or len(members) % 2:
        raise InputError(
            f"{path} has the arrays {', '.join(Path(name).stem for name in names)}. Save it with "
            "np.savez(path, x=..., y=...), and with both x_test and y_test or neither."
        )
    return members


def _array(path: Path, archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    source, form = f"{path}, array {Path(member).stem!r}", np.lib.format
    try:
        with archive.open(member) as file:
            old = form.read_magic(file) == (1, 0)
            header = form.read_array_header_1_0 if old else form.read_array_header_2_0
            shape, _, dtype = header(file)
            check_size(source, shape, dtype.itemsize)
            file.seek(0)
            return form.read_array(file, allow_pickle=False)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"{source} cannot be read: {first_line(error)}. Save it again as plain numbers."
        ) from None


def _channels_first(x: NDArray[Any]) -> NDArray[Any]:
    """Images as Keras stores them, (n, H, W) or (n, H, W, channels), as torch wants them."""
    if x.ndim == 3:
        return x[:, None]
    if x.ndim == 4 and x.shape[3] in _CHANNELS and x.shape[1] not in _CHANNELS:
        return x.transpose(0, 3, 1, 2)
    return x
