"""Maps from a donor's states to a recipient's.

To add one, write the function `NAME(moments)` in a file `_NAME.py`, and list the name in `KINDS`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nnassay.maps._affine import AffineMap
    from nnassay.maps._moments import Moments

KINDS = ("ridge", "procrustes", "cca", "identity")
"""The search tries the first before the others."""


def fit_map(kind: str, moments: "Moments") -> "AffineMap":
    """A map's file loads on first use, so that the settings can check a name without torch."""
    return getattr(import_module(f"{__name__}._{kind}"), kind)(moments)
