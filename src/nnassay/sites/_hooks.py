"""`capture` and `edit`: hooks that last for one `with` block, and raise rather than miss."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nnassay._errors import InputError
from nnassay.sites._elements import change_argument, change_element
from nnassay.sites._passes import Passes
from nnassay.sites._paths import find_module, wrappers
from nnassay.sites._site import Site

Visit = Callable[[Tensor], Tensor | None]


@contextmanager
def capture(model: nn.Module, sites: Iterable[str | Site]) -> Iterator[dict[str | Site, Tensor]]:
    """Records activations while the block runs.

    Each tensor is a detached copy, so later in-place operations leave it alone. When the model
    runs several times in the block, the dictionary holds the latest pass.

    Examples:
        >>> import torch, nnassay
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.ReLU(inplace=True))
        >>> with nnassay.capture(model, ["0"]) as seen:
        ...     _ = model(torch.ones(2, 3))
        >>> seen["0"].shape
        torch.Size([2, 5])

    Raises:
        InputError: A site does not exist, never fires, or fires twice in one pass unnamed.
    """
    seen: dict[str | Site, Tensor] = {}

    def keep(key: str | Site, tensor: Tensor) -> None:
        seen[key] = tensor.detach().clone()

    keys = [sites] if isinstance(sites, str | Site) else sites
    with _hooked(model, {key: partial(keep, key) for key in keys}):
        yield seen


def edit(
    model: nn.Module, edits: Mapping[Any, Callable[[Tensor], Tensor]]
) -> AbstractContextManager[None]:
    """Changes activations while the block runs.

    Each key is a module path or a `Site`. Its function gets a copy of the tensor there and
    returns the new one, which is cast to the old one's dtype and broadcast to its shape.
    Gradients flow through the edit.

    Examples:
        >>> import torch, nnassay
        >>> model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.ReLU())
        >>> with nnassay.edit(model, {"0": lambda h: h + 1}):
        ...     model(torch.tensor([-2.0, 2.0]))
        tensor([0., 3.])

    Raises:
        InputError: As for `capture`; or a function returns no tensor of a fitting shape.
    """
    if torch.is_grad_enabled() and any(
        module.training and getattr(module, "gradient_checkpointing", False)
        for module in model.modules()
    ):
        raise InputError(
            "Gradient checkpointing runs blocks again during backward, without the edit, so the "
            "gradients would be wrong. Switch checkpointing off first."
        )
    return _hooked(model, {key: partial(_edited, key, each) for key, each in edits.items()})


def _edited(key: str | Site, function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    new = function(tensor.clone())
    if not isinstance(new, Tensor):
        raise InputError(f"The edit at {key!r} returned {type(new).__name__}; return a tensor.")
    if new.shape != tensor.shape:
        try:
            new = new.expand_as(tensor).clone()
        except RuntimeError:
            raise InputError(
                f"The edit at {key!r} returned shape {tuple(new.shape)}; "
                f"return {tuple(tensor.shape)}, as it received."
            ) from None
    return new.to(tensor)


@contextmanager
def _hooked(model: nn.Module, visits: Mapping[str | Site, Visit]) -> Iterator[None]:
    passes = Passes()
    taps = [
        _Tap(key if isinstance(key, Site) else Site(key), visit, passes)
        for key, visit in visits.items()
    ]
    with ExitStack() as stack:
        if any(_is_compiled(module) for module in model.modules()):
            # A graph that was compiled earlier would run without the new hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        roots = wrappers(model)
        # A transformers model is often run without its head.
        for root in dict.fromkeys([*roots, getattr(roots[-1], "base_model", model)]):
            stack.enter_context(root.register_forward_pre_hook(passes.begin, with_kwargs=True))
            stack.enter_context(root.register_forward_hook(passes.end, always_call=True))
        for tap in taps:
            module = find_module(model, tap.site.path)
            if tap.site.side == "input":
                stack.enter_context(module.register_forward_pre_hook(tap.before, with_kwargs=True))
            else:
                stack.enter_context(module.register_forward_hook(tap.after))
        yield
    for tap in taps:
        tap.check_fired()


def _is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


class _Tap:
    """One site's hook."""

    def __init__(self, site: Site, visit: Visit, passes: Passes) -> None:
        self.site, self._visit, self._passes = site, visit, passes
        self._pass, self._calls, self._most_calls = 0, 0, 0
        self._sequence = self._length = 0
        self._positions = (
            [site.positions] if isinstance(site.positions, int) else site.positions or []
        )

    def before(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return change_argument(args, kwargs, self.site, self._change) if self._is_due() else None

    def after(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return change_element(output, self.site, self._change) if self._is_due() else None

    def check_fired(self) -> None:
        site = self.site
        if not self._most_calls:
            raise InputError(
                f"The site '{site.path}' never fired. Run the model inside the with block, and "
                "name a module that the forward pass calls (a ModuleList is never called)."
            )
        if (site.call or 0) >= self._most_calls:
            raise InputError(
                f"The site '{site.path}' never fired for call={site.call}: a pass calls it "
                f"{self._most_calls} time(s), counted from 0."
            )
        self._check_positions()

    def _check_positions(self) -> None:
        """A position may lie in what is generated, so it is checked once its sequence is over."""
        for position in self._positions if self._length else ():
            if not -self._length <= position < self._length:
                raise InputError(
                    f"The site '{self.site.path}' never fired at position {position}: "
                    f"an input had {self._length} positions, counted from 0."
                )

    def _is_due(self) -> bool:
        if self._pass != self._passes.count:
            self._pass, self._calls = self._passes.count, 0
        self._calls += 1
        self._most_calls = max(self._most_calls, self._calls)
        if self.site.call is None and self._calls > 1:
            raise InputError(
                f"The module '{self.site.path}' is called more than once in a forward pass. "
                f"Name the call, as in nnassay.Site('{self.site.path}', call=0)."
            )
        return self._calls == (self.site.call or 0) + 1

    def _change(self, tensor: Tensor) -> Tensor:
        if self.site.positions is None:
            new = self._visit(tensor)
            return tensor if new is None else new
        if tensor.ndim < 2:
            raise InputError(
                f"'{self.site.path}' has no axis 1 to take positions along; drop them."
            )
        if self._sequence != self._passes.sequences:
            self._check_positions()
        self._sequence, self._length = self._passes.sequences, self._passes.cached + tensor.shape[1]
        found = self._passes.locate(self._positions, tensor.shape[1])
        if not found:
            return tensor
        where = found[0] if isinstance(self.site.positions, int) else found
        part = self._visit(tensor[:, where])
        if part is None:
            return tensor
        whole = tensor.clone()
        whole[:, where] = part
        return whole
