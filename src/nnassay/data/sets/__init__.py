"""Labelled examples for training: what `--data` names."""

import os
from pathlib import Path

from nnassay._errors import InputError
from nnassay.data._files import path_of
from nnassay.data.sets._arrays import cifar_batches, idx_files, read_cifar, read_idx, read_npz
from nnassay.data.sets._built_in import BUILT_IN
from nnassay.data.sets._images import entries, read_images
from nnassay.data.sets._set import DataSet, Examples, check_labels, data_set_of, labels_of

__all__ = [
    "BUILT_IN",
    "DataSet",
    "Examples",
    "check_labels",
    "data_set_of",
    "labels_of",
    "load_data_set",
]

_FORMS = (
    f"Give {' or '.join(BUILT_IN)}, an .npz file, or a folder that holds class folders of images, "
    "IDX files or CIFAR-10's binary batches."
)


def load_data_set(source: str | os.PathLike[str], *, regression: bool = False) -> DataSet:
    """A built-in data set by name, or the one in a file or folder.

    Args:
        regression: Whether an `.npz` may hold real-valued targets in place of labels.
    """
    if isinstance(source, str) and source.casefold() in BUILT_IN:
        return BUILT_IN[source.casefold()]()
    path = path_of(source)
    try:
        if path.is_dir():
            return _read_folder(path)
        if not path.exists():
            raise InputError(f"There is no data set '{source}'. {_FORMS}")
        if path.suffix.casefold() != ".npz":
            raise InputError(f"{path} is not a data set; an archive must be unpacked. {_FORMS}")
        return read_npz(path, regression=regression)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror}. Check the path."
        ) from None


def _read_folder(folder: Path) -> DataSet:
    folders, files = entries(folder)
    if idx_files(files):
        return read_idx(folder, files)
    if cifar_batches(files):
        return read_cifar(folder, files)
    # An archive unpacks to one folder, and torchvision keeps its files in MNIST/raw.
    if len(folders) == 1 and folders[0].name.casefold() != "train":
        return _read_folder(folders[0])
    if not folders:
        raise InputError(f"{folder} holds no data set; images need two classes or more. {_FORMS}")
    return read_images(folder, folders)
