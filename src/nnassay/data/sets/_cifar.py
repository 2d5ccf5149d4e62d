"""Reads CIFAR-10's binary batches: records of one label byte and a 3 x 32 x 32 image."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnassay._errors import InputError
from nnassay.data._text import read_text
from nnassay.data.sets._files import check_size
from nnassay.data.sets._set import DataSet, Part, check_labels, checked

_RECORD = np.dtype([("label", np.uint8), ("image", np.uint8, (3, 32, 32))])
_BATCH = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?", re.IGNORECASE)
_CLASSES = 10


def cifar_batches(files: Sequence[Path]) -> list[Path]:
    """Those files that are named as CIFAR-10 names its batches, binary or pickled."""
    return [path for path in files if _BATCH.fullmatch(path.name)]


def read_cifar(folder: Path, files: Sequence[Path]) -> DataSet:
    """The training batches among a folder's files, and the test batch if it is there."""
    batches = [path for path in cifar_batches(files) if path.suffix]
    test = [path for path in batches if path.stem.casefold() == "test_batch"]
    train = [path for path in batches if path not in test]
    if not train:
        raise InputError(
            f"{folder} has no data_batch_1.bin. Use CIFAR-10's binary version: the Python "
            "version is pickled, and a pickle can run code."
        )
    records = sum(path.stat().st_size for path in batches) // _RECORD.itemsize
    check_size(folder, (records, _RECORD.itemsize))
    meta = folder / "batches.meta.txt"
    names = read_text(meta).split() if meta.exists() else [str(n) for n in range(_CLASSES)]
    parts = [_part(folder, paths, len(names)) for paths in (train, test) if paths]
    return checked(folder.resolve().name, parts, names)


def _part(folder: Path, paths: Sequence[Path], classes: int) -> Part:
    batches = []
    for path in paths:
        if not (size := path.stat().st_size) or size % _RECORD.itemsize:
            raise InputError(
                f"{path} has {size:,} bytes, and a record has {_RECORD.itemsize:,}, so it was "
                "cut short. Fetch it again."
            )
        batches.append(np.memmap(path, _RECORD, mode="r"))
        check_labels(str(path), batches[-1]["label"], classes)
    x, y = (np.concatenate([batch[field] for batch in batches]) for field in ("image", "label"))
    return Part(x, y, str(folder), str(folder))
