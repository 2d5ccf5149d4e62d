"""A search over layers and strengths on 12 blocks, against the hook loop that does the same."""

import time
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

import nnassay

_TOKENS, _WIDTH, _BLOCKS = 8, 128, 12
_LAYERS = [str(block) for block in range(_BLOCKS)]
_SEARCH = {"layer": _LAYERS, "strength": [1, 2, 4]}
_SIZES = {"fit": 64, "select": 64, "test": 64}

Batch = tuple[Tensor, Tensor]
Vectors = dict[str, Tensor]


def _model() -> nn.Module:
    """Hooks switch off torch's fused encoder layer, so it is off for both sides."""
    torch.backends.mha.set_fastpath_enabled(False)
    options: dict[str, Any] = {"batch_first": True, "norm_first": True}
    blocks = [nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, **options) for _ in _LAYERS]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(_TOKENS * _WIDTH, 2)).eval()


def _says_one(model: nn.Module, batch: Batch) -> Tensor:
    return model(batch[0]).softmax(dim=1)[:, 1]


def _mean_difference(model: nn.Module, batch: Batch) -> Vectors:
    x, y = batch
    with torch.no_grad(), nnassay.capture(model, _LAYERS) as seen:
        model(x)
    return {name: (h[y == 1].mean((0, 1)) - h[y == 0].mean((0, 1))) for name, h in seen.items()}


def _ours(model: nn.Module, data: dict[str, Batch], **options: Any) -> nnassay.Result:
    def add(trial: Any) -> dict[str, Any]:
        layer, strength = trial.setting["layer"], trial.setting["strength"]
        return {layer: lambda h: h + strength * trial.fitted[layer]}

    arm = nnassay.Arm(
        "ours", "treatment", fit=lambda t: _mean_difference(t.model, t.fit), apply=add
    )
    arms = [arm, arm.randomized(draws=options.pop("draws", 19))]
    return nnassay.experiment(
        model, data, arms, search=_SEARCH, metric=_says_one, progress=False, **options
    )


@torch.no_grad()
def _hook_loop(model: nn.Module, data: dict[str, Batch], draws: int = 19) -> list[float]:
    """The test score of the vector, and then of each random one, after a search for each."""

    def score(vectors: Vectors, split: str, layer: str, strength: float) -> float:
        block = model.get_submodule(layer)
        with block.register_forward_hook(lambda _, __, h: h + strength * vectors[layer]):
            return _says_one(model, data[split]).mean().item()

    def randomized(vectors: Vectors) -> Vectors:
        unit = {name: nn.functional.normalize(torch.randn(_WIDTH), dim=0) for name in vectors}
        return {name: unit[name] * vector.norm() for name, vector in vectors.items()}

    fitted, scores = _mean_difference(model, data["fit"]), []
    _says_one(model, data["test"])
    for vectors in [fitted, *(randomized(fitted) for _ in range(draws))]:
        on_select = {each: score(vectors, "select", *each) for each in product(*_SEARCH.values())}
        scores.append(score(vectors, "test", *max(on_select, key=on_select.__getitem__)))
    return scores


def comparisons() -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    model = _model()
    inputs = {split: torch.randn(count, _TOKENS, _WIDTH) for split, count in _SIZES.items()}
    data = {split: (x, (x[:, 0, 0] > 0).long()) for split, x in inputs.items()}
    _ours(model, data, draws=1)  # The first call pays for imports.
    start = time.process_time()
    expected = _hook_loop(model, data)[0]
    baseline = time.process_time() - start
    for halving in (False, True):
        start = time.process_time()
        rows = _ours(model, data, halving=halving).evidence
        seconds = time.process_time() - start
        score = rows.query("arm == 'ours' and split == 'test'")["value"].mean()
        assert halving or abs(score - expected) < 1e-5
        yield {
            "baseline": "a hook loop over 36 settings for each of 20 vectors",
            "halving": halving,
            "ratio": round(baseline / seconds, 2),
            "baseline_seconds": round(baseline, 1),
            "our_seconds": round(seconds, 1),
            "baseline_score": round(expected, 5),
            "our_score": round(score, 5),
        }
