"""Reads files of arrays: NumPy's .npz (never its pickles), MNIST's IDX, and CIFAR-10's batches."""

import gzip
import math
import re
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from nnassay._errors import InputError, first_line
from nnassay.data._files import read_text
from nnassay.data.sets._set import DataSet, Part, check_labels, check_size, checked

_NPZ_WORDS = {
    **dict.fromkeys(("x", "images", "inputs", "data", "features"), "x"),
    **dict.fromkeys(("y", "labels", "targets", "target"), "y"),
}
_CHANNELS = (1, 3, 4)
# zipfile raises RuntimeError for a password or an unknown compression, and NumPy parses a header.
_NPZ_DAMAGE = (
    ValueError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
)

_IDX_NAME = re.compile(r"(.*?)(images|labels)[-._]idx\d[-._]\w+(\.gz)?", re.IGNORECASE)
_IDX_TEST = re.compile(r"t10k|test", re.IGNORECASE)
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_BEST_DEFLATION = 1032  # no gzipped file unpacks to more than this times its size

_CIFAR_RECORD = np.dtype([("label", np.uint8), ("image", np.uint8, (3, 32, 32))])
_CIFAR_BATCH = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?", re.IGNORECASE)
_CIFAR_CLASSES = 10


def read_npz(path: Path, *, regression: bool) -> DataSet:
    """The arrays `x` and `y`, and `x_test` and `y_test` if they are there."""
    try:
        archive = zipfile.ZipFile(path)
    except _NPZ_DAMAGE:
        raise InputError(
            f"{path} is not an .npz archive, or is cut short or damaged. Save it with np.savez."
        ) from None
    with archive:
        members = _npz_members(path, archive.namelist())
        for member in members.values():
            with _npz_opened(path, archive, member):
                pass  # every header is checked before any array is read
        arrays = {key: _npz_array(path, archive, member) for key, member in members.items()}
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
    notes = [f"These arrays of {path.name} were not used: {', '.join(unused)}."] if unused else []
    return checked(path.stem, parts, notes=notes, regression=regression)


def _npz_members(path: Path, names: list[str]) -> dict[tuple[str, str], str]:
    """The member that holds each split's x and y, under names like X_train or test_labels."""
    members: dict[tuple[str, str], str] = {}
    for name in names:
        words = set(re.split(r"[_\- ]", name.casefold().removesuffix(".npy")))
        if (kind := _NPZ_WORDS.get("".join(words - {"train", "test"}))) is not None:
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


def _npz_array(path: Path, archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    with _npz_opened(path, archive, member) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


@contextmanager
def _npz_opened(path: Path, archive: zipfile.ZipFile, member: str) -> Iterator[IO[bytes]]:
    """An array's file, if its header announces no more than is allowed, and than it holds."""
    source, form = f"{path}, array {Path(member).stem!r}", np.lib.format
    try:
        with archive.open(member) as file:
            old = form.read_magic(file) == (1, 0)
            header = form.read_array_header_1_0 if old else form.read_array_header_2_0
            shape, _, dtype = header(file)
            check_size(source, shape, dtype.itemsize)
            room = archive.getinfo(member).file_size
            if math.prod(shape) * dtype.itemsize > room and not dtype.hasobject:
                raise EOFError(f"it is too short for the {shape} values that its header announces")
            file.seek(0)
            yield file
    except InputError:
        raise
    except _NPZ_DAMAGE as error:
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


def idx_files(files: Sequence[Path]) -> dict[str, dict[str, Path]]:
    """The images and labels under each prefix, such as `train-`. A plain file hides its .gz."""
    found: dict[str, dict[str, Path]] = {}
    for path in files:
        if match := _IDX_NAME.fullmatch(path.name):
            found.setdefault(match[1].casefold(), {}).setdefault(match[2].casefold(), path)
    return found


def read_idx(folder: Path, files: Sequence[Path]) -> DataSet:
    """The training pair among a folder's files, and the test pair if it is there."""
    pairs = idx_files(files)
    test = [prefix for prefix in pairs if _IDX_TEST.search(prefix)]
    train = [prefix for prefix in pairs if prefix not in test]
    if len(train) != 1 or len(test) > 1:
        raise InputError(
            f"{folder} has IDX files that start with {', '.join(map(repr, pairs))}. Keep one "
            "training pair in it, and at most one pair named t10k or test."
        )
    for path in (path for pair in pairs.values() for path in pair.values()):
        with _idx_opened(path):
            pass  # every header is checked before any array is read
    return checked(folder.resolve().name, [_idx_part(pairs[prefix]) for prefix in train + test])


def _idx_part(pair: dict[str, Path]) -> Part:
    for kind in {"images", "labels"} - pair.keys():
        raise InputError(f"{next(iter(pair.values()))} has no file of {kind} beside it. Add it.")
    x, y = _idx_array(pair["images"]), _idx_array(pair["labels"])
    return Part(x[:, None] if x.ndim == 3 else x, y, str(pair["images"]), str(pair["labels"]))


def _idx_array(path: Path) -> NDArray[Any]:
    with _idx_opened(path) as (file, shape, dtype):
        array = np.empty(shape, dtype)
        if (array.size and file.readinto(array.data) != array.nbytes) or file.read(1):
            raise EOFError(f"it does not hold the {shape} values that its header announces")
        return array


@contextmanager
def _idx_opened(path: Path) -> Iterator[tuple[Any, tuple[int, ...], np.dtype[Any]]]:
    """The file after its header, with the shape and type that the header announces."""
    zipped = path.suffix.casefold() == ".gz"
    try:
        with gzip.open(path) if zipped else path.open("rb") as file:
            zeros, code, axes = struct.unpack(">HBB", file.read(4))
            if zeros or code not in _IDX_TYPES or not 1 <= axes <= 32:
                raise InputError(f"{path} is not an IDX file. If it is gzipped, name it .gz.")
            shape, dtype = (
                struct.unpack(f">{axes}I", file.read(4 * axes)),
                np.dtype(_IDX_TYPES[code]),
            )
            check_size(path, shape, dtype.itemsize)
            room = path.stat().st_size * (_BEST_DEFLATION if zipped else 1)
            if math.prod(shape) * dtype.itemsize > room:
                raise EOFError(f"it is too short for the {shape} values that its header announces")
            yield file, shape, dtype
    except (EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. Fetch it again.") from None


def cifar_batches(files: Sequence[Path]) -> list[Path]:
    """Those files that are named as CIFAR-10 names its batches, binary or pickled."""
    return [path for path in files if _CIFAR_BATCH.fullmatch(path.name)]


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
    records = sum(path.stat().st_size for path in batches) // _CIFAR_RECORD.itemsize
    check_size(folder, (records, _CIFAR_RECORD.itemsize))
    meta = folder / "batches.meta.txt"
    names = read_text(meta).split() if meta.exists() else [str(n) for n in range(_CIFAR_CLASSES)]
    parts = [_cifar_part(folder, paths, len(names)) for paths in (train, test) if paths]
    return checked(folder.resolve().name, parts, names)


def _cifar_part(folder: Path, paths: Sequence[Path], classes: int) -> Part:
    batches = []
    for path in paths:
        if not (size := path.stat().st_size) or size % _CIFAR_RECORD.itemsize:
            raise InputError(
                f"{path} has {size:,} bytes, and a record has {_CIFAR_RECORD.itemsize:,}, so it "
                "was cut short. Fetch it again."
            )
        batches.append(np.memmap(path, _CIFAR_RECORD, mode="r"))
        check_labels(str(path), batches[-1]["label"], classes)
    x, y = (np.concatenate([batch[field] for batch in batches]) for field in ("image", "label"))
    return Part(x, y, str(folder), str(folder))
