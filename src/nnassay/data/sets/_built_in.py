"""Two small data sets that need no download."""

import random
from collections.abc import Callable

import numpy as np

from nnassay.data.sets._set import DataSet, Part, checked


def _digits() -> DataSet:
    """scikit-learn's copy of the UCI handwritten digits, by Alpaydin and Kaynak."""
    from sklearn.datasets import load_digits

    held = load_digits()
    images = held.images[:, None].astype(np.uint8)
    return checked("digits", [Part(images, held.target, "digits", "digits")])


def _mnist1d() -> DataSet:
    """Greydanus's MNIST-1D, made by its own generator."""
    from mnist1d.data import make_dataset

    # The generator seeds both global streams, which are the user's.
    python, numpy = random.getstate(), np.random.get_state()
    try:
        made = make_dataset()
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
    parts = [
        Part(made[f"x{split}"].astype(np.float32), made[f"y{split}"], "mnist1d", "mnist1d")
        for split in ("", "_test")
    ]
    return checked("mnist1d", parts)


BUILT_IN: dict[str, Callable[[], DataSet]] = {"digits": _digits, "mnist1d": _mnist1d}
