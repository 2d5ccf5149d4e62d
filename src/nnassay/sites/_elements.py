"""Takes a tensor out of what a module receives or returns, and puts another in its place."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from nnassay._errors import InputError
from nnassay.sites._site import Site

Change = Callable[[Tensor], Tensor]


def change_element(held: Any, site: Site, change: Change) -> Any:
    """A copy of the container with `change` applied to the site's tensor."""
    if isinstance(held, Tensor) and site.element in (None, 0):
        return change(held)
    parts = _parts(held)
    key = _key(parts, site, type(held).__name__)
    changed = change(parts[key])
    if changed is parts[key]:
        return held
    if isinstance(held, tuple | list):
        values = list((parts | {key: changed}).values())
        return type(held)(*values) if hasattr(held, "_fields") else type(held)(values)
    if isinstance(held, Mapping):
        rebuilt: Any = copy.copy(held)
        rebuilt[key] = changed
        return rebuilt
    return dataclasses.replace(held, **{str(key): changed})


def change_argument(
    args: tuple[Any, ...], kwargs: dict[str, Any], site: Site, change: Change
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments with `change` applied to the site's tensor."""
    parts: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    key = _key(parts, site, "call")
    parts[key] = change(parts[key])
    return tuple(parts[i] for i in range(len(args))), {name: parts[name] for name in kwargs}


def _parts(held: Any) -> dict[Any, Any]:
    if isinstance(held, Mapping):
        return dict(held)
    if isinstance(held, tuple | list):
        return dict(zip(getattr(held, "_fields", range(len(held))), held, strict=True))
    if dataclasses.is_dataclass(held):
        return {field.name: getattr(held, field.name) for field in dataclasses.fields(held)}
    return {}


def _key(parts: dict[Any, Any], site: Site, kind: str) -> Any:
    tensors = [key for key, part in parts.items() if isinstance(part, Tensor)]
    key = next(iter(tensors), None) if site.element is None else site.element
    if key not in parts and isinstance(key, int) and -len(parts) <= key < len(parts):
        key = list(parts)[key]
    if key not in tensors:
        wanted = "" if site.element is None else f" at {site.element!r}"
        fix = f"set element to one of {tensors}" if tensors else "choose another module"
        raise InputError(
            f"The {site.side} of '{site.path}' is a {kind} with no tensor{wanted}; {fix}."
        )
    return key
