"""Six learning rules on a residual MLP, a sweep of the penalty, and DFA on a ViT and a ResNet."""

import os
from collections.abc import Iterator
from typing import Any

import nnassay

__all__ = ["CLAIMS", "run"]

CLAIMS = (
    "stays-finite",
    "scale-stable",
    "reference-valid",
    "no-drift",
    "depth-useful",
    "credit-aligned",
)

_SWEEP = {"penalties": (0, 1e-4, 1e-2)}
_ON_MLP: dict[str, dict[str, Any]] = {
    "bp": _SWEEP,
    "fa": {},
    "dfa": _SWEEP,
    "dfa-raw": {},
    "ep": {},
    "state-bridge": _SWEEP,
    "credit-bridge": _SWEEP,
}
_ON_OTHERS = ("bp", "dfa")

_DATA = {"smoke": "digits", "default": "mnist1d"}
_SIZES: dict[str, dict[str, Any]] = {
    "smoke": {"seeds": 2, "depth": 1, "epochs": 1, "batch_size": 512, "examples": 40, "probe": 8},
    "default": {"epochs": 10, "probe": 64},
    "full": {"epochs": 100, "rate": 1e-3, "augment": True},
}
_WIDTHS = {
    "smoke": {"mlp": 8, "vit": 8, "resnet": 4},
    "default": {"mlp": 64, "vit": 24, "resnet": 16},
    "full": {"mlp": 256, "vit": 128, "resnet": 64},
}


def run(
    size: str, *, out: str | os.PathLike[str], workers: int, settings: dict[str, Any]
) -> nnassay.Result:
    """The setting `data` names the data set, which `full` needs; the rest are the audit's own."""
    own = dict(settings)
    data = own.pop("data", _DATA.get(size))
    if not isinstance(data, str):
        raise nnassay.InputError(
            "The full study trains on CIFAR-10, which nnassay does not download. Give --config a "
            'file with the line: data = "FOLDER"'
        )
    if "architecture" in own:
        raise nnassay.InputError(
            "The study trains all three architectures. For one, use `nnassay audit`."
        )
    if taken := own.keys() & {"model", "out"}:
        raise nnassay.InputError(f"There is no setting '{taken.pop()}'. Leave it out.")
    rules = [(rule, {k: own.get(k, v) for k, v in its.items()}) for rule, its in _rules(size)]
    return nnassay.audit(rules, data, out=out, workers=workers, **_SIZES[size] | own)


def _rules(size: str) -> Iterator[tuple[str, dict[str, Any]]]:
    on_mlp = _ON_MLP | ({"ep-displacement": _SWEEP} if size == "full" else {})
    for network, width in _WIDTHS[size].items():
        for rule in on_mlp if network == "mlp" else _ON_OTHERS:
            sweep = on_mlp[rule] if network == "mlp" else {}
            yield rule, {"architecture": network, "width": width} | sweep
