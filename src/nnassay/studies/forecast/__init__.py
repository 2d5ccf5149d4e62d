"""How well the first 10 steps predict feedback alignment's gap at step 50, by depth and width."""

import os
from typing import Any

import numpy as np

from nnassay._seeds import derive_seed
from nnassay.assays.forecast import BEATS_BASELINE, forecast_with
from nnassay.runs import Result

__all__ = ["CLAIMS", "run"]

CLAIMS = (BEATS_BASELINE,)

_EXAMPLES, _INPUTS, _OUTPUTS = 64, 16, 4
_DEPTHS = (1, 2, 3, 4, 5, 6)
_SETTINGS: dict[str, dict[str, Any]] = {
    "smoke": {"depths": (1, 2), "widths": (32, 64), "inits": 2, "draws": 2},
    "default": {"depths": _DEPTHS, "widths": (32, 64, 128), "inits": 4, "draws": 8},
    "full": {"depths": _DEPTHS, "widths": (32, 64, 128, 256, 512), "inits": 16, "draws": 8},
}


def run(
    size: str, *, out: str | os.PathLike[str], workers: int, settings: dict[str, Any]
) -> Result:
    """Bias-free ReLU networks, on one draw of Gaussian inputs and targets."""
    rng = np.random.default_rng(derive_seed(str(settings.get("seed", 0)), "gaussian data"))
    data = rng.normal(size=(_EXAMPLES, _INPUTS)), rng.normal(size=(_EXAMPLES, _OUTPUTS))
    settings = _SETTINGS[size] | settings | {"measure": True}
    return forecast_with(data, None, settings, out=out, workers=workers, per_cell=False)
