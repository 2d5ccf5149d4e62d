"""How often `experiment` supports a treatment that is pure noise, with a search of 12 settings.

    python benchmarks/experiment_noise.py [SEEDS]

Prints one JSON line. Each seed has a network, items and noise of its own, and the margin is 0.
"""

import json
import sys
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

import nnassay

_WIDTH = 16
_LAYERS = ["0", "2", "4"]
_SEARCH = {"layer": _LAYERS, "strength": [0.25, 0.5, 1, 2]}


def _says_one(model: nn.Module, batch: Tensor) -> Tensor:
    return model(batch).softmax(dim=1)[:, 1]


def _add(trial: Any) -> dict[str, Any]:
    layer, strength = trial.setting["layer"], trial.setting["strength"]
    return {layer: lambda h: h + strength * trial.fitted[layer]}


def _noise(trial: Any) -> dict[str, Tensor]:
    return {layer: torch.randn(_WIDTH) for layer in _LAYERS}


def _verdicts(seed: int) -> dict[str, str]:
    torch.manual_seed(seed)
    layers = [each for _ in _LAYERS for each in (nn.Linear(_WIDTH, _WIDTH), nn.Tanh())]
    model, x = nn.Sequential(*layers, nn.Linear(_WIDTH, 2)), torch.randn(200, _WIDTH)
    noise = nnassay.Arm("noise", "treatment", fit=_noise, apply=_add)
    options = {"search": _SEARCH, "metric": _says_one, "margin": 0, "seed": seed, "progress": False}
    return {
        design: str(nnassay.experiment(model, x, arms, **options).findings[0].verdict)
        for design, arms in (("with its null", [noise, noise.randomized()]), ("alone", [noise]))
    }


if __name__ == "__main__":
    runs = [_verdicts(seed) for seed in range(int(sys.argv[1]) if sys.argv[1:] else 200)]
    counts = {design: Counter(run[design] for run in runs) for design in runs[0]}
    print(json.dumps({"seeds": len(runs), **counts}))
