"""What the fast path and plain hooks both do: run prompts with their last position edited."""

from collections.abc import Sequence
from dataclasses import dataclass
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
    """The rows of one call have drafts of one length, and edits at one layer or none at all."""

    def batch_size(self, draft_length: int) -> int:
        """How many rows one call may take."""

    def features(self, rows: Sequence[Row]) -> Tensor:
        """[row, 1 + draft length, any]: what `logits` needs, from the prompt's last token on."""

    def logits(self, features: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Float32 logits from [n, any] features, over these tokens or over all."""


def edited(states: Tensor, rows: Sequence[Row]) -> Tensor:
    """Each row's edit applied to its state, in [row, width]."""
    edits = [(row.edit, row.prompt) for row in rows if row.edit]
    if not edits:
        return states
    vectors = torch.stack([e.vector if e.vector.ndim == 1 else e.vector[i] for e, i in edits])
    replace = torch.tensor([edit.replace for edit, _ in edits], device=states.device)
    vectors = vectors.to(states)
    return torch.where(replace[:, None], vectors, states + vectors)
