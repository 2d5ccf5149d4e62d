"""Test claims about neural networks, with the controls that a strict reviewer would ask for.

The names in `__all__` are the whole public API. Each loads on first use, so that importing
nnassay loads neither torch nor transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nnassay._catalog import load
    from nnassay._errors import InputError
    from nnassay.assays.compare import compare
    from nnassay.assays.graft import graft
    from nnassay.runs import Result
    from nnassay.sites import Site, capture, edit
    from nnassay.verdicts import Finding

__all__ = [
    "Finding",
    "InputError",
    "Result",
    "Site",
    "capture",
    "compare",
    "edit",
    "graft",
    "load",
]

_HOMES = {
    "Finding": "verdicts",
    "InputError": "_errors",
    "Result": "runs",
    "Site": "sites",
    "capture": "sites",
    "compare": "assays.compare",
    "edit": "sites",
    "graft": "assays.graft",
    "load": "_catalog",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("nnassay")
    if name not in _HOMES:
        raise AttributeError(f"module 'nnassay' has no attribute {name!r}")
    return getattr(import_module(f"nnassay.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
