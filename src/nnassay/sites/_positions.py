"""Takes a site's positions out of a tensor, and puts them back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from nnassay._errors import InputError
from nnassay.sites._site import Site, Span
from nnassay.sites._tokens import GIVE_THE_MASK, Counts, Flags, Tokens

Undo = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Selection:
    """The site's tokens in one pass. Each array is (batch, tokens), or has one row for all.

    Attributes:
        columns: Where each is in the tensor.
        present: Whether it is there at all. A sequence may be shorter, or reach it in another pass.
        slots: Where it goes among all that the site names.
    """

    columns: Counts
    present: Flags
    slots: Counts

    def take(self, tensor: Tensor) -> Tensor:
        """A copy. Where a sequence has no such token, another of its tokens stands in."""
        columns = torch.as_tensor(self.columns, device=tensor.device)
        if len(columns) == 1:
            return tensor[:, columns[0]]
        return tensor[torch.arange(len(tensor), device=tensor.device)[:, None], columns]

    def put(self, part: Tensor, into: Tensor, at: Counts) -> None:
        """Copies the tokens that are present to `at`, which is `columns` or `slots`."""
        if len(at) == 1 and self.present.all():
            into[:, torch.as_tensor(at[0], device=into.device)] = part
            return
        rows, own = self.present.nonzero()
        rows, own, to = torch.as_tensor(np.stack([rows, own, at[rows, own]]), device=into.device)
        into[rows, to] = part[rows, own]


class Picker:
    """Finds one site's tokens in each pass, and raises if a sequence ends without one of them."""

    def __init__(self, site: Site, *, tokens_first: bool) -> None:
        self._site, self._tokens_first = site, tokens_first
        self._span = site.positions if isinstance(site.positions, Span) else None
        self._listed = np.atleast_1d(np.array(() if self._span else site.positions, np.int64))
        self._sequence: object = None
        self._missed: Any = np.zeros((1, 0), bool)
        self._lengths: Any = np.zeros(1, np.int64)
        self._has_picked = False

    def by_sequence(self, tensor: Tensor, tokens: Tokens) -> tuple[Tensor, Undo]:
        """The tensor as (batch, tokens, ...), and what gives such a one the first form again."""
        shape = tuple(tensor.shape)
        if tensor.ndim < 2:
            self._refuse(f"has the shape {shape}, with no axis 1", "Drop the positions")
        if self._tokens_first:
            if tensor.ndim == 2:
                return tensor[None], lambda whole: whole[0]
            return tensor.transpose(0, 1), lambda whole: whole.transpose(0, 1)
        if tokens.shape is None:
            return tensor, _same
        batch, width = tokens.shape
        if "experts" in self._site.path.split(".")[:-1] and tensor.ndim == 2:
            self._refuse(
                "holds the tokens that were routed to one expert, in the router's order",
                "Name the block that holds the experts, or drop the positions",
            )
        if shape[0] == batch * width and tensor.ndim == 2 and (tokens.named or width > 1):
            if not tokens.named and batch > 1:
                self._refuse("has its batch and tokens flattened into one axis", GIVE_THE_MASK)
            return tensor.unflatten(0, (batch, width)), lambda whole: whole.flatten(0, 1)
        fits = shape[1] == width or shape[1] == tokens.last < width
        if fits and tokens.named and tensor.ndim == 4 and shape[2] == width > 1:
            # As many heads as tokens. States are made token by token, and then transposed.
            fits = tensor.stride(1) > tensor.stride(2) and shape[3] != width
        if fits and shape[0] == 1 < batch and tokens.real is not None:
            # Such as the embedding of positions, which the model adds to every sequence.
            return tensor.expand(batch, *shape[1:]), _same
        if fits and shape[0] in (1, batch):
            return tensor, _same
        # A model of the user's own may pool its tokens, or add one of its own.
        elsewhere = tensor.ndim == 2 or width in shape[2:]
        if (
            tokens.strict
            or (tokens.named and elsewhere)
            or (tensor.ndim == 2 and shape[0] != batch)
        ):
            self._refuse(
                f"has the shape {shape}, whose axis 1 is not the {width} tokens of the {batch} "
                "sequence(s)",
                "Choose another module, or drop the positions and index the tensor yourself",
            )
        return tensor, _same

    def select(self, tensor: Tensor, tokens: Tokens) -> Selection | None:
        """For a tensor from `by_sequence`. None if this pass holds none of the site's tokens."""
        width = tensor.shape[1]
        length = tokens.cached + (tokens.shape[1] if tokens.shape and tokens.strict else width)
        real = np.ones((1, length), bool) if tokens.real is None else tokens.real
        self._check_doubt(tokens, len(tensor), length)
        lengths, before = real.sum(1)[:, None], real[:, : length - width].sum(1)[:, None]
        prompt = lengths if tokens.prompt is None else tokens.prompt[: len(real), None]
        if span := self._span:
            start = np.maximum(_counted(span.start or 0, prompt), 0)
            stop = (
                lengths if span.stop is None else np.minimum(_counted(span.stop, prompt), lengths)
            )
            first = np.maximum(start, before)
            wanted = first + np.arange(max((stop - first).max(), 0))
            present, slots = wanted < stop, wanted - start
        else:
            wanted = _counted(self._listed, prompt)
            present = (before <= wanted) & (wanted < lengths)
            slots = np.broadcast_to(np.arange(len(self._listed)), wanted.shape)
            in_cache = (wanted >= 0) & (wanted < real[:, : tokens.cached].sum(1)[:, None])
            self._note(tokens.sequence, present | in_cache, lengths)
        if not (kept := present.any(0)).any():
            return None
        self._has_picked = True
        columns = np.argsort(~real, axis=1, kind="stable")
        columns = np.take_along_axis(columns, wanted.clip(0, np.maximum(lengths - 1, 0)), axis=1)
        columns = (columns - (length - width)).clip(0)
        return Selection(columns[:, kept], present[:, kept], slots[:, kept])

    def check_picked(self) -> None:
        self._check_sequence()
        if not self._has_picked:
            raise InputError(
                f"The site '{self._site.path}' never fired at the positions "
                f"{self._site.positions}: no pass inside the with block ran such a token."
            )

    def _note(self, sequence: object, met: Flags, lengths: Counts) -> None:
        """A position may lie in what is generated, so it is checked once its sequence is over."""
        if sequence is not self._sequence:
            self._check_sequence()
            self._sequence, self._missed = sequence, True
        self._missed, self._lengths = self._missed & ~met, lengths

    def _check_sequence(self) -> None:
        if self._missed.any():
            row, slot = np.argwhere(self._missed)[0]
            position, length = self._listed[slot], self._lengths[row % len(self._lengths), 0]
            why = f"an input had {length} positions, counted from 0"
            if 0 <= position < length:
                why = "the module ran on the last tokens alone"
            raise InputError(
                f"The site '{self._site.path}' never fired at position {position}: {why}."
            )

    def _check_doubt(self, tokens: Tokens, batch: int, length: int) -> None:
        """Raises if what looks like a mask would move the site's tokens."""
        if tokens.doubt is None:
            return
        name, said = tokens.doubt
        if len(said) not in (1, batch) or ("mask" in name and said.shape[1] < length):
            return
        real = np.zeros((len(said), length), bool)
        real[:, : said.shape[1]] = said[:, :length]
        moved = ~real[:, np.where(self._listed < 0, -1, 0)] if not self._span else ~real
        triangle = np.tri(length, dtype=bool)
        is_causal = any(np.array_equal(said, each) for each in (triangle, ~triangle))
        if moved.any() and not is_causal:
            self._refuse(f"may hold padding, to judge by the argument '{name}'", GIVE_THE_MASK)

    def _refuse(self, what: str, fix: str) -> NoReturn:
        raise InputError(
            f"Positions cannot be counted at '{self._site.path}': its {self._site.side} {what}. "
            f"{fix}."
        )


class Gathered:
    """A site's tokens over the passes of one generation, as one tensor."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._sequence: object = None
        self._held = torch.empty(0)

    def add(self, part: Tensor, selection: Selection, tokens: Tokens) -> Tensor:
        """All so far. What a shorter sequence lacks is NaN, which no mean can pass over unseen."""
        positions = self._site.positions
        size = len(positions) if isinstance(positions, tuple) else 1
        size = max(size, int(selection.slots[selection.present].max()) + 1)
        is_new, self._sequence = tokens.sequence is not self._sequence, tokens.sequence
        if tokens.reordered and (tokens.cached or isinstance(positions, Span)):
            raise InputError(
                f"Beam search reorders its rows at every step, so '{self._site.path}' cannot be "
                "captured at generated tokens. Capture a pass over the finished sequences."
            )
        if part.shape[1] == size and selection.present.all():
            self._held = part
            return part
        if is_new or self._held.shape[1] < size:
            # Doubled, so that a long generation copies each token a few times only.
            shape = (len(part), size if is_new else 2 * size, *part.shape[2:])
            wider = part.new_full(shape, torch.nan if part.is_floating_point() else 0)
            if not is_new:
                wider[:, : self._held.shape[1]] = self._held
            self._held = wider
        selection.put(part, self._held, selection.slots)
        return self._held[:, :size]


def padded(nested: Tensor, tokens: Tokens | None) -> tuple[Tensor, Tokens, Undo]:
    """A nested tensor as a plain one, with its real tokens, and what nests such a one again."""
    rows = nested.unbind()
    lengths = [len(row) for row in rows]
    width = max(*lengths, tokens.shape[1] if tokens and tokens.shape else 0)
    plain = rows[0].new_zeros(len(rows), width, *rows[0].shape[1:])
    for i, row in enumerate(rows):
        plain[i, : len(row)] = row

    def nest(whole: Tensor) -> Tensor:
        own = [row[:length] for row, length in zip(whole, lengths, strict=True)]
        if nested.layout == torch.jagged:
            # The same offsets, or it could not be added to the tensors beside it.
            offsets = nested.offsets()  # type: ignore[attr-defined]
            return torch.nested.nested_tensor_from_jagged(torch.cat(own), offsets)
        return torch.nested.as_nested_tensor(own)

    real = np.arange(width) < np.array(lengths)[:, None]
    return plain, Tokens(object(), (len(rows), width), real=real, named=True, strict=True), nest


def _counted(positions: Any, prompt: Counts) -> Counts:
    """From the start, for each sequence."""
    return positions + prompt * (np.asarray(positions) < 0)


def _same(tensor: Tensor) -> Tensor:
    return tensor
