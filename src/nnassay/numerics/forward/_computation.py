"""One of two computations that should match: its plain outputs, and its precise ones."""

import copy
import dataclasses
import inspect
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nnassay._errors import InputError, blamed_on, first_line
from nnassay._seeds import derive_seed
from nnassay.numerics._distances import as_real, distance, spacing
from nnassay.numerics._internals import pytree
from nnassay.numerics._shadows import WIDE
from nnassay.numerics._state import check_device
from nnassay.numerics._tape import Tape, Value
from nnassay.numerics.forward._precise import (
    FirstPass,
    PreciseRun,
    SeesCompiledCode,
    Workspace,
    differing,
    half_ulp,
)

Outputs = dict[str, Tensor]
"""A function's results, by their path in whatever it returned."""


@dataclass(frozen=True)
class Run:
    """One call under a `PreciseRun`.

    Attributes:
        real: The outputs in their own dtypes.
        true: Their shadows.
        ends: The outputs on the tape, if there is one.
    """

    mode: PreciseRun
    real: Outputs
    true: Outputs
    ends: dict[str, Value]


class Computation:
    """A function with its inputs. Each call starts from the same state, and restores it.

    Attributes:
        plain: Its outputs with nothing of ours in the way.
        ignored: The paths of the results that are neither tensors, numbers nor text.
        repeats: Whether two calls give the same outputs.
        compiled: Whether any of it runs under `torch.compile`.
        random: Whether it draws random numbers.
        blind: Why no shadow can follow it, if none can. Its outputs are then all that is seen.

    Raises:
        InputError: It is no function, it raises, or it returns no numbers.
    """

    def __init__(self, role: str, fn: Callable[..., Any], inputs: Any, workspace: Workspace):
        if not callable(fn):
            raise InputError(f"The {role} is a {type(fn).__name__}. Give a function or a module.")
        self.role, self._fn, self.workspace = role, fn, workspace
        if not isinstance(inputs, tuple | list | Mapping):
            inputs = (inputs,)
        self.inputs = dict(inputs) if isinstance(inputs, Mapping) else tuple(inputs)
        pytree.tree_map_only(Tensor, check_device, self.inputs)
        self.ignored: list[str] = []
        self.blind, self.random, self._generators = "", False, b""
        for each in _named_by(fn):
            if isinstance(each, nn.Module):
                workspace.state.watch(each)
            elif isinstance(each, Optimizer):
                workspace.state.watch_optimizer(each)
            elif isinstance(each, LRScheduler):
                workspace.state.watch_scheduler(each)
        first, observed = FirstPass(workspace), None
        try:
            with workspace.state.watching():
                observed = self._call(first)[0]
        except InputError as error:  # If the function itself is at fault, the next call says so.
            self.blind = _why(error)
        self.plain = self._call()[0]
        self.compiled, self._draws = first.compiled, first.draws
        self.random |= bool(first.draws)
        faithful = observed is not None and _same(observed, self.plain)
        self.repeats = faithful or _same(self._call()[0], self.plain)
        self.precise = self._first_precise(None if faithful else observed)

    @cached_property
    def eps(self) -> float:
        """The spacing of the coarsest dtype that it computes in."""
        given = pytree.tree_leaves(self.inputs) if self.blind else []
        ends = [each.dtype for each in [*self.plain.values(), *given] if isinstance(each, Tensor)]
        return spacing({torch.float64, *self.precise.mode.dtypes, *(WIDE.keys() & ends)})

    def draws_like(self, other: "Computation") -> bool:
        return (
            self._generators == other._generators
            and len(self._draws) == len(other._draws)
            and all(map(_equal, self._draws, other._draws))
        )

    def run(self, *, taped: bool = False, jitter: int | None = None, **options: Any) -> Run:
        """A precise run. `options` are those of `PreciseRun`.

        Args:
            jitter: A seed, with which `jittered` inputs stand in for the given ones.
        """
        tape = Tape(self.workspace.state.paths) if taped else None
        mode = PreciseRun(self.workspace, tape=tape, **options)
        if not self.blind:
            return Run(mode, *self._call(mode, jitter))
        real = self.plain if jitter is None else self.jittered(jitter)
        mode.given([])
        return Run(mode, *_precise_outputs(mode, real))

    def jittered(self, seed: int) -> Outputs:
        """Its plain outputs on inputs a few units in the last place away, which round otherwise.

        If no input is a real number, the modules' weights move instead.
        """
        return self._call(None, seed)[0]

    def _first_precise(self, observed: Outputs | None) -> Run:
        """`observed` are the outputs under a dispatch mode, where they are not the plain ones."""
        if not self.blind:
            try:
                run = self.run()
            except InputError as error:
                self.blind = _why(error)
            else:
                if observed is None or (not self.compiled and self._rounds_alike(run, observed)):
                    return run
                self.blind = "it computes something else while its operations are watched"
        return self.run()

    def _rounds_alike(self, run: Run, observed: Outputs) -> bool:
        """A few of PyTorch's own functions take another route under a dispatch mode."""
        return _shapes(observed) == _shapes(self.plain) == _shapes(run.true) and all(
            distance(as_real(self.plain[name]), as_real(true))
            <= 4 * distance(as_real(observed[name]), as_real(true))
            + spacing([observed[name].dtype])
            for name, true in run.true.items()
            if true.dtype in WIDE and true.numel()
        )

    def _call(
        self, mode: SeesCompiledCode | None = None, jitter: int | None = None
    ) -> tuple[Outputs, Outputs, dict[str, Value]]:
        seed, state = self.workspace.seed, self.workspace.state
        with state.repeatably(seed):
            inputs, tensors = _copied(self.inputs)
            if jitter is not None:
                _jitter(tensors, state.roots, jitter)
            args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
            random.seed(seed)
            np.random.seed(seed % 2**32)
            before = _generators()
            if mode:
                mode.given(tensors)
            fix = "Both sides must run on the given inputs."
            with blamed_on(f"The {self.role}", fix), mode or nullcontext():
                result = self._fn(*args, **kwargs)
            if mode is None and jitter is None:
                self._generators = _generators()
                self.random = self._generators != before
            self.ignored = []
            outputs = dict(_flattened(result, "output", self.ignored))
            if not any(each.numel() for each in outputs.values()):
                raise InputError(
                    f"The {self.role} returned a {type(result).__name__} with no numbers in it. "
                    "Return the tensors that should match."
                )
            if isinstance(mode, PreciseRun):
                return _precise_outputs(mode, outputs)
            return {name: each.clone() for name, each in outputs.items()}, {}, {}


def _precise_outputs(mode: PreciseRun, real: Outputs) -> tuple[Outputs, Outputs, dict[str, Value]]:
    """Copies, since an output may be a buffer that is about to be restored."""
    true = {name: mode.true(each) for name, each in real.items()}
    ends = {name: mode.tape.value(real[name], true[name]) for name in real if mode.tape}
    if mode.tape:
        mode.tape.outlive(mode.workspace.stored)
    real, true = ({name: each.clone() for name, each in side.items()} for side in (real, true))
    mode.shadows.clear()
    return real, true, ends


def _flattened(value: Any, path: str, ignored: list[str]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        if value.is_meta:
            raise InputError(f"{path} is on the meta device, and has no values. Return real ones.")
        value = value.detach()
        value = value.to_padded_tensor(0) if value.is_nested else value.to_dense()
        yield path, _comparable(value)
    elif isinstance(value, str):
        yield path, torch.tensor(list(value.encode()), dtype=torch.uint8)
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from _flattened(each, f"{path}[{key!r}]", ignored)
    elif dataclasses.is_dataclass(value):
        for each in dataclasses.fields(value):
            yield from _flattened(getattr(value, each.name), f"{path}[{each.name!r}]", ignored)
    elif isinstance(value, list | tuple) and not (value and all(_is_number(x) for x in value)):
        for i, each in enumerate(value):
            yield from _flattened(each, f"{path}[{i}]", ignored)
    elif isinstance(value, list | tuple | Number) or hasattr(value, "__array__"):
        array = np.array(value)
        if array.dtype.kind in "biufc":
            widest = {"g": np.float64, "G": np.complex128}.get(array.dtype.char, array.dtype.type)
            yield path, _comparable(torch.from_numpy(array.astype(widest, copy=False)))
        else:
            ignored.append(f"{path} (an array of {array.dtype})")
    elif value is not None:
        ignored.append(f"{path} (a {type(value).__name__})")


def _comparable(tensor: Tensor) -> Tensor:
    """Widened, if PyTorch has little arithmetic for its dtype."""
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return tensor.long()
    return tensor.float() if tensor.is_floating_point() and tensor.dtype not in WIDE else tensor


def _is_number(value: Any) -> bool:
    return isinstance(value, Number)


def _copied(inputs: Any) -> tuple[Any, list[Tensor]]:
    """A copy with the same strides and the same sharing, caches included; and its tensors."""
    memo: dict[int, Any] = {}

    def copy_of(value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in memo:
                own = copy.deepcopy(value.detach(), memo)
                memo[id(value)] = own.requires_grad_(value.requires_grad)
            return memo[id(value)]
        if callable(value):
            return value
        try:
            return copy.deepcopy(value, memo)
        except (TypeError, RuntimeError, copy.Error):  # Such as an open file.
            return value

    copied = pytree.tree_map_only(object, copy_of, inputs)
    return copied, list(dict.fromkeys(x for x in memo.values() if isinstance(x, Tensor)))


def _jitter(inputs: list[Tensor], modules: list[nn.Module], seed: int) -> None:
    """Whole numbers are left alone, since they may be labels or a mask."""

    def movable(tensors: Iterable[Tensor]) -> list[Tensor]:
        dense = (x for x in tensors if x.is_floating_point() and x.layout is torch.strided)
        return [each for each in dict.fromkeys(dense) if each.detach().frac().nan_to_num().any()]

    generator = torch.Generator().manual_seed(derive_seed("jitter", seed))
    for each in movable(inputs) or movable(p for module in modules for p in module.parameters()):
        values = each.detach().double()
        steps = torch.randint(-2, 3, each.shape, generator=generator).to(each.device)
        each.data = (values + 2 * steps * half_ulp(values, each.dtype)).to(each.dtype)


def _named_by(fn: Any) -> list[Any]:
    """What it is, belongs to or names, so that a block is known by its path in the whole."""
    fn = (
        inspect.unwrap(fn.func if isinstance(fn, partial) else fn)
        if not isinstance(fn, nn.Module)
        else fn
    )
    near = [fn, getattr(fn, "__self__", None)]
    if inspect.isfunction(fn):
        with suppress(ValueError):  # A name in its closure has no value yet.
            named = inspect.getclosurevars(fn)
            near += [*named.nonlocals.values(), *named.globals.values()]
    return near


def _generators() -> bytes:
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    states = [each.numpy().tobytes() for each in (torch.get_rng_state(), *gpus)]
    numpy: Any = np.random.get_state()
    return b"".join([*states, numpy[1].tobytes(), repr((numpy[2:], random.getstate())).encode()])


def _shapes(outputs: Outputs) -> dict[str, torch.Size]:
    return {name: each.shape for name, each in outputs.items()}


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and not differing(first, second.to(first.device)).any()


def _same(first: Outputs, second: Outputs) -> bool:
    """To the bit on a CPU. A GPU adds in no fixed order."""
    return _shapes(first) == _shapes(second) and all(
        _equal(a, b)
        or (
            a.is_cuda
            and a.is_floating_point()
            and distance(a, b.double()) <= 16 * spacing([a.dtype])
        )
        for a, b in zip(first.values(), second.values(), strict=True)
    )


def _why(error: InputError) -> str:
    cause = error.__cause__ or error
    return (
        f"it raised {type(cause).__name__} while its operations were watched ({first_line(cause)})"
    )
