"""Switches an add-on for one batch: by the user's context manager, by hooks, or through PEFT."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ContextDecorator, ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeGuard, TypeVar

import torch
from torch import nn

from nnassay._errors import InputError, blamed_on
from nnassay.models import structure_restored
from nnassay.sites import Site, edit, find_module, unwrap

_Found = TypeVar("_Found")

# The ways of starting a LoRA that take a part of each base weight into the adapter.
_REWRITING = ("pissa", "olora", "corda", "loftq", "lora_ga")
# The names under which PEFT looks for the layers to replicate.
_CHAINS = ("layers", "layer", "h")


@dataclass(frozen=True)
class Mode:
    """A way of running the model.

    Attributes:
        name: The argument that it came as, for messages.
        given: A context manager that can be entered again, or a function that makes one. The
            function gets as many of `(model, batch)` as it requires.
        mismatched: Whether its batch is of other items than those being scored.
    """

    name: str
    given: Any
    mismatched: bool = False

    def __post_init__(self) -> None:
        if not (callable(self.given) or isinstance(self.given, AbstractContextManager)):
            raise InputError(
                f"The {self.name} is a {type(self.given).__name__}. Give a function that returns "
                "a context manager."
            )

    @property
    def follows_model(self) -> bool:
        """Whether a copy of it, sent to a worker beside the model, acts on the model's copy."""
        return not inspect.isfunction(self.given) or _required(self.given) > 0

    @property
    def takes_batch(self) -> bool:
        return not isinstance(self.given, AbstractContextManager) and _required(self.given) > 1

    def run(self, model: nn.Module, batch: Any, call: Callable[[], _Found]) -> _Found:
        """The context ends normally if `call` raises, so one that lacks `finally` cleans up too."""
        found: list[_Found] = []
        failures: list[BaseException] = []

        def shielded() -> None:
            try:
                found.append(call())
            except BaseException as error:
                failures.append(error)

        fix = "Correct it; it is entered once for each batch."
        try:
            with blamed_on(f"The {self.name}", fix):
                self._around(shielded, model, batch)
        except InputError:
            if not failures:
                raise
        if failures:
            raise failures.pop()
        return found[0]

    def _around(self, call: Callable[[], None], model: nn.Module, batch: Any) -> None:
        context: Any = self.given
        if isinstance(context, ContextDecorator):
            # What @contextmanager returns can be entered once, but decorates any number of times.
            return context(call)()
        if not isinstance(context, AbstractContextManager):
            context = context(*(model, batch)[: _required(context)])
        if not isinstance(context, AbstractContextManager):
            raise InputError(
                f"The {self.name} returned {type(context).__name__}, and not a context manager. "
                "Write it with @contextlib.contextmanager, and undo its change after the yield."
            )
        with context:
            call()


def switch_for(model: nn.Module, given: Any) -> Mode:
    """The mode that turns the add-on off. By default the add-on is the model's PEFT adapter."""
    if given is None:
        return _peft_switch(model)
    parts = given if isinstance(given, list | tuple | set) else [given]
    if not all(isinstance(part, str | Site | nn.Module) for part in parts):
        return Mode("switch", given)
    sites = [site for part in parts for site in _sites(model, part)]
    if not sites:
        raise InputError("The switch names no module. Give the path of the add-on's module.")
    return Mode("switch", partial(_silenced, list(dict.fromkeys(sites))))


def switch_notes(model: nn.Module) -> Iterator[str]:
    """Says so if switching a PEFT adapter off may not give back its base."""
    for adapter in _adapters(model):
        start = str(getattr(adapter, "init_lora_weights", True))
        rewrites = start.startswith(_REWRITING) or getattr(adapter, "kasa_config", None)
        if rewrites or getattr(adapter, "bias", "none") != "none":
            yield (
                "This adapter changed the base model's own weights or biases, so 'off' is not the "
                "base model. Give the untouched one as base= to compare with that."
            )
    for _, places in replicated_layers(model):
        yield (
            f"This adapter repeats layers, so 'off' ran the base's layers 0 to {len(places) - 1} "
            "once each. If the base had more, give it as base=."
        )


def replicated_layers(model: nn.Module) -> Iterator[tuple[nn.ModuleList, list[int]]]:
    """The chain that a LoRA's `layer_replication` rebuilt, and where each base layer is in it."""
    spans = next(
        filter(None, (getattr(a, "layer_replication", None) for a in _adapters(model))), ()
    )
    if not (copied := [layer for start, end in spans for layer in range(start, end)]):
        return
    chains = [
        module
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
        and path.rpartition(".")[2] in _CHAINS
        and len(module) == len(copied)
    ]
    if len(chains) != 1 or set(copied) != set(range(max(copied) + 1)):
        raise InputError(
            "The adapter's layer_replication left out layers of its base, so it cannot be switched "
            "off. Give the untouched model as base=."
        )
    yield chains[0], [copied.index(layer) for layer in range(max(copied) + 1)]


def _sites(model: nn.Module, part: str | Site | nn.Module) -> list[str | Site]:
    if isinstance(part, Site):
        return [part]
    modules = unwrap(model).named_modules(remove_duplicate=False)
    matches: list[str | Site] = [
        path
        for path, module in modules
        if module is part or (isinstance(part, str) and fnmatchcase(path, part))
    ]
    if isinstance(part, nn.Module):
        if not matches:
            raise InputError(f"The switch's {type(part).__name__} is not a part of the model.")
        return matches
    if not matches:
        find_module(model, part)
    return matches or [part]


@contextmanager
def _silenced(sites: Sequence[str | Site], model: nn.Module) -> Iterator[None]:
    """A path silences every call of its module, and a `Site` the one that it names."""
    with ExitStack() as stack:
        for site in sites:
            if isinstance(site, Site):
                stack.enter_context(edit(model, {site: torch.zeros_like}))
            else:
                stack.enter_context(_every_call_silenced(model, site))
        yield


@contextmanager
def _every_call_silenced(model: nn.Module, path: str) -> Iterator[None]:
    try:
        # To a module that is its own root, each call is a pass of its own.
        with edit(find_module(model, path), {"": torch.zeros_like}):
            yield
    except InputError as error:
        raise InputError(str(error).replace("''", f"'{path}'")) from None


def _peft_switch(model: Any) -> Mode:
    if any(getattr(module, "merged", False) is True for module in model.modules()):
        raise InputError(
            "The adapter is merged into the weights, and switching it off would change them. "
            "Call model.unmerge_adapter() first."
        )
    if not any(_has_switch(each) or _is_adapter_layer(each) for each in model.modules()):
        raise InputError(
            f"The {type(model).__name__} has no PEFT adapter, so there is nothing to switch off. "
            "Give a switch: the add-on's module path, or a context manager. For a fine-tune, give "
            "the model that it started from as base=."
        )
    return Mode("switch", _without_adapters)


@contextmanager
def _without_adapters(model: nn.Module) -> Iterator[None]:
    """Switches off every adapter: a `PeftModel` at any depth, and layers that were injected."""
    with ExitStack() as stack:
        for module in list(model.modules()):
            if _has_switch(module):
                stack.enter_context(module.disable_adapter())
            elif _is_adapter_layer(module) and not module.disable_adapters:
                module.enable_adapters(False)
                stack.callback(module.enable_adapters, True)
        for chain, places in replicated_layers(model):
            stack.enter_context(structure_restored(chain))
            layers = [chain[place] for place in places]
            del chain[:]
            chain.extend(layers)
            for number, layer in enumerate(layers):
                for part in (each for each in layer.modules() if "layer_idx" in vars(each)):
                    vars(part)["layer_idx"] = number
        yield


def _has_switch(module: Any) -> TypeGuard[Any]:
    """A wrapper forwards attributes to what it wraps, so this asks the class."""
    return hasattr(type(module), "disable_adapter")


def _is_adapter_layer(module: Any) -> TypeGuard[Any]:
    return isinstance(getattr(type(module), "disable_adapters", None), property)


def _adapters(model: nn.Module) -> list[Any]:
    """The config of each PEFT adapter in it, wherever it is held."""
    tables = (vars(module).get("peft_config") for module in model.modules())
    return [each for table in tables if isinstance(table, dict) for each in table.values()]


def _required(function: Callable[..., Any]) -> int:
    return sum(
        each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
        for each in inspect.signature(function).parameters.values()
    )
