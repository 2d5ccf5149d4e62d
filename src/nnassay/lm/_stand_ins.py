"""Parts that stand in for a model's own for one call, so that the call skips needless work.

The model's forward method still makes the masks, positions, final norm and any soft cap, which
is why the fast path has no code for any one architecture.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

Prefixes = Mapping[int, Sequence[Tensor]]
"""Each layer's keys and values, as [prompt, head, position, size]."""


@contextmanager
def swapped(parent: nn.Module, parts: Mapping[str, nn.Module]) -> Iterator[None]:
    """Puts other modules under these names, until the block ends."""
    originals = {name: parent._modules[name] for name in parts}
    try:
        parent._modules.update(parts)
        yield
    finally:
        parent._modules.update(originals)


class SkippedBlock(nn.Module):
    """Returns a state that is already known, in the form that the real block returns it."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.__dict__["block"] = block
        self.arity: int | None = None
        self.state: Tensor | None = None

    def learn_form(self, _: nn.Module, args: Any, output: Any) -> None:
        """A forward hook for the real block."""
        self.arity = None if isinstance(output, Tensor) else len(output)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.state if self.arity is None else (self.state, *[None] * (self.arity - 1))

    def __getattr__(self, name: str) -> Any:
        # Some models ask a block for its kind of attention.
        return getattr(self.__dict__["block"], name)


class ShortHead(nn.Module):
    """The output head's rows for a few tokens."""

    def __init__(self, head: nn.Linear, tokens: Tensor) -> None:
        super().__init__()
        self.tokens = tokens
        self.weight = head.weight[tokens]
        self.bias = None if head.bias is None else head.bias[tokens]

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, self.weight, self.bias)


class PrefixCache(DynamicCache):  # type: ignore[misc]
    """Serves each row its prompt's keys and values, one layer at a time, and stores nothing.

    Args:
        prompts: Each row's prompt.
    """

    def __init__(self, prefixes: Prefixes, prompts: Tensor) -> None:
        super().__init__()
        self._prefixes, self._prompts = prefixes, prompts
        self._length = next((keys.shape[2] for keys, _ in prefixes.values()), 0)

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        # Padding the few prompts first lets one gather make the batch's whole tensor.
        joined = []
        for old, new in zip(self._prefixes[layer_idx], (keys, values), strict=True):
            room = (0, 0, 0, new.shape[2])
            if len(old) < len(new):
                whole = nn.functional.pad(old, room).index_select(0, self._prompts)
                whole[:, :, self._length :] = new
            else:
                whole = torch.cat([old.index_select(0, self._prompts), new], dim=2)
            joined.append(whole)
        return tuple(joined)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self._length

    def get_mask_sizes(self, query: int | Tensor, layer_idx: int = 0) -> tuple[int, int]:
        return self._length + (query if isinstance(query, int) else len(query)), 0


class PrefixRecorder(PrefixCache):
    """Also keeps each layer's keys and values as they are made, the prefix's included."""

    def __init__(self, prefixes: Prefixes, prompts: Tensor) -> None:
        super().__init__(prefixes, prompts)
        self.seen: dict[int, Sequence[Tensor]] = {}

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        joined = super().update(keys, values, layer_idx) if self._prefixes else (keys, values)
        self.seen[layer_idx] = joined
        return joined
