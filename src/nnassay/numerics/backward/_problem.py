"""The function under test, its inputs, and the tensors whose gradients are checked."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from nnassay._errors import InputError, blamed_on, first_line
from nnassay.numerics._arithmetic import NoPreciseForm
from nnassay.numerics._distances import as_real
from nnassay.numerics._internals import pytree
from nnassay.numerics._ops import Mode, Op, tensors_in
from nnassay.numerics._shadows import WIDE
from nnassay.numerics._state import ModuleState, check_device
from nnassay.numerics.backward._lock_step import Float64Run


@dataclass(frozen=True)
class Pass:
    """One call's outputs and, by name, the gradients of their weighted sum.

    A tensor that the outputs are not connected to has no gradient.
    """

    outputs: list[Tensor]
    gradients: dict[str, Tensor]


class GradientProblem:
    """Makes the first, plain pass, which finds the modules and tensors that the function uses.

    Attributes:
        variables: The floating-point or complex inputs and trainable parameters, by name.
        leaves: The same, with each complex one and its gradient viewed as pairs of real numbers.
        weights: What multiplies each output in the sum whose gradient is taken.
        plain: What autograd gives with nothing of ours in the way.
    """

    def __init__(
        self, fn: Callable[..., Any], inputs: Any, autocast: torch.dtype | None, seed: int
    ) -> None:
        if not callable(fn):
            raise InputError(f"fn is a {type(fn).__name__}. Give a function or a module.")
        self._fn, self._autocast, self.seed = fn, autocast, seed
        self.state = ModuleState()
        self.variables: dict[str, Tensor] = {}
        self.leaves: dict[str, Tensor] = {}
        if not isinstance(inputs, tuple | list | Mapping):
            inputs = (inputs,)
        given = dict(inputs) if isinstance(inputs, Mapping) else tuple(inputs)
        self.inputs = pytree.tree_map_with_path(self._own, given)
        if isinstance(fn, nn.Module):
            self.state.watch(fn)
        with self._repeatably():
            with self.state.watching():
                outputs = self._forward()
            self._add_parameters()
            self.weights = _weights(outputs, seed)
            graph = autograd_nodes(outputs)
            self._accumulates = any(map(_may_accumulate, graph))
            known = set(self.variables.values())
            others = [each for each in _leaves_of(graph) if each not in known]
            if not (others or self._accumulates):
                self.plain = self._plain_pass(outputs)
                return
        self._add_captured()
        with self._repeatably():
            self.plain = self._plain_pass(self._forward())

    def run(
        self,
        mode: AbstractContextManager[Any] | None = None,
        *,
        backward: bool = True,
        between: Callable[[list[Tensor]], None] = lambda outputs: None,
        upstream: float = 1.0,
    ) -> Pass:
        """Another pass from the same state.

        Args:
            between: Sees the outputs before the backward pass.
            upstream: Multiplies the gradient that the backward pass starts from.
        """
        with self._repeatably(), _blamed_on_the_reference():
            with mode or nullcontext():
                if isinstance(mode, Float64Run):
                    self.state.stand_in()
                outputs = self._forward()
            between(outputs)
            if [each.shape for each in outputs] != [each.shape for each in self.weights]:
                raise NoPreciseForm("the shape of the output is not repeatable")
            with mode or nullcontext():
                gradients = self._backward(outputs, upstream) if backward else {}
        return Pass([each.detach() for each in outputs], gradients)

    def _plain_pass(self, outputs: list[Tensor]) -> Pass:
        if not self.leaves:
            raise InputError(
                "There is no floating-point tensor to check: no input is one, and no parameter is "
                "trainable. Pass such tensors in inputs, or set requires_grad on the parameters."
            )
        return Pass([each.detach() for each in outputs], self._backward(outputs))

    def _own(self, path: Any, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = value.detach().clone()
        if value.is_floating_point() or value.is_complex():
            self._add(f"inputs{pytree.keystr(path)}", value.requires_grad_())
        return value

    def _add(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype not in WIDE or tensor.layout is not torch.strided:
            raise InputError(
                f"{name} is a {tensor.layout} tensor of {tensor.dtype}. Only dense tensors of "
                "float64, float32, bfloat16, float16, complex64 or complex128 can be checked: "
                "close over it instead."
            )
        check_device(tensor)
        if tensor.numel():
            self.variables[name] = tensor
            self.leaves[name] = as_real(tensor.detach()) if tensor.is_complex() else tensor

    def _add_parameters(self) -> None:
        seen = set(self.variables.values())
        roots = [root for root in self.state.roots if next(root.parameters(), None) is not None]
        kinds: Counter[str] = Counter()
        for root in roots:
            kind = type(root).__name__
            kinds[kind] += 1
            prefix = kind + (f"_{kinds[kind]}" if kinds[kind] > 1 else "")
            alone = root is self._fn or len(roots) == 1
            for name, tensor in root.named_parameters("" if alone else prefix):
                if tensor.requires_grad and tensor not in seen:
                    seen.add(tensor)
                    self._add(name, tensor)

    def _add_captured(self) -> None:
        """The other leaves that two calls share. One that each call makes anew is no variable."""
        calls = []
        for _ in range(2):
            # A reentrant checkpoint hides the leaves that it reads from the graph.
            reader = _LeafReader()
            with self._repeatably(), reader if self._accumulates else nullcontext():
                graph = autograd_nodes(self._forward())
            calls.append(dict.fromkeys([*_leaves_of(graph), *reader.leaves]))
        known = set(self.variables.values())
        for i, each in enumerate(x for x in calls[0] if x in calls[1] and x not in known):
            self._add(f"captured[{i}]", each)

    @contextmanager
    def _repeatably(self) -> Iterator[None]:
        with self.state.repeatably(self.seed), torch.enable_grad():
            yield

    def _forward(self) -> list[Tensor]:
        inputs = pytree.tree_map_only(Tensor, Tensor.clone, self.inputs)
        args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
        device = next(iter(self.leaves.values()), None)
        kind = "cuda" if torch.cuda.is_initialized() else "cpu"
        kind = kind if device is None else device.device.type
        cast = torch.autocast(kind, self._autocast) if self._autocast else nullcontext()
        with _blamed_on_the_user("The function"), cast:
            result = self._fn(*args, **kwargs)
        if isinstance(result, Mapping) and result.get("loss") is not None:
            result = result["loss"]
        tensors = [each for each in pytree.tree_leaves(result) if isinstance(each, Tensor)]
        outputs = [as_real(each) for each in tensors if each.dtype in WIDE and each.numel()]
        if not outputs:
            raise InputError(
                f"The function returned a {type(result).__name__} with no floating-point tensor "
                "in it. Return the loss as a tensor."
            )
        return outputs

    def _backward(self, outputs: list[Tensor], upstream: float = 1.0) -> dict[str, Tensor]:
        pairs = [pair for pair in zip(outputs, self.weights, strict=True) if pair[0].requires_grad]
        if not pairs:
            return {}
        connected, weights = zip(*pairs, strict=True)
        leaves = list(self.variables.values())
        # PyTorch advises against a backward pass under autocast.
        off = torch.autocast(leaves[0].device.type, enabled=False)
        with _blamed_on_the_user("The function's backward pass"), off:
            # A custom backward may write to the gradient that it is given.
            seeds = [each.clone() if upstream == 1 else each * upstream for each in weights]
            found: Sequence[Tensor | None]
            if self._accumulates:
                found = _accumulated(connected, leaves, seeds)
            else:
                found = torch.autograd.grad(connected, leaves, seeds, allow_unused=True)
        named = zip(self.leaves, found, strict=True)
        return {name: as_real(gradient) for name, gradient in named if gradient is not None}


class _LeafReader(Mode):
    """Lists the trainable leaves that operations read."""

    def __init__(self) -> None:
        super().__init__()
        self.leaves: list[Tensor] = []

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.leaves += [each for each in tensors_in(args) if each.is_leaf and each.requires_grad]
        return op(*args, **(kwargs or {}))


def _may_accumulate(node: Any) -> bool:
    """A custom backward may add to `.grad` itself, as in checkpoints and reversible layers."""
    return isinstance(node, BackwardCFunction) and node.name() != "CompiledFunctionBackward"  # type: ignore[attr-defined]


def _accumulated(
    outputs: Sequence[Tensor], leaves: list[Tensor], seeds: list[Tensor]
) -> list[Tensor | None]:
    """What `backward()` leaves in each `.grad`, which is then put back."""
    before = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        torch.autograd.backward(outputs, seeds)
        return [leaf.grad for leaf in leaves]
    finally:
        for leaf, gradient in zip(leaves, before, strict=True):
            leaf.grad = gradient


def _leaves_of(graph: list[Any]) -> list[Tensor]:
    return [node.variable for node in graph if hasattr(node, "variable")]


def autograd_nodes(outputs: list[Tensor], others: Iterable[Any] = ()) -> list[Any]:
    """Every autograd node behind these tensors, and behind any other nodes."""
    found = dict.fromkeys([*(each.grad_fn for each in outputs if each.grad_fn), *others])
    pending = list(found)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in found:
                found[node] = None
                pending.append(node)
    return list(found)


def _weights(outputs: list[Tensor], seed: int) -> list[Tensor]:
    """Unequal, or the sum of a softmax would hide every fault, and exact in every dtype."""
    if sum(each.numel() for each in outputs) == 1:
        return [torch.ones_like(outputs[0])]
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randint(32, 96, each.shape, generator=generator, dtype=each.dtype)
        .div_(64)
        .to(each.device)
        for each in outputs
    ]


def _blamed_on_the_user(what: str) -> AbstractContextManager[None]:
    fix = "It must run, forward and backward, with a gradient for each floating-point input."
    return blamed_on(what, fix, but=NoPreciseForm)


@contextmanager
def _blamed_on_the_reference() -> Iterator[None]:
    """The function ran once, so what it raises now is no fault of the input."""
    try:
        yield
    except InputError as error:
        cause = error.__cause__ or error
        raise NoPreciseForm(
            f"a later call, for float64, raised {type(cause).__name__}: {first_line(cause)}"
        ) from cause
