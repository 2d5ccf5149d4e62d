"""The examples that a forecast trains on."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.assays.forecast._config import ForecastConfig
from nnassay.data import load_data_set

_EXAMPLES_OF_A_DATA_SET = 2000


@dataclass(frozen=True)
class Batch:
    """Floating-point inputs, targets of shape (n, outputs), and notes on how they were made."""

    name: str
    x: NDArray[Any]
    y: NDArray[Any]
    notes: tuple[str, ...]


def batch_of(data: Any, config: ForecastConfig) -> Batch:
    """Labels become one-hot rows, and integer inputs such as pixels are standardised."""
    if isinstance(data, str | os.PathLike):
        held, most = load_data_set(data, regression=True), _EXAMPLES_OF_A_DATA_SET
    elif callable(data):
        raise InputError(
            f"The data is a {type(data).__name__}. Give (x, y), a Dataset, a DataLoader, or a "
            "data set's name or path; a model goes second."
        )
    else:
        # Only for these does torch load before the data is checked.
        from nnassay.data.examples import data_set_from

        held = data_set_from(data, None, config.seed, regression=True)
        most = len(held.train.x)
    (x, y), notes = held.train, list(held.notes)
    if len(x) < (least := config.examples or 2):
        raise InputError(f"{held.name} has {len(x):,} example(s), and {least:,} are needed.")
    if (wanted := config.examples or most) < len(x):
        notes.append(f"{wanted:,} of {len(x):,} examples were drawn; `examples` sets how many.")
        rng = np.random.default_rng(derive_seed(config.seed, "examples"))
        chosen = np.sort(rng.choice(len(x), wanted, replace=False))
        x, y = x[chosen], y[chosen]
    if x.dtype.kind != "f":
        x = x.astype(np.float32)
        x = (x - x.mean()) / (x.std() or 1)
        notes.append("The inputs are integers, and were scaled to mean 0 and variance 1.")
    if held.classes:
        y = (y[:, None] == np.arange(len(held.classes))).astype(np.float32)
        notes.append(f"The targets are one-hot rows of {len(held.classes)} classes.")
    return Batch(held.name, x[:, None] if x.ndim == 1 else x, y, tuple(notes))
