"""`capture` and `edit`: hooks that last for one `with` block, and raise rather than miss."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nnassay._errors import InputError
from nnassay.sites._positions import Gathered, Picker, padded
from nnassay.sites._site import Site, change_argument, change_element, modules_down_to, wrappers
from nnassay.sites._tokens import Follower, Tokens, token_reader, tokens_come_first

_Key = str | Site
_Edit = Callable[[Tensor], Tensor]


@contextmanager
def capture(
    model: nn.Module, sites: Iterable[str | Site], *, mask: Tensor | None = None
) -> Iterator[dict[str | Site, Tensor]]:
    """Records activations while the block runs.

    Each tensor is a detached copy, so later in-place operations leave it alone. When the model
    runs several times in the block, the dictionary holds the latest pass. A site's positions
    are gathered over all the steps of a generation.

    Args:
        mask: Of shape (batch, tokens), with 1 for a real token and 0 for padding. Positions need
            it only if the model is given no `attention_mask` or `src_key_padding_mask`.

    Examples:
        >>> import torch, nnassay
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.ReLU(inplace=True))
        >>> with nnassay.capture(model, ["0"]) as seen:
        ...     _ = model(torch.ones(2, 3))
        >>> seen["0"].shape
        torch.Size([2, 5])

    Raises:
        InputError: A site does not exist, never fires, fires twice in one pass unnamed, or has
            positions that cannot be counted.
    """
    seen: dict[_Key, Tensor] = {}
    roots, keys = wrappers(model), [sites] if isinstance(sites, str | Site) else sites
    with _hooked(roots, [_Tap(roots, key, seen=seen) for key in dict.fromkeys(keys)], mask):
        yield seen


def edit(
    model: nn.Module, edits: Mapping[Any, Callable[[Tensor], Tensor]], *, mask: Tensor | None = None
) -> AbstractContextManager[None]:
    """Changes activations while the block runs.

    Each key is a module path or a `Site`. Its function gets a copy of the tensor there and
    returns the new one, which is cast to the old one's dtype and broadcast to its shape.
    Gradients flow through the edit.

    Args:
        mask: As for `capture`.

    Examples:
        >>> import torch, nnassay
        >>> model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.ReLU())
        >>> with nnassay.edit(model, {"0": lambda h: h + 1}):
        ...     model(torch.tensor([-2.0, 2.0]))
        tensor([0., 3.])

    Raises:
        InputError: As for `capture`; or a function returns no tensor of a fitting shape.
    """
    if not isinstance(edits, Mapping) or not all(map(callable, edits.values())):
        raise InputError(
            "Give the edits as a dict from sites to functions, as in {'0': torch.neg}."
        )
    roots = wrappers(model)
    taps = [_Tap(roots, key, function=function) for key, function in edits.items()]
    if torch.is_grad_enabled() and any(
        module.training and vars(module).get("gradient_checkpointing")
        for tap in taps
        for module in tap.chain
    ):
        raise InputError(
            "Gradient checkpointing runs blocks again during backward, without the edit, so the "
            "gradients would be wrong. Switch checkpointing off first."
        )
    return _hooked(roots, taps, mask)


@contextmanager
def _hooked(roots: list[nn.Module], taps: list["_Tap"], mask: Tensor | None) -> Iterator[None]:
    """It looks only at the modules that hold a site, so its cost does not grow with the model."""
    passes = _Passes()
    followers: dict[tuple[nn.Module, bool], Follower] = {}
    with ExitStack() as stack:
        held = [module for tap in taps for module in tap.chain] if taps else roots[0].modules()
        if any(map(_is_compiled, held)):
            # A graph that was compiled earlier would run without the new hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # A transformers model is often run without its head, or from inside the user's module.
        inner = (each for tap in taps for each in tap.chain if hasattr(type(each), "base_model"))
        for root in dict.fromkeys([*roots, *inner]):
            stack.enter_context(root.register_forward_pre_hook(passes.begin))
            stack.enter_context(root.register_forward_hook(passes.end, always_call=True))
        for tap in taps:
            follower = None
            if tap.site.positions is not None:
                key = token_reader(tap.chain, roots[-1]), tap.tokens_first
                if key not in followers:
                    followers[key] = Follower(key[0], mask, tokens_first=key[1])
                    followers[key].watch(stack, tap.chain)
                follower = followers[key]
            tap.attach(stack, passes, follower)
        # Last, since a site may be the output of the very module that is followed.
        for follower in followers.values():
            follower.watch_the_end(stack)
        yield
    for tap in taps:
        tap.check_fired()


def _is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


class _Passes:
    """Counts forward passes, by hooks on each module that the user may call as the model."""

    def __init__(self) -> None:
        self.count = self._depth = 0

    def begin(self, *_: Any) -> None:
        self._depth += 1
        self.count += self._depth == 1

    def end(self, *_: Any) -> None:
        self._depth = max(self._depth - 1, 0)


class _Tap:
    """One site's hook, which edits by `function` or else captures into `seen`.

    Attributes:
        chain: The modules from the model down to the site's.
    """

    def __init__(
        self,
        roots: list[nn.Module],
        key: _Key,
        *,
        function: _Edit | None = None,
        seen: dict[_Key, Tensor] | None = None,
    ) -> None:
        self.site = site = key if isinstance(key, Site) else Site(key)
        self.chain = modules_down_to(roots, site.path)
        self.tokens_first = site.positions is not None and tokens_come_first(self.chain)
        self._key, self._function, self._seen = key, function, {} if seen is None else seen
        self._pass = self._calls = self._most_calls = 0
        if site.positions is not None:
            self._picker = Picker(site, tokens_first=self.tokens_first)
            self._gathered = Gathered(site)

    def attach(self, stack: ExitStack, passes: _Passes, follower: Follower | None) -> None:
        self._passes, self._follower, module = passes, follower, self.chain[-1]
        if self.site.side == "input":
            stack.enter_context(module.register_forward_pre_hook(self._before, with_kwargs=True))
            return
        hooks: Any = module._forward_hooks
        earlier = list(hooks)
        stack.enter_context(module.register_forward_hook(self._after))
        # `output_hidden_states` leaves hooks of its own behind, which must see the edited state.
        if recorders := [key for key in earlier if _is_recorder(hooks[key])]:
            _move_to_end(hooks, recorders)
            stack.callback(_move_to_end, hooks, earlier)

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
        if site.positions is not None:
            self._picker.check_picked()

    def _before(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return change_argument(args, kwargs, self.site, self._change) if self._is_due() else None

    def _after(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return change_element(output, self.site, self._change) if self._is_due() else None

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
        tokens = self._follower.tokens if self._follower else None
        if not tensor.is_nested:
            return self._visit(tensor, tokens)
        plain, tokens, nest = padded(tensor, tokens)
        new = self._visit(plain, tokens)
        return tensor if new is plain else nest(new)

    def _visit(self, tensor: Tensor, tokens: Tokens | None) -> Tensor:
        if self.site.positions is not None:
            return self._visit_positions(tensor, tokens or Tokens(object()))
        if self._function:
            return _edited(self._key, self._function, tensor.clone())
        self._seen[self._key] = tensor.detach().clone()
        return tensor

    def _visit_positions(self, tensor: Tensor, tokens: Tokens) -> Tensor:
        sequences, undo = self._picker.by_sequence(tensor, tokens)
        if (selection := self._picker.select(sequences, tokens)) is None:
            return tensor
        single = isinstance(self.site.positions, int)
        if not self._function:
            held = self._gathered.add(selection.take(sequences.detach()), selection, tokens)
            self._seen[self._key] = held[:, 0] if single else held
            return tensor
        part = selection.take(sequences)
        part = _edited(self._key, self._function, part[:, 0] if single else part)
        whole = sequences.clone()
        selection.put(part[:, None] if single else part, whole, selection.columns)
        return undo(whole)


def _edited(key: str | Site, function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    shape, new = tensor.shape, function(tensor)
    if not isinstance(new, Tensor):
        raise InputError(f"The edit at {key!r} returned {type(new).__name__}; return a tensor.")
    if new.shape != shape:
        try:
            new = new.expand(shape).clone()
        except RuntimeError:
            raise InputError(
                f"The edit at {key!r} returned shape {tuple(new.shape)}; "
                f"return {tuple(shape)}, as it received."
            ) from None
    return new.to(tensor)


def _is_recorder(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("transformers.")


def _move_to_end(hooks: Any, keys: list[int]) -> None:
    for key in keys:
        if key in hooks:
            hooks.move_to_end(key)
