"""The address of a tensor inside a model."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

from nnassay._errors import InputError


@dataclass(frozen=True)
class Site:
    """A place to capture or edit. A plain string is short for `Site(string)`.

    Attributes:
        path: The module's name, as in `model.named_modules()`.
        side: Whether to take the module's `output` or its `input`.
        element: Which part of a tuple, list or dict, by index or key. On the input side, a
            positional argument's index or a keyword. By default the first tensor.
        call: Which call, counted from 0 within one forward pass of the model, when the module
            is called more than once.
        positions: Which positions along axis 1; by default all. An integer drops that axis.
            During generation they count from the start of the prompt, and negative ones from
            its end, with the key-value cache on or off.
    """

    path: str
    _: KW_ONLY
    side: Literal["input", "output"] = "output"
    element: int | str | None = None
    call: int | None = None
    positions: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.side not in ("input", "output"):
            raise InputError(f"A site's side is 'input' or 'output', not {self.side!r}.")
        if self.call is not None and self.call < 0:
            raise InputError(f"A site's calls count from 0, so call={self.call} names none.")
        if isinstance(self.positions, slice):
            raise InputError("Give a site's positions as an integer, a list or a range.")
        if self.positions is not None:
            plain = np.asarray(self.positions, dtype=int).tolist()
            object.__setattr__(self, "positions", plain if isinstance(plain, int) else tuple(plain))
