"""The address of a tensor inside a model, and how it is followed to a module and an element."""

import copy
import dataclasses
import difflib
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor, jit, nn

from nnassay._errors import InputError


@dataclass(frozen=True, repr=False)
class Span:
    """A slice of positions, in a form that can be hashed and written as JSON."""

    start: int | None
    stop: int | None

    def __repr__(self) -> str:
        return f"slice({self.start}, {self.stop})"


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
        positions: Which tokens, as an integer (which drops that axis), a list or a slice; by
            default the whole tensor. They count each sequence's real tokens, and no padding.
            Negative ones count from the prompt's end, also during generation. So `slice(1, None)`
            is every token but the first, and `slice(-1, None)` is the prompt's last token and all
            that are generated. In a model that has no tokens, they index axis 1.
    """

    path: str
    _: KW_ONLY
    side: Literal["input", "output"] = "output"
    element: int | str | None = None
    call: int | None = None
    positions: int | Sequence[int] | slice | Span | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.path, str):
            raise InputError(
                f"A site is a module's name, as in model.named_modules(), and not a "
                f"{type(self.path).__name__}."
            )
        if self.side not in ("input", "output"):
            raise InputError(f"A site's side is 'input' or 'output', not {self.side!r}.")
        if self.call is not None and self.call < 0:
            raise InputError(f"A site's calls count from 0, so call={self.call} names none.")
        if self.positions is not None:
            object.__setattr__(self, "positions", _hashable(self.positions))

    def tokens(self, prompt: int, length: int) -> list[int]:
        """The tokens that it names, from 0, in a sequence whose first `prompt` tokens were given.

        An integer or a list may name some that the sequence lacks.

        Examples:
            >>> Site("h.0", positions=slice(-1, None)).tokens(prompt=3, length=5)
            [2, 3, 4]
        """
        named: Any = Span(None, None) if self.positions is None else self.positions
        if not isinstance(named, Span):
            return [i if i >= 0 else prompt + i for i in np.atleast_1d(named).tolist()]
        start, stop = (
            i if i is None or i >= 0 else max(prompt + i, 0) for i in (named.start, named.stop)
        )
        return list(range(length)[start:stop])


def _hashable(positions: Any) -> int | tuple[int, ...] | Span:
    """A mapping is what `dataclasses.asdict` makes of a `Span`."""
    try:
        if isinstance(positions, Mapping):
            positions = Span(**positions)
        if isinstance(positions, slice | Span):
            if getattr(positions, "step", None) in (None, 1):
                ends = (positions.start, positions.stop)
                return Span(*(None if end is None else operator.index(end) for end in ends))
        else:
            given = np.asarray(positions)
            if given.ndim < 2 and given.size and given.dtype != bool and not (given % 1).any():
                plain = given.astype(int).tolist()
                return plain if isinstance(plain, int) else tuple(plain)
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"A site's positions cannot be {positions!r}. Give an integer, a list of them, or a slice "
        "with no step."
    )


# From a path to its module


def wrappers(model: nn.Module) -> list[nn.Module]:
    """The model, then what `torch.compile`, `DataParallel` or PEFT holds inside it, and so on."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, and is a {type(model).__name__}.")
    if isinstance(model, jit.ScriptModule):
        raise InputError(
            f"The TorchScript module {model.original_name} runs no Python hooks. Pass the "
            "nn.Module that it was made from."
        )
    inner = model._modules.get("_orig_mod")
    if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
        raise InputError(
            "DataParallel runs a copy of the model on each device, so a site would see only "
            "part of a batch. Pass model.module, and call that."
        )
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        inner = model.module
    elif hasattr(type(model), "get_base_model"):
        inner = model.get_base_model()  # type: ignore[operator]
    return [model] if inner is None or inner is model else [model, *wrappers(inner)]


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside all wrappers."""
    return wrappers(model)[-1]


def find_module(model: nn.Module, path: str) -> nn.Module:
    """The module at `path`, which may be written with or without a wrapper's prefix."""
    return modules_down_to(wrappers(model), path)[-1]


def modules_down_to(roots: list[nn.Module], path: str) -> list[nn.Module]:
    """A model's wrappers, then each module that holds the one at `path`, and last that one."""
    for root in roots:
        chain: list[Any] = [root]
        for name in path.split(".") if path else ():
            chain.append(getattr(chain[-1], name, None))
        if all(isinstance(each, nn.Module) for each in chain):
            return [each for each in roots if each not in chain[1:]] + chain[1:] if path else [root]
    root = roots[-1]
    modules = dict(root.named_modules(remove_duplicate=False))
    parent = path.rpartition(".")[0]
    prefix = f"{parent}." if parent else ""
    children = [prefix + name for name in modules[parent]._modules] if parent in modules else []
    if children and all(name.removeprefix(prefix).isdigit() for name in children):
        hint = f"its blocks are {children[0]} to {children[-1]}"
    elif near := [name for name in modules if name.endswith(f".{path}")][:3] or (
        difflib.get_close_matches(path, modules)
    ):
        hint = f"the nearest names are {', '.join(near)}"
    else:
        hint = "model.named_modules() lists the names"
    raise InputError(f"No module '{path}' in {type(root).__name__}; {hint}.")


# From what a module receives or returns to the site's tensor, and back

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
