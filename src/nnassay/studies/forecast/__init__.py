"""How well the first 10 steps predict feedback alignment's gap at step 50, by depth and width."""

import os
from typing import Any

import nnassay

__all__ = ["CLAIMS", "run"]

CLAIMS = ("beats-baseline",)

_DEPTHS = (1, 2, 3, 4, 5, 6)
_SETTINGS: dict[str, dict[str, Any]] = {
    "smoke": {"depths": (1, 2), "widths": (32, 64), "inits": 2, "draws": 2},
    "default": {"depths": _DEPTHS, "widths": (32, 64, 128), "inits": 4, "draws": 8},
    "full": {"depths": _DEPTHS, "widths": (32, 64, 128, 256, 512), "inits": 16, "draws": 8},
}


def run(
    size: str, *, out: str | os.PathLike[str], workers: int, settings: dict[str, Any]
) -> nnassay.Result:
    """Bias-free ReLU networks, on one draw of Gaussian inputs and targets."""
    if taken := settings.keys() & {"data", "model", "out"}:
        raise nnassay.InputError(f"There is no setting '{taken.pop()}'. Leave it out.")
    settings = _SETTINGS[size] | settings | {"measure": True, "calibration_only": True}
    return nnassay.forecast("gaussian", out=out, workers=workers, **settings)
