"""Runs a model on one batch under many edits, computing what lies below each edit once.

A first pass records the output of each module that finishes before a site fires. In later passes
those modules hand back their records, and the model's own `forward` does the rest. So there is no
code for any architecture, and whoever uses it must check it once against a whole pass.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from nnassay.sites import Site, edit, find_module

Sites = frozenset[Site]
"""The sites that one pass edits."""


class Replay:
    """The records of one batch, for passes that edit any of these groups of sites."""

    def __init__(self, model: nn.Module, groups: Iterable[Sites]) -> None:
        self._model = model
        self._beside = {group: _beside_the_paths(model, group) for group in groups}
        self._records: dict[Sites, dict[nn.Module, list[Any]]] = {
            group: defaultdict(list) for group in self._beside
        }
        self._waiting = set(self._beside)

    @property
    def groups(self) -> set[Sites]:
        return set(self._beside)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """For the one untouched pass."""
        modules = dict.fromkeys(each for beside in self._beside.values() for each in beside)
        sites = {site for group in self._beside for site in group}
        with ExitStack() as stack:
            for module in modules:
                stack.enter_context(_forward_through(module, partial(self._record, module)))
            stack.enter_context(edit(self._model, {s: partial(self._fire, s) for s in sites}))
            yield

    @contextmanager
    def replaying(self, group: Sites) -> Iterator[None]:
        """For one pass on the same batch, which edits these sites and no others."""
        with ExitStack() as stack:
            for module, records in self._records[group].items():
                stack.enter_context(_forward_through(module, partial(_recall, records.copy())))
            yield

    @property
    def size(self) -> int:
        """In bytes."""
        held = tree_leaves([list(each.values()) for each in self._records.values()])
        return sum({id(each): each.nbytes for each in held if isinstance(each, Tensor)}.values())

    def _fire(self, site: Site, tensor: Tensor) -> Tensor:
        self._waiting = {group for group in self._waiting if site not in group}
        return tensor

    def _record(self, module: nn.Module, compute: Callable[[], Any]) -> Any:
        output = compute()
        if groups := [group for group in self._waiting if module in self._beside[group]]:
            record = _copy(output)
            for group in groups:
                self._records[group][module].append(record)
        return output


def _recall(records: list[Any], compute: Callable[[], Any]) -> Any:
    """A module that is shared, such as one ReLU, computes its calls above the site afresh."""
    return _copy(records.pop(0)) if records else compute()


def _copy(output: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, output)


def _beside_the_paths(model: nn.Module, sites: Collection[Site]) -> set[nn.Module]:
    """The largest modules that hold no site. A site's own module is one of them."""
    own = {find_module(model, site.path) for site in sites}

    def within(module: nn.Module) -> Iterator[nn.Module]:
        holds_a_site = any(each in own and each is not module for each in module.modules())
        if holds_a_site or isinstance(module, nn.ModuleList | nn.ModuleDict):
            for child in module.children():
                yield from within(child)
        else:
            yield module

    return set(within(model))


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
