"""What the fast path and plain hooks both do: run prompts with their last position edited."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nnassay.lm._text import Tokens


@dataclass(frozen=True)
class Edit:
    """`state <- vector` or `state <- state + vector`, at one block's output.

    Attributes:
        vector: [width], or [prompt, width] to give each prompt its own.
    """

    layer: int
    vector: Tensor
    replace: bool


class Row(NamedTuple):
    """A prompt, by its index, followed by draft tokens, under an edit or none.

    A start token in the draft is padding: the results from there on mean nothing.
    """

    prompt: int
    draft: Tokens
    edit: Edit | None


class Engine(Protocol):
    """The rows of one call have drafts of one length."""

    def batch_size(self, draft_length: int) -> int:
        """How many rows one call may take."""

    def features(self, rows: Sequence[Row]) -> Tensor:
        """[row, 1 + draft length, any]: what `logits` needs, from the prompt's last token on."""

    def logits(self, features: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Float32 logits from [n, any] features, over these tokens or over all."""


def changes(rows: Sequence[Row], positions: Tensor) -> dict[int, Callable[[Tensor], Tensor]]:
    """For each edited layer, what applies its rows' edits in place, each at its own position."""
    by_layer = defaultdict(list)
    for i, row in enumerate(rows):
        if row.edit:
            by_layer[row.edit.layer].append((i, row.edit, row.prompt))

    def change(layer: int, hidden: Tensor) -> Tensor:
        own = by_layer[layer]
        index = torch.tensor([i for i, _, _ in own])
        where = index, positions[index]
        vectors = [e.vector if e.vector.ndim == 1 else e.vector[prompt] for _, e, prompt in own]
        new = torch.stack(vectors).to(hidden)
        replace = torch.tensor([e.replace for _, e, _ in own], device=hidden.device)
        hidden[where] = torch.where(replace[:, None], new, hidden[where] + new)
        return hidden

    return {layer: partial(change, layer) for layer in by_layer}
