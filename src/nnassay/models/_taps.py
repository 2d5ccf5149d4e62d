"""A model's states at its sites, always with the items first and the features last."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from nnassay._errors import InputError, blamed_on
from nnassay.models._calls import arguments, output_of
from nnassay.models._replay import Replay
from nnassay.sites import Site, capture, edit, place_of

MAX_WIDTH = 8192


@dataclass(frozen=True)
class Tap:
    """A site, and how its tensor is laid out.

    Attributes:
        axes: The axis of the items, and that of the features.
        shape: Of one item's state, with the features last.
    """

    site: Site
    axes: tuple[int, int]
    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        return self.shape[-1]

    def pairs_with(self, other: "Tap") -> bool:
        """Whether the two have the same positions."""
        return self.shape[:-1] == other.shape[:-1]

    def state_of(self, tensor: Tensor) -> Tensor:
        """In float32 at least, so that maps lose nothing to half precision."""
        exact = torch.promote_types(tensor.dtype, torch.float32)
        return tensor.detach().movedim(self.axes, (0, -1)).to(exact)

    def tensor_of(self, state: Tensor, like: Tensor) -> Tensor:
        """With the strides of `like`, since the model may go on to take a view of it."""
        return torch.empty_like(like).copy_(state.movedim((0, -1), self.axes))


class _Enough(Exception):
    """Ends a forward pass once every state that was asked for is in hand."""


class TappedModel:
    """A model with sites whose layout is known.

    Args:
        layers: More module paths, each tapped in the same way as the site.
        sample: Gives the inputs of that many items, to find the layout of each site with.

    Raises:
        InputError: The model does not run on the sample, or a site cannot serve.
    """

    def __init__(
        self,
        role: str,
        model: nn.Module,
        site: Site,
        *,
        layers: Sequence[str],
        sample: Callable[[int], Any],
        feature_axis: int | None,
    ) -> None:
        self.role, self.model = role, model
        # functional_call refuses DataParallel, so weights are named and swapped inside it.
        self.bare = model.module if isinstance(model, nn.DataParallel) else model
        self.device, self.dtype = place_of(model)
        sites = [replace(site, path=path) for path in dict.fromkeys([*layers, site.path])]
        # The axis that grows with the batch holds the items, whatever the model's convention.
        two, three = (self.tried(sample(count), sites, "target") for count in (2, 3))
        self.taps = {s.path: self._tap(s, two[s], three[s], feature_axis) for s in sites}
        self.tap = self.taps[site.path]

    def output(self, inputs: Any, weights: Mapping[str, Tensor] | None = None) -> Any:
        """The model's output; with `weights`, as if those stood in for its own."""
        if weights is None:
            return output_of(self.model, inputs)
        return torch.func.functional_call(self.bare, dict(weights), *arguments(self.model, inputs))

    def read(self, inputs: Any, taps: Sequence[Tap]) -> tuple[Any, list[Tensor]]:
        """The output, and the state at each tap."""
        with capture(self.model, [tap.site for tap in taps]) as seen:
            output = self.output(inputs)
        return output, [self._finite(tap, seen[tap.site]) for tap in taps]

    def states(self, inputs: Any, taps: Sequence[Tap]) -> list[Tensor]:
        """The state at each tap. Nothing above the last of them runs."""
        seen: dict[Tap, Tensor] = {}

        def keep(tap: Tap, tensor: Tensor) -> Tensor:
            seen[tap] = tensor.clone()
            if len(seen) == len(taps):
                raise _Enough
            return tensor

        with suppress(_Enough), edit(self.model, {t.site: partial(keep, t) for t in taps}):
            self.output(inputs)
        return [self._finite(tap, seen[tap]) for tap in taps]

    def holding(self, tap: Tap, state: Tensor) -> AbstractContextManager[None]:
        """While the block runs, the state at the tap is this one."""
        return edit(self.model, {tap.site: partial(tap.tensor_of, state)})

    def tried(self, inputs: Any, sites: Sequence[Site], name: str) -> dict[str | Site, Tensor]:
        """The tensor at each site, from a pass whose failure is blamed on the input."""
        fix = (
            "It gets each batch as it is: a tensor as the one argument, a tuple as several, "
            "and a dict as keywords."
        )
        with blamed_on(f"The {self.role}", fix, when=f"on the {name} inputs"):
            try:
                with capture(self.model, sites) as seen:
                    self.output(inputs)
            except InputError as error:
                raise InputError(f"In the {self.role}: {error}") from None
        return seen

    def _finite(self, tap: Tap, tensor: Tensor) -> Tensor:
        if not tensor.isfinite().all():
            raise InputError(
                f"The {self.role}'s state at '{tap.site.path}' is not finite in {self.dtype}. "
                "Check the inputs and the weights for NaN, or use a wider dtype."
            )
        return tap.state_of(tensor)

    def _tap(self, site: Site, two: Tensor, three: Tensor, feature_axis: int | None) -> Tap:
        where = f"The {self.role}'s tensor at '{site.path}', of shape {tuple(three.shape)},"
        sizes = list(zip(two.shape, three.shape, strict=False))
        growing = [axis for axis, (before, after) in enumerate(sizes) if before != after]
        if not three.is_floating_point() or three.ndim < 2:
            raise InputError(f"{where} holds no floating-point features. Choose another site.")
        if len(growing) != 1 or sizes[growing[0]] != (2, 3):
            raise InputError(
                f"{where} has no one axis for the batch's 3 items. Choose a site where items are "
                "kept apart, such as a whole block."
            )
        axis = self._usual_axis(three) if feature_axis is None else feature_axis
        if not -three.ndim <= axis < three.ndim or axis % three.ndim == growing[0]:
            raise InputError(f"{where} has no features on axis {axis}. Set feature_axis.")
        if three.shape[axis] > MAX_WIDTH:
            raise InputError(
                f"{where} has {three.shape[axis]} features, and the limit is {MAX_WIDTH}. If they "
                "are a flattened feature map, graft before the flattening."
            )
        axes = (growing[0], axis % three.ndim)
        return Tap(site, axes, tuple(three.movedim(axes, (0, -1)).shape[1:]))

    def _usual_axis(self, tensor: Tensor) -> int:
        """Axis 1 for a feature map, and the last for a vector or a sequence."""
        convolved = any(
            isinstance(module, nn.Conv1d) and module.out_channels == tensor.shape[1]
            for module in self.model.modules()
        )
        return 1 if tensor.ndim > 3 or convolved else -1


class TappedPass:
    """One batch in a model, which can then be run with other states at one tap.

    Args:
        fast: Whether what lies below the tap is replayed, and not computed again.

    Attributes:
        output: The untouched output.
        state: The untouched state at the tap.
    """

    def __init__(self, network: TappedModel, tap: Tap, inputs: Any, *, fast: bool) -> None:
        self._network, self._tap, self._inputs = network, tap, inputs
        self._sites = frozenset([tap.site])
        self._replay = Replay(network.model, [self._sites]) if fast else None
        with torch.no_grad(), self._replay.recording() if self._replay else nullcontext():
            self.output, (self.state,) = network.read(inputs, [tap])

    def under(self, state: Tensor) -> Any:
        """The output with this state at the tap. Gradients flow back to the state."""
        with ExitStack() as stack:
            if self._replay:
                stack.enter_context(self._replay.replaying(self._sites))
            stack.enter_context(self._network.holding(self._tap, state))
            return self._network.output(self._inputs)

    @property
    def size(self) -> int:
        """In bytes."""
        held = (each for each in tree_leaves([self.output, self.state]) if isinstance(each, Tensor))
        return sum(each.nbytes for each in held) + (self._replay.size if self._replay else 0)
