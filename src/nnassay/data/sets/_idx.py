"""Reads IDX files, plain or gzipped, as MNIST and its relatives ship them."""

import gzip
import re
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnassay._errors import InputError, first_line
from nnassay.data.sets._files import check_size
from nnassay.data.sets._set import DataSet, Part, checked

_NAME = re.compile(r"(.*?)(images|labels)[-._]idx\d[-._]\w+(\.gz)?", re.IGNORECASE)
_TEST = re.compile(r"t10k|test", re.IGNORECASE)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def idx_files(files: Sequence[Path]) -> dict[str, dict[str, Path]]:
    """The images and labels under each prefix, such as `train-`. A plain file hides its .gz."""
    found: dict[str, dict[str, Path]] = {}
    for path in files:
        if match := _NAME.fullmatch(path.name):
            found.setdefault(match[1].casefold(), {}).setdefault(match[2].casefold(), path)
    return found


def read_idx(folder: Path, files: Sequence[Path]) -> DataSet:
    """The training pair among a folder's files, and the test pair if it is there."""
    pairs = idx_files(files)
    test = [prefix for prefix in pairs if _TEST.search(prefix)]
    train = [prefix for prefix in pairs if prefix not in test]
    if len(train) != 1 or len(test) > 1:
        raise InputError(
            f"{folder} has IDX files that start with {', '.join(map(repr, pairs))}. Keep one "
            "training pair in it, and at most one pair named t10k or test."
        )
    return checked(folder.resolve().name, [_part(pairs[prefix]) for prefix in train + test])


def _part(pair: dict[str, Path]) -> Part:
    for kind in {"images", "labels"} - pair.keys():
        raise InputError(f"{next(iter(pair.values()))} has no file of {kind} beside it. Add it.")
    x, y = _array(pair["images"]), _array(pair["labels"])
    return Part(x[:, None] if x.ndim == 3 else x, y, str(pair["images"]), str(pair["labels"]))


def _array(path: Path) -> NDArray[Any]:
    zipped = path.suffix.casefold() == ".gz"
    try:
        with gzip.open(path) if zipped else path.open("rb") as file:
            zeros, code, axes = struct.unpack(">HBB", file.read(4))
            if zeros or code not in _TYPES or not axes:
                raise InputError(f"{path} is not an IDX file. If it is gzipped, name it .gz.")
            shape = struct.unpack(f">{axes}I", file.read(4 * axes))
            check_size(path, shape, np.dtype(_TYPES[code]).itemsize)
            array = np.empty(shape, _TYPES[code])
            if file.readinto(array.data) != array.nbytes or file.read(1):
                raise EOFError(f"it does not hold the {shape} values that its header announces")
            return array
    except (EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. Fetch it again.") from None
