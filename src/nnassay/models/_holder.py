"""The one holder of a user's model: it places it, runs it, and hands it back as it was given."""

import ctypes
import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from operator import methodcaller
from typing import Any, Self, TypeVar

import torch
from torch import nn

from nnassay._errors import InputError
from nnassay.sites import (
    check_placed,
    dtype_name,
    edit,
    place_of,
    placed,
    preserved,
    unwrap,
    weights_hash,
)

MAX_COPIED_BYTES = 4 << 30

_Kept = TypeVar("_Kept")


class Holder:
    """A model that the user gave as a module. A subclass may load one when it is needed.

    Attributes:
        role: What messages call it, such as "donor".
        rivals: Holders that let go of their weights before this one loads its own.
        cache: What was computed from the weights, and goes when they do.
    """

    def __init__(self, role: str, module: nn.Module | None) -> None:
        self.role, self._given = role, module
        self._loaded: Any = None
        self.rivals: Sequence[Holder] = ()
        self.cache: dict[Any, Any] = {}

    @classmethod
    def of(
        cls, model: Any, role: str, device: str | None, dtype: str | None, *, copy: bool = False
    ) -> Self:
        """Raises `InputError` unless the model is a module that is placed as asked.

        Args:
            copy: Whether a copy may be moved there instead. The user's code would not reach one.
        """
        if not isinstance(model, nn.Module):
            raise InputError(
                f"The {role} cannot be a {type(model).__name__}. Give a torch.nn.Module."
            )
        if not copy:
            check_placed(model, role, device, dtype)
        return cls(role, placed(model, device, dtype) if copy else model)

    def __getstate__(self) -> dict[str, Any]:
        """A worker loads what it needs itself."""
        return vars(self) | {"_loaded": None, "cache": {}}

    @property
    def module(self) -> nn.Module:
        """With any wrapper that it came in."""
        assert self._given is not None
        return self._given

    @property
    def name(self) -> str:
        return type(unwrap(self.module)).__name__

    @property
    def device(self) -> str:
        return str(place_of(self.module)[0])

    @property
    def dtype(self) -> str:
        return dtype_name(place_of(self.module)[1])

    def hashes(self) -> dict[str, str]:
        """What tells this model from another, by kind."""
        return {"weights": weights_hash(self.module)}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Evaluation mode without gradients, undone afterwards."""
        self._make_room()
        with evaluating(self.module):
            yield

    def release(self) -> None:
        """Frees its cache, and the weights if they can be loaded again."""
        self.cache.clear()
        if self._loaded is not None and self._given is None:
            self._loaded = None
            free_memory()

    def kept(self, key: Any, make: Callable[[], _Kept]) -> _Kept:
        """What `make` gives, from the cache if it is there."""
        if key not in self.cache:
            self.cache[key] = make()
        return self.cache[key]

    def latest(self, slot: str, key: Any, make: Callable[[], _Kept]) -> _Kept:
        """Likewise, where the slot has room for one key's value only."""
        if slot not in self.cache or self.cache[slot][0] != key:
            self.forget(slot)
            self.cache[slot] = key, make()
        return self.cache[slot][1]

    def forget(self, slot: str) -> None:
        """Frees what `latest` keeps in this slot."""
        self.cache.pop(slot, None)

    def _load(self, load: Callable[[], Any]) -> Any:
        if self._loaded is None:
            self._make_room()
            self._loaded = load()
        return self._loaded

    def _make_room(self) -> None:
        for rival in self.rivals:
            if rival is not self:
                rival.release()


def free_memory() -> None:
    """Hands back what models and tensors that are no longer used still hold, on any device."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
    # glibc would keep the freed weights, and the next model's are mapped from a file beside them.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def is_language_model(given: Any) -> bool:
    """Whether it is a name, a folder or a `(model, tokenizer)` pair."""
    if isinstance(given, tuple | list):
        return len(given) == 2 and isinstance(given[0], nn.Module) and hasattr(given[1], "decode")
    return isinstance(given, str | os.PathLike)


def in_turn(holders: Sequence[Holder]) -> None:
    """From now on, only one of these is in memory at a time."""
    for holder in holders:
        holder.rivals = holders


@contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. The models and torch's generators are restored after."""
    with ExitStack() as stack:
        stack.enter_context(preserved(*models))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for model in models:
            stack.enter_context(structure_restored(model))
            model.eval()
            if not isinstance(model, torch.jit.ScriptModule):
                # Under an edit, even of nothing, a compiled model is eager and sees each change.
                stack.enter_context(edit(model, {}))
        yield


@contextmanager
def structure_restored(model: nn.Module) -> Iterator[None]:
    """Afterwards it has the structure that it had. Meanwhile no parameter starts with a `grad`."""
    saved = SavedStructure(model)
    try:
        for parameter in model.parameters():
            parameter.grad = None
        yield
    finally:
        saved.restore()


class SavedStructure:
    """Each module's class, attributes, submodules and hooks.

    Also each parameter's `grad` and its `requires_grad`, which PEFT's own switch changes.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self.classes = (
            {module: type(module) for module in model.modules()} if model is not None else {}
        )
        outer = [vars(module) for module in self.classes]
        tables = outer + [
            each for held in outer for each in held.values() if isinstance(each, dict)
        ]
        # Most are empty tables of hooks, and a search asks about them for each setting.
        self._empty = [table for table in tables if not table]
        self._tables = [table for table in tables if table]
        self._contents = list(map(dict, self._tables))
        self._entries = _entries(self._contents)
        parameters = model.parameters() if model is not None else ()
        self._parameters = [(each, each.requires_grad, each.grad) for each in parameters]

    def changed(self) -> bool:
        return any(self._empty) or _entries(self._tables) != self._entries

    def restore(self) -> None:
        for module, kind in self.classes.items():
            if type(module) is not kind:
                module.__class__ = kind
        if self.changed():
            contents = [*self._contents, *({} for _ in self._empty)]
            for table, content in zip(self._tables + self._empty, contents, strict=True):
                # An unchanged table is left alone, since some are read-only.
                if (table or content) and _entries([table]) != _entries([content]):
                    table.clear()
                    table.update(content)
        for parameter, requires_grad, grad in self._parameters:
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)
            parameter.grad = grad


def _entries(tables: Sequence[dict[Any, Any]]) -> tuple[list[int], ...]:
    """The identities of their keys and values."""
    parts = tables, map(methodcaller("values"), tables)
    return tuple(list(map(id, chain.from_iterable(each))) for each in parts)


class SavedWeights:
    """A copy of a model's weights, for when the user's code may change them in place.

    Past `MAX_COPIED_BYTES` it keeps a checksum of each, and so can only tell that they changed.
    """

    def __init__(self, model: nn.Module) -> None:
        held = [each for each in (*model.parameters(), *model.buffers()) if not each.is_meta]
        self._copied = sum(each.nbytes for each in held) <= MAX_COPIED_BYTES
        self._saved = [(each, each.data, self._record(each.data)) for each in held]

    def restore(self) -> bool:
        """Whether a parameter had changed. A buffer may change in any forward pass."""
        changed = False
        for weight, storage, record in self._saved:
            counts = isinstance(weight, nn.Parameter)
            changed |= counts and weight.data_ptr() != storage.data_ptr()
            weight.data = storage
            now = storage.cpu() if self._copied else self._record(storage)
            if now.equal(record) or torch.allclose(now, record, 0, 0, equal_nan=True):
                continue
            if not self._copied and counts:
                raise InputError(
                    "An arm changed the model's weights in place, and the model is too large for "
                    "a copy to be kept. Load it again, and have the arm undo its change."
                )
            changed |= counts
            if self._copied:
                storage.copy_(record)
        return changed

    def _record(self, weight: torch.Tensor) -> torch.Tensor:
        return (
            weight.to("cpu", copy=True) if self._copied else weight.sum(dtype=torch.float32).cpu()
        )


def within(context: Any, call: Callable[[Any], Any]) -> Any:
    """Calls `call` with what the context yields.

    The context ends normally if `call` raises, so one that lacks `finally` cleans up too.
    """
    failure: BaseException | None = None
    try:
        with context as yielded:
            try:
                found = call(yielded)
            except BaseException as error:
                failure = error
    finally:
        if failure is not None:
            raise failure
    return found
