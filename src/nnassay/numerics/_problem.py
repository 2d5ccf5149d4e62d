"""The function under test, its inputs, and the tensors whose gradients are checked."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nnassay._errors import InputError, blamed_on, first_line
from nnassay.numerics._arithmetic import NoPreciseForm
from nnassay.numerics._internals import pytree
from nnassay.numerics._modes import Float64Run
from nnassay.numerics._shadows import WIDE
from nnassay.numerics._state import ModuleState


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
        leaves: The floating-point inputs and trainable parameters, by name.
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
            self._find_parameters(outputs)
            self.weights = _weights(outputs, seed)
            self.plain = Pass([each.detach() for each in outputs], self._backward(outputs))

    def run(
        self,
        mode: AbstractContextManager[Any] | None = None,
        *,
        backward: bool = True,
        between: Callable[[list[Tensor]], None] = lambda outputs: None,
    ) -> Pass:
        """Another pass from the same state. `between` sees the outputs before the backward pass."""
        with self._repeatably(), _blamed_on_the_reference():
            with mode or nullcontext():
                if isinstance(mode, Float64Run):
                    self.state.stand_in()
                outputs = self._forward()
            between(outputs)
            if [each.shape for each in outputs] != [each.shape for each in self.weights]:
                raise NoPreciseForm("the shape of the output is not repeatable")
            with mode or nullcontext():
                gradients = self._backward(outputs) if backward else {}
        return Pass([each.detach() for each in outputs], gradients)

    def _own(self, path: Any, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = value.detach().clone()
        if value.is_floating_point():
            self._add(f"inputs{pytree.keystr(path)}", value.requires_grad_())
        return value

    def _add(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype not in WIDE or tensor.layout is not torch.strided:
            raise InputError(
                f"{name} is a {tensor.layout} tensor of {tensor.dtype}. Only dense tensors of "
                "float64, float32, bfloat16 or float16 can be checked: close over it instead."
            )
        if tensor.numel():
            self.leaves[name] = tensor

    def _find_parameters(self, outputs: list[Tensor]) -> None:
        seen = set(self.leaves.values())
        roots = [root for root in self.state.roots if next(root.parameters(), None) is not None]
        kinds: Counter[str] = Counter()
        named: list[tuple[str, Tensor]] = []
        for root in roots:
            kind = type(root).__name__
            kinds[kind] += 1
            prefix = kind + (f"_{kinds[kind]}" if kinds[kind] > 1 else "")
            named += root.named_parameters("" if root is self._fn or len(roots) == 1 else prefix)
        reached = [node.variable for node in autograd_nodes(outputs) if hasattr(node, "variable")]
        for name, tensor in [*named, *((None, each) for each in reached)]:
            if tensor.requires_grad and tensor.is_floating_point() and tensor not in seen:
                seen.add(tensor)
                kinds["captured"] += name is None
                self._add(name or f"captured[{kinds['captured'] - 1}]", tensor)
        if not self.leaves:
            raise InputError(
                "There is no floating-point tensor to check: no input is one, and no parameter is "
                "trainable. Pass such tensors in inputs, or set requires_grad on the parameters."
            )

    @contextmanager
    def _repeatably(self) -> Iterator[None]:
        """Starts from the same random state, and leaves the modules as it found them."""
        gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(gpus), torch.enable_grad():
            torch.default_generator.manual_seed(self.seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(self.seed)
            # Autocast keeps casts of the weights, which differ from one of our passes to the next.
            torch.clear_autocast_cache()
            try:
                yield
            finally:
                torch.clear_autocast_cache()
                self.state.restore()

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
        outputs = [
            torch.view_as_real(each.resolve_conj()) if each.is_complex() else each
            for each in tensors
            if each.dtype in WIDE and each.numel()
        ]
        if not outputs:
            raise InputError(
                f"The function returned a {type(result).__name__} with no floating-point tensor "
                "in it. Return the loss as a tensor."
            )
        return outputs

    def _backward(self, outputs: list[Tensor]) -> dict[str, Tensor]:
        pairs = [pair for pair in zip(outputs, self.weights, strict=True) if pair[0].requires_grad]
        if not pairs:
            return {}
        connected, weights = zip(*pairs, strict=True)
        leaves = list(self.leaves.values())
        # PyTorch advises against a backward pass under autocast.
        off = torch.autocast(leaves[0].device.type, enabled=False)
        with _blamed_on_the_user("The function's backward pass"), off:
            # A custom backward may write to the gradient that it is given.
            seeds = [weight.clone() for weight in weights]
            found = torch.autograd.grad(connected, leaves, seeds, allow_unused=True)
        return {name: g for name, g in zip(self.leaves, found, strict=True) if g is not None}


def autograd_nodes(outputs: list[Tensor]) -> list[Any]:
    """Every autograd node behind these tensors."""
    found = dict.fromkeys(each.grad_fn for each in outputs if each.grad_fn)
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
    fix = (
        "It must run, forward and through torch.autograd.grad, with a gradient for each "
        "floating-point input."
    )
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
