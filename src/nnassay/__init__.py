"""Test claims about neural networks, with the controls that a strict reviewer would ask for.

The names in `__all__` are the whole public API. Each loads on first use, so that importing
nnassay loads neither torch nor transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nnassay._catalog import load
    from nnassay._errors import InputError
    from nnassay.assays.audit import audit
    from nnassay.assays.compare import compare, plan
    from nnassay.assays.forecast import calibration, forecast
    from nnassay.assays.gradients import assert_gradients, check_gradients
    from nnassay.assays.graft import graft
    from nnassay.assays.graft.activations import graft_activations
    from nnassay.assays.match import assert_match, check_match, check_model
    from nnassay.assays.reliance import reliance
    from nnassay.assays.steer import steer
    from nnassay.evidence import Arm
    from nnassay.experiments.experiment import experiment
    from nnassay.runs import Result, on_ray
    from nnassay.sites import Site, capture, edit
    from nnassay.studies.floating_point.network import FloatNetwork
    from nnassay.training import Rule
    from nnassay.verdicts import Finding

__all__ = [
    "Arm",
    "Finding",
    "FloatNetwork",
    "InputError",
    "Result",
    "Rule",
    "Site",
    "assert_gradients",
    "assert_match",
    "audit",
    "calibration",
    "capture",
    "check_gradients",
    "check_match",
    "check_model",
    "compare",
    "edit",
    "experiment",
    "forecast",
    "graft",
    "graft_activations",
    "load",
    "on_ray",
    "plan",
    "reliance",
    "steer",
]

_HOMES = {
    "Arm": "evidence",
    "Finding": "verdicts",
    "FloatNetwork": "studies.floating_point.network",
    "InputError": "_errors",
    "Result": "runs",
    "Rule": "training",
    "Site": "sites",
    "assert_gradients": "assays.gradients",
    "assert_match": "assays.match",
    "audit": "assays.audit",
    "calibration": "assays.forecast",
    "capture": "sites",
    "check_gradients": "assays.gradients",
    "check_match": "assays.match",
    "check_model": "assays.match",
    "compare": "assays.compare",
    "edit": "sites",
    "experiment": "experiments.experiment",
    "forecast": "assays.forecast",
    "graft": "assays.graft",
    "graft_activations": "assays.graft.activations",
    "load": "_catalog",
    "on_ray": "runs",
    "plan": "assays.compare",
    "reliance": "assays.reliance",
    "steer": "assays.steer",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("nnassay")
    if name not in _HOMES:
        raise AttributeError(f"module 'nnassay' has no attribute {name!r}")
    return getattr(import_module(f"nnassay.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
