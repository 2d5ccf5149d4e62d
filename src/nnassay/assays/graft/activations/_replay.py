"""Runs the recipient on one batch under many grafts, computing what lies below the site once.

A first pass records the output of each module that finishes before the site fires. In later
passes those modules hand back their records, and the model's own `forward` does the rest. So there
is no code for any architecture, and the survey checks the outputs against whole passes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from nnassay.assays.graft.activations._network import Network, Tap
from nnassay.sites import Site, edit, find_module


class Replay:
    """One batch in the recipient.

    Attributes:
        output: The untouched output.
        state: The untouched state at the tap.
    """

    def __init__(self, network: Network, tap: Tap, inputs: Any, *, fast: bool) -> None:
        self._network, self._tap, self._inputs = network, tap, inputs
        self._records: dict[nn.Module, list[Any]] = defaultdict(list)
        self._has_fired = False
        with torch.no_grad(), ExitStack() as stack:
            for module in _beside_the_path(network.model, tap.site) if fast else ():
                stack.enter_context(_forward_through(module, partial(self._record, module)))
            stack.enter_context(edit(network.model, {tap.site: self._fire}))
            self.output, (self.state,) = network.read(inputs, [tap])

    def under(self, state: Tensor) -> Any:
        """The output with this state at the tap. Gradients flow back to the state."""
        with ExitStack() as stack:
            for module, records in self._records.items():
                stack.enter_context(_forward_through(module, partial(_recall, records.copy())))
            stack.enter_context(self._network.holding(self._tap, state))
            return self._network.output(self._inputs)

    @property
    def held(self) -> list[Any]:
        """All that it keeps in memory."""
        return tree_leaves([self.output, self.state, *self._records.values()])

    def _fire(self, tensor: Tensor) -> Tensor:
        self._has_fired = True
        return tensor

    def _record(self, module: nn.Module, compute: Callable[[], Any]) -> Any:
        output = compute()
        if not self._has_fired:
            self._records[module].append(_copy(output))
        return output


def _recall(records: list[Any], compute: Callable[[], Any]) -> Any:
    """A module that is shared, such as one ReLU, computes its calls above the site afresh."""
    return _copy(records.pop(0)) if records else compute()


def _copy(output: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, output)


def _beside_the_path(model: nn.Module, site: Site) -> list[nn.Module]:
    """The largest modules that do not hold the site, and the site's own if it gives its output."""
    own = find_module(model, site.path)

    def within(module: nn.Module) -> Iterator[nn.Module]:
        is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
        if module is own:
            yield from [own] if site.side == "output" else []
        elif is_container or own in module.modules():
            for child in module.children():
                yield from within(child)
        else:
            yield module

    return list(dict.fromkeys(within(model)))


@contextmanager
def _forward_through(module: nn.Module, wrapper: Callable[[Any], Any]) -> Iterator[None]:
    """Hands each call of `forward` to the wrapper, as a function of no arguments."""
    forward, slots = module.forward, vars(module)
    # Libraries such as accelerate set a forward on the instance, which must be put back.
    own = {"forward": forward} if "forward" in slots else {}
    slots["forward"] = lambda *args, **kwargs: wrapper(partial(forward, *args, **kwargs))
    try:
        yield
    finally:
        del slots["forward"]
        slots.update(own)
