"""A data set in memory, and the checks that every one passes, whatever it was read from."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnassay._errors import InputError
from nnassay._seeds import derive_seed, digest

MAX_BYTES = 8 * 2**30
MAX_EXAMPLES = 10_000_000
_TEST_SHARE = 5


class Examples(NamedTuple):
    """Inputs as they were stored, images as (n, channels, height, width), and their targets.

    Targets are int64 labels or, in a data set without classes, real numbers as (n, outputs).
    """

    x: NDArray[Any]
    y: NDArray[Any]


class Part(NamedTuple):
    """Unchecked examples, with how a message names the place of the inputs and of the targets."""

    x: NDArray[Any]
    y: NDArray[Any]
    x_source: str
    y_source: str


@dataclass(frozen=True)
class DataSet:
    """Checked examples.

    Attributes:
        classes: The name of each label. Every class has a training example.
        notes: What was passed over or decided in reading it.
    """

    name: str
    train: Examples
    test: Examples | None
    classes: tuple[str, ...]
    notes: tuple[str, ...] = ()

    @cached_property
    def digest(self) -> str:
        """A hash of the examples, whatever their files were called."""
        arrays = [*self.train, *(self.test or ())]
        return digest([(a.shape, a.dtype.name, hashlib.sha256(a.data).hexdigest()) for a in arrays])

    def with_test(self) -> "DataSet":
        """This data set if it has a test split; otherwise a fifth of each class is held out."""
        if self.test is not None:
            return self
        x, y = self.train
        strata = y if self.classes else np.zeros(len(y), dtype=int)
        order = np.random.default_rng(derive_seed("held out")).permutation(len(y))
        order = order[np.argsort(strata[order], kind="stable")]
        rank = np.arange(len(y)) - np.searchsorted(strata[order], strata[order])
        held = np.zeros(len(y), dtype=bool)
        held[order[rank % _TEST_SHARE == _TEST_SHARE - 1]] = True
        if not held.any():
            raise InputError(
                f"{self.name} has no test split, and no class has the {_TEST_SHARE} examples "
                "needed to hold one out. Add examples."
            )
        note = f"A fifth of each class was held out, as {self.name} has no test split."
        return replace(
            self,
            train=Examples(x[~held], y[~held]),
            test=Examples(x[held], y[held]),
            notes=(*self.notes, note),
        )


def data_set_of(
    train: tuple[ArrayLike, ArrayLike],
    test: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    regression: bool = False,
) -> DataSet:
    """The data set of (inputs, targets) arrays, which keep their layout."""
    parts = [
        Part(np.asarray(pair[0]), np.asarray(pair[1]), f"The {split} x", f"The {split} y")
        for split, pair in (("training", train), ("test", test))
        if pair is not None
    ]
    return checked("the data", parts, regression=regression)


def checked(
    name: str,
    parts: Sequence[Part],
    classes: Sequence[str] | None = None,
    notes: Sequence[str] = (),
    *,
    regression: bool = False,
) -> DataSet:
    """The data set of a training part and perhaps a test part.

    Args:
        classes: By default, the numbers from 0 to the largest training label.
        regression: Whether floating-point targets, and several for an example, are real values.
    """
    for part in parts:
        _check_arrays(part, parts[0])
    if regression and (parts[0].y.dtype.kind == "f" or parts[0].y[0].size > 1):
        targets, classes = [part.y.reshape(len(part.y), -1).astype(float) for part in parts], ()
    else:
        targets = [labels_of(part.y_source, part.y) for part in parts]
        classes = _classes(parts, targets, classes)
    splits = [
        Examples(np.require(part.x, part.x.dtype.newbyteorder("="), ["C", "W"]), y)
        for part, y in zip(parts, targets, strict=True)
    ]
    return DataSet(name, splits[0], splits[1] if splits[1:] else None, classes, tuple(notes))


def _check_arrays(part: Part, train: Part) -> None:
    for array, source in ((part.x, part.x_source), (part.y, part.y_source)):
        if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
            raise InputError(
                f"{source} holds {array.dtype} values of shape {array.shape}. It must hold "
                "numbers, with one row for each example."
            )
        if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
            raise InputError(
                f"{source}: example {np.unravel_index(finite.argmin(), array.shape)[0]} holds NaN "
                "or an infinity. Correct or remove it."
            )
    if len(part.x) != len(part.y):
        raise InputError(
            f"{part.x_source} has {len(part.x):,} examples, and {part.y_source} has "
            f"{len(part.y):,}. Give one target for each example."
        )
    if part.x.shape[1:] != train.x.shape[1:] or part.y[0].size != train.y[0].size:
        raise InputError(
            f"{part.x_source} has examples of shape {part.x.shape[1:]} with {part.y[0].size} "
            f"target(s), and {train.x_source} of {train.x.shape[1:]} with {train.y[0].size}. "
            "Make them alike."
        )


def labels_of(source: str, y: NDArray[Any]) -> NDArray[np.int64]:
    """Whole numbers or one-hot rows, as labels."""
    y = y.reshape(len(y), -1)
    if y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        return y.argmax(axis=1).astype(np.int64)
    if y.shape[1] > 1 or (y.dtype.kind == "f" and (y != y.round()).any()):
        raise InputError(
            f"{source} does not hold class labels. Give each example one whole number, "
            "or a one-hot row."
        )
    return y[:, 0].astype(np.int64)


def _classes(
    parts: Sequence[Part], labels: Sequence[NDArray[np.int64]], names: Sequence[str] | None
) -> tuple[str, ...]:
    """The classes' names, once every label is one of them and each has a training example."""
    present = np.unique(labels[0])
    count = len(names) if names else int(present[-1]) + 1
    for part, y in zip(parts, labels, strict=True):
        check_labels(part.y_source, y, count)
    if len(present) < count:
        empty = int(np.argmax(np.append(present, -1) != np.arange(len(present) + 1)))
        raise InputError(
            f"{parts[0].y_source} has no example of class {names[empty] if names else empty}, "
            f"and its labels run from {present[0]} to {present[-1]}. Number the classes from 0 "
            "without gaps, and give each an example."
        )
    if count < 2:
        raise InputError(f"{parts[0].y_source} has one class only. Give two or more.")
    return tuple(names or map(str, range(count)))


def check_labels(source: str, labels: NDArray[Any], classes: int) -> None:
    """Refuses a label that is no class."""
    if (outside := (labels < 0) | (labels >= classes)).any():
        at = int(outside.argmax())
        raise InputError(
            f"{source}: example {at} has the label {labels[at]}, and the classes are 0 to "
            f"{classes - 1}. Correct or remove it."
        )


def check_size(source: Path | str, shape: Sequence[int], itemsize: int = 1) -> None:
    """Refuses an array of examples from its shape alone, before any memory is spent on it."""
    size = math.prod(shape) * itemsize
    if size > MAX_BYTES or (shape and shape[0] > MAX_EXAMPLES):
        raise InputError(
            f"{source} holds {shape[0]:,} examples of {size / 2**30:,.1f} GB in all, and the "
            f"limits are {MAX_EXAMPLES:,} and {MAX_BYTES // 2**30} GB. Use fewer or smaller ones."
        )
