"""A run in which the float64 shadows lead, so that rounding leaves no trace in its outputs.

Tensors keep their dtype, so the code takes its usual branches and `finfo` says what it usually
does. Each operation runs on the shadows, and its real result is overwritten with theirs, rounded.
Indices, masks and `.item()` come from the shadows too.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from nnassay.numerics._arithmetic import Float64, NoPreciseForm
from nnassay.numerics._distances import as_real, pieces
from nnassay.numerics._internals import TorchDispatchMode
from nnassay.numerics._ops import Op, Traits, inside_compiled_code, is_overload, tensors_in, traits
from nnassay.numerics._shadows import WIDE, ShadowMemory
from nnassay.numerics._state import ModuleState
from nnassay.numerics._tape import Step, Tape

Storage = torch.UntypedStorage

# Their result has their inputs' dtype, so the real one, which is slow in half precision on many
# processors, need not be computed.
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}
_EXPONENT = 0x7FF << 52
_MIXER = 0x2545F4914F6CDD1D
_UNTYING = 1e-11


@dataclass(eq=False)
class Operand:
    """Numbers that a run read and that no operation of it was seen to make.

    Attributes:
        fresh: They were made during the run, as by NumPy or a custom kernel, and not stored before.
    """

    values: Tensor
    fresh: bool

    @cached_property
    def shadow(self) -> Tensor:
        return self.values.to(WIDE[self.values.dtype], copy=True)

    @cached_property
    def fingerprint(self) -> int:
        """The same for the same sizes in any order and dtype, and the sum of its parts'."""
        total = 0
        for (piece,) in pieces(as_real(self.values).flatten()):
            bits = piece.double().abs().view(torch.int64)
            for _ in range(2):
                bits = (bits ^ (bits >> 29)) * _MIXER
            total += int(bits.sum())
        return total % 2**64

    @cached_property
    def is_mask(self) -> bool:
        """Whether it holds only zeros, ones and fill values, which no rounding made."""
        parts = pieces(as_real(self.values).flatten())
        return self.values.numel() > 1 and not any(telling(part).any() for (part,) in parts)


class Workspace:
    """What the computations of one check share: the user's state, and their weights' shadows.

    Attributes:
        stored: The storages that a first pass met. Those still alive were not made by later ones.
        weights: Of the parameters that no pass writes to. Their shadows serve every run.
    """

    def __init__(self, seed: int) -> None:
        self.seed, self.state = seed, ModuleState(counters=True)
        self.stored: WeakSet[Storage] = WeakSet()
        self.weights: dict[Storage, Operand] = {}


class SeesCompiledCode(TorchDispatchMode):
    """A mode under which `torch.compile` runs what it compiled, and not the eager function."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def given(self, inputs: Iterable[Tensor]) -> None:
        """Takes the run's own copies of the inputs, before it starts."""
        self._given = WeakKeyDictionary(
            {each.untyped_storage(): i for i, each in enumerate(inputs) if _is_dense(each)}
        )


class FirstPass(SeesCompiledCode):
    """Changes no result. It finds what the function reads and writes, so that it can be put back.

    Attributes:
        draws: The result of each random operation.
        compiled: Whether any operation ran inside `torch.compile`.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self.draws: list[Tensor] = []
        self.compiled = False

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, workspace = kwargs or {}, self._workspace
        self.compiled = self.compiled or inside_compiled_code()
        if not is_overload(op):
            return op(*args, **kwargs)
        kind = traits(op)
        for each in (*args, *kwargs.values()):
            if isinstance(each, torch.Generator):
                workspace.state.keep_generator(each)
        if kind.name != "lift_fresh":
            for each in filter(_is_dense, tensors_in([*args, *kwargs.values()])):
                self._keep(each)
        for each in filter(_is_dense, _targets(kind, args, kwargs)):
            workspace.weights.pop(each.untyped_storage(), None)
        result = op(*args, **kwargs)
        workspace.stored.update(x.untyped_storage() for x in tensors_in(result) if _is_dense(x))
        if kind.drawn or kind.name == "native_dropout":
            self.draws.append([*tensors_in(result)][-1].clone())
        return result

    def _keep(self, tensor: Tensor) -> None:
        workspace, storage = self._workspace, tensor.untyped_storage()
        if storage in workspace.stored or storage in self._given:
            return
        workspace.stored.add(storage)
        if isinstance(tensor, nn.Parameter) or (tensor.is_leaf and tensor.requires_grad):
            workspace.state.keep(tensor)
        if not isinstance(tensor, nn.Parameter):
            workspace.state.keep_storage(storage)
        elif tensor.dtype in WIDE:
            workspace.weights[storage] = Operand(_whole(tensor), fresh=False)


class PreciseRun(SeesCompiledCode):
    """The dispatch mode of such a run.

    A step that cannot be seen into (NumPy, a custom or compiled kernel, one with no float64 form)
    runs on the real values, and its result is a fresh operand.

    Args:
        is_private: Picks the operands that the other computation does not have.
        nudge: A seed. Each private operand is then moved by half a unit in its last place.
        dithered: Whether real values are rounded up or down at random, for steps that read them.
        follows: The real run leads instead, and the shadows follow its indices and branches.
        untied: The inputs' shadows move in their twelfth digit, alike in each run, to break ties.
        stand_ins: Shadows to use for stored operands, by their fingerprint.

    Attributes:
        operands: In the order of their first use.
        dtypes: Of the results.
        chooses: Whether any index, mask or branch was decided by floating-point values.
        flips: How many of those the shadows would have decided otherwise, if they follow.
        near_ties: Whether those flips were as few as near ties give.
        tainted: The taped steps that depend on a private operand.
        opaque: The taped steps that could not be seen into.
        calls: Each taped step's arguments in float64.
    """

    def __init__(
        self,
        workspace: Workspace,
        *,
        arithmetic: Float64 | None = None,
        tape: Tape | None = None,
        is_private: Callable[[Operand], bool] = lambda operand: False,
        nudge: int | None = None,
        dithered: bool = False,
        follows: bool = False,
        untied: bool = False,
        stand_ins: Mapping[int, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.workspace, self._arithmetic, self.tape = workspace, arithmetic or Float64(), tape
        self._is_private, self._dithered, self._follows = is_private, dithered, follows
        self._untied, self._stand_ins = untied, stand_ins
        self._generator = None if nudge is None else torch.Generator().manual_seed(nudge)
        self.shadows = ShadowMemory()
        # A kernel that we cannot see may write to any tensor. A copy shows that it did.
        self._last_seen: WeakKeyDictionary[Storage, Storage] = WeakKeyDictionary()
        self._private: WeakSet[Storage] = WeakSet()
        self.operands: list[Operand] = []
        self.dtypes: set[torch.dtype] = set()
        self.chooses, self.flips, self.near_ties = False, 0, True
        self.tainted: set[Step] = set()
        self.opaque: set[Step] = set()
        self.calls: dict[Step, tuple[list[Any], dict[str, Any]]] = {}

    def true(self, tensor: Tensor) -> Tensor:
        """The precise value of one of the run's tensors."""
        if tensor.dtype not in WIDE:
            return tensor
        self._read(tensor)
        return self.shadows.of(tensor)

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(each is not Tensor for each in types):
            return NotImplemented
        tensors = list(tensors_in([*args, *kwargs.values()]))
        if not is_overload(op) or not all(map(_is_dense, tensors)):
            return op(*args, **kwargs)
        kind = traits(op)
        if kind.composite:  # Under inference mode, nothing has taken it apart yet.
            with self:
                return op.decompose(*args, **kwargs)
        if kind.inert:
            return self._inert(op, args, kwargs)
        floats = [each for each in tensors if each.dtype in WIDE]
        for each in floats:
            self._read(each)
        if not floats:
            real = op(*args, **kwargs)
            if not any(each.dtype in WIDE for each in tensors_in(real)):
                return real
        step = None
        if self.tape:
            step = self.tape.before(op, args, kwargs, [(x, self.shadows.of(x)) for x in floats])
        private = any(each.untyped_storage() in self._private for each in floats)
        if kind.drawn:
            self.chooses |= bool(floats) and not kind.written
            real = real if not floats else op(*args, **kwargs)
            for each in tensors_in(real):
                self._keep(each, None, step, private=False)
            return real
        try:
            shadow = self._on_shadows(op, args, kwargs, step, alone=not floats)
        except NoPreciseForm:
            real = real if not floats else op(*args, **kwargs)
            for each in [*tensors_in(real), *_targets(kind, args, kwargs)]:
                self._read(each, step)
            return real
        if floats:
            real = self._real(op, args, kwargs, shadow)
        if not isinstance(real, Tensor | list | tuple | None):
            if not isinstance(real, float | complex):
                self._count_flips(torch.tensor(real != shadow))
            return real if self._follows else shadow
        made = dict(zip(tensors_in(real), tensors_in(shadow), strict=True))
        for each in _targets(kind, args, kwargs):
            if each.dtype in WIDE and each not in made:
                made[each] = self.shadows.of(each)
        for each, precise in made.items():
            self._keep(each, self._reconciled(kind, each, precise), step, private=private)
        return real

    def _inert(self, op: Op, args: Any, kwargs: Any) -> Any:
        kind = traits(op)
        if self.tape and kind.reshapes:
            self.tape.before_reshaping(args[0])
        result = op(*args, **kwargs)
        if kind.name == "lift_fresh":
            self._read(result)
        elif kind.blank and _is_dense(result) and result.dtype in WIDE:
            if "empty" in kind.name:
                _whole(result).zero_()
            self._keep(result, None, None, private=False)
        return result

    def _on_shadows(self, op: Op, args: Any, kwargs: Any, step: Step | None, *, alone: bool) -> Any:
        kind = traits(op)
        if op.namespace not in ("aten", "prims"):
            raise NoPreciseForm("a custom operation may do something else in float64")
        wide = [self.shadows.widened(each, []) for each in args]
        options = {key: self.shadows.widened(each, []) for key, each in kwargs.items()}
        if kind.branch is not None:
            self.chooses = True
            if self._follows:
                self._count_flips((args[kind.branch] > 0) != (wide[kind.branch] > 0))
                wide[kind.branch] = args[kind.branch].double()
        if step:
            self.calls[step] = wide, options
        with ExitStack() as stack:
            if kind.random:
                gpus = {each.device for each in tensors_in(args) if each.is_cuda}
                stack.enter_context(torch.random.fork_rng(gpus))
            if alone:  # Integers or Python numbers give the default dtype.
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float64)
            return self._arithmetic.apply(op, wide, options)

    def _real(self, op: Op, args: Any, kwargs: Any, shadow: Any) -> Any:
        kind = traits(op)
        targets = list(_targets(kind, args, kwargs))
        if not self._follows:
            if (
                kind.name in _PRODUCTS
                and not targets
                and len(args) > 1
                and op._overloadname != "dtype"
            ):
                return torch.empty_like(shadow, dtype=args[0].dtype)
            if targets and not any(each.dtype in WIDE for each in targets):
                self.chooses = True
                return shadow
        return op(*args, **kwargs)

    def _reconciled(self, kind: Traits, real: Tensor, shadow: Tensor) -> Tensor | None:
        """Makes the one that follows agree with the one that leads, and returns the shadow."""
        if real is shadow or not _is_dense(real):
            return None
        discrete = real.dtype not in WIDE or kind.stepwise
        self.chooses |= discrete and not kind.random
        if not self._follows:
            if real.shape != shadow.shape:
                real.resize_(shadow.shape)
            real.copy_(shadow)
            if self._dithered and real.is_floating_point():
                # A lone number goes to its far neighbour, which chance might never pick.
                signs = self._signs(shadow) if real.numel() > 1 else (shadow - real).sign()
                real.copy_(shadow + (real != shadow) * signs * half_ulp(shadow, real.dtype))
            return shadow
        if real.shape != shadow.shape:
            return None
        if discrete and not kind.random:
            self._count_flips(real != shadow)
        return None if discrete else shadow

    def _count_flips(self, flipped: Tensor) -> None:
        self.chooses = True
        count = int(flipped.count_nonzero())
        self.flips += count
        self.near_ties &= count <= max(2, flipped.numel() / 4)

    def _keep(
        self, real: Tensor, shadow: Tensor | None, step: Step | None, *, private: bool
    ) -> None:
        """Records a result. With no shadow, it is exact as it stands."""
        if real.dtype not in WIDE or not _is_dense(real):
            return
        storage = real.untyped_storage()
        if shadow is None:
            self.shadows.of(real).copy_(real)
        else:
            self.shadows.pair(real, shadow)
            self.dtypes.add(real.dtype.to_real())
        seen = self._last_seen.get(storage)
        if seen is not None and seen.nbytes() == storage.nbytes() and real.is_contiguous():
            _viewed(seen, real).copy_(_viewed(storage, real))
        else:
            self._last_seen[storage] = storage.clone()
        if private:
            self._private.add(storage)
        if self.tape and step:
            self.tape.after(step, real, self.shadows.of(real))
            if private:
                self.tainted.add(step)

    def _read(self, tensor: Tensor, step: Step | None = None) -> None:
        """Gives a tensor its shadow, if it has none or something unseen has written to it."""
        if tensor.dtype not in WIDE or not _is_dense(tensor) or not tensor.numel():
            return
        storage, workspace = tensor.untyped_storage(), self.workspace
        seen = self._last_seen.get(storage)
        if storage in workspace.weights:
            if tensor not in self.shadows:
                operand = workspace.weights[storage]
                self.shadows.pair(operand.values, self._admitted(operand, storage, operand.shadow))
            return
        if seen is not None and seen.nbytes() == storage.nbytes():
            if not differing(_viewed(seen, tensor), _viewed(storage, tensor)).any():
                return
        else:
            seen = None
        whole = _whole(tensor)
        fresh = seen is not None or not (storage in workspace.stored or storage in self._given)
        if fresh and self.tape:
            step = step or self.tape.before(torch.ops.aten.lift_fresh.default, (), {}, [])
            self.tape.before_writing(tensor)
            self.opaque.add(step)
        shadow = whole.to(WIDE[whole.dtype], copy=True)
        if fresh or storage not in self._given:
            shadow = self._admitted(Operand(whole.clone(), fresh), storage, shadow)
        elif self._untied and whole.is_floating_point() and whole.frac().nan_to_num().any():
            generator = torch.Generator().manual_seed(self._given[storage])
            moves = torch.rand(shadow.shape, generator=generator, dtype=torch.float64) - 0.5
            shadow *= 1 + _UNTYING * moves.to(shadow.device)
        if seen is not None:
            shadow = shadow.where(differing(_viewed(seen, whole), whole), self.shadows.of(whole))
        self.shadows.pair(whole, shadow)
        self._last_seen[storage] = storage.clone()
        if fresh and self.tape and step:
            self.tape.after(step, tensor, self.shadows.of(tensor))
            if storage in self._private:
                self.tainted.add(step)

    def _admitted(self, operand: Operand, storage: Storage, shadow: Tensor) -> Tensor:
        self.operands.append(operand)
        if self._stand_ins and operand.fingerprint in self._stand_ins:
            return self._stand_ins[operand.fingerprint].clone()
        if not self._is_private(operand):
            return shadow
        self._private.add(storage)
        if self._generator is None:
            return shadow
        moved = shadow.clone()
        for (piece,) in pieces(as_real(moved)):
            piece += self._signs(piece) * half_ulp(piece, operand.values.dtype)
        return moved

    def _signs(self, like: Tensor) -> Tensor:
        bits = torch.randint(2, like.shape, generator=self._generator, dtype=torch.int8)
        return (2 * bits - 1).to(like.device)


def half_ulp(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Half of the dtype's spacing at each of these float64 values; 0 at 0 and at infinity."""
    limits = torch.finfo(dtype)
    power = (values.view(torch.int64) & _EXPONENT).view(torch.float64)
    return (power.clamp(min=limits.tiny) * (limits.eps / 2) * (values != 0)).nan_to_num(0, 0, 0)


def differing(first: Tensor, second: Tensor) -> Tensor:
    """Where two tensors differ. NaN is the same as NaN."""
    unequal = first != second
    return unequal & ~(first.isnan() & second.isnan()) if unequal.any() else unequal


def telling(values: Tensor) -> Tensor:
    """Where these are not the zeros, ones and fill values that any computation has."""
    sizes = values.abs()
    return (sizes > 0) & (sizes != 1) & (sizes < 1e30) & (values != -65504) & (values != -1e9)


def _targets(kind: Traits, args: Any, kwargs: Any) -> Iterator[Tensor]:
    """What an operation overwrites. Batch norm does not declare its running statistics."""
    for position, name in kind.written:
        yield from tensors_in(args[position] if position < len(args) else kwargs.get(name))
    if kind.name.endswith(("native_batch_norm", "cudnn_batch_norm")) and args[5]:
        yield from tensors_in(args[3:5])


def _is_dense(tensor: Tensor) -> bool:
    special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not special


def _whole(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


def _viewed(storage: Storage, like: Tensor) -> Tensor:
    view = torch.empty(0, dtype=like.dtype, device=like.device)
    return view.set_(storage, like.storage_offset(), like.shape, like.stride())
