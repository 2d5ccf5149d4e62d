"""KL divergence a token: between two edit sets, or between two models that take turns in memory."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnassay._errors import InputError
from nnassay.lm._edit_sets import Case
from nnassay.lm._model import LanguageModel
from nnassay.lm._passes import Passes

_TOP_TOKENS = 256
_SHARE_OF_MEMORY = 0.5
_LOWEST = -1e4
_ROWS_IN_CPU_CACHE = 8


class Divergences:
    """Keeps the unedited model's log-probabilities for the last texts, if they fit in memory."""

    def __init__(self, model: LanguageModel, passes: Passes) -> None:
        self._model, self._passes = model, passes
        self._kept: dict[Any, tuple[Tensor, Tensor]] = {}

    def clear(self) -> None:
        self._kept = {}

    def between(
        self, reference: Sequence[Case], others: Sequence[Sequence[Case]]
    ) -> NDArray[np.float64]:
        """[other, case]. Each of the others has the reference's tokens."""
        found = np.zeros((len(others), len(reference)))
        for group in self._groups(reference) if others else ():
            own = [reference[i] for i in group]
            starts = _starts(own)
            probs, entropies = self._distributions(own)
            parts, owners = [], []
            cases = [each[i] for each in others for i in group]
            for triples, log_probs in self._passes.log_probs(cases):
                for part in _parts(triples, log_probs):
                    rows = _index(starts[part[:, 0] % len(own)] + part[:, 1], probs)
                    edited = log_probs.index_select(0, _index(part[:, 2], log_probs))
                    products = edited.clamp_(min=_LOWEST).mul_(probs.index_select(0, rows))
                    parts.append(-products.sum(dim=1) - entropies[rows])
                    owners.append(part[:, 0])
            sums = _sums(owners, parts).reshape(len(others), len(own))
            found[:, group] = sums / np.diff(starts)
        # Rounding may take a divergence of 0 below it.
        return np.maximum(found, 0)

    def top_tokens(self, cases: Sequence[Case]) -> dict[str, NDArray[Any]]:
        """At each position, the likeliest tokens and their log-probabilities, and the rest's."""
        starts, count = _starts(cases), min(_TOP_TOKENS, self._model.codec.vocabulary)
        ids = np.empty((starts[-1], count), np.int32)
        values = np.empty((starts[-1], count + 1), np.float32)
        for triples, log_probs in self._passes.log_probs(cases):
            top = log_probs.topk(count, dim=1).indices
            rows = starts[triples[:, 0]] + triples[:, 1]
            ids[rows] = top.cpu().numpy()[triples[:, 2]]
            values[rows] = _lumped(log_probs, top).cpu().numpy()[triples[:, 2]]
        return {"top tokens": ids, "top log-probs": values}

    def from_top_tokens(
        self, other: Mapping[str, NDArray[Any]], cases: Sequence[Case]
    ) -> NDArray[np.float64]:
        starts, parts, owners = _starts(cases), [], []
        for triples, log_probs in self._passes.log_probs(cases):
            if other["top tokens"].max() >= log_probs.shape[1]:
                raise InputError(
                    f"The other model predicts tokens that {self._model.name} lacks, so the two "
                    "have no divergence. It needs one vocabulary."
                )
            for part in _parts(triples, log_probs):
                rows = starts[part[:, 0]] + part[:, 1]
                top, theirs = (
                    torch.from_numpy(other[name][rows]).to(log_probs.device)
                    for name in ("top tokens", "top log-probs")
                )
                ours = _lumped(log_probs[torch.from_numpy(part[:, 2])], top.long())
                parts.append((theirs.exp() * (theirs - ours)).sum(dim=1))
                owners.append(part[:, 0])
        return np.maximum(_sums(owners, parts) / np.diff(starts), 0)

    def _groups(self, cases: Sequence[Case]) -> Iterator[list[int]]:
        """Cases whose probabilities fit in memory together."""
        most = _SHARE_OF_MEMORY * self._model.memory / (4 * self._model.codec.vocabulary)
        group: list[int] = []
        used = 0
        for i, case in enumerate(cases):
            if group and used + len(case.more) + 1 > most:
                yield group
                group, used = [], 0
            group.append(i)
            used += len(case.more) + 1
        if group:
            yield group

    def _distributions(self, cases: Sequence[Case]) -> tuple[Tensor, Tensor]:
        """The probabilities and their entropy at every position of every case."""
        key = tuple((case.prompt, case.more) for case in cases)
        unedited = not any(case.edits.changes for case in cases)
        if unedited and key in self._kept:
            return self._kept[key]
        self.clear()
        starts, found = _starts(cases), None
        for triples, log_probs in self._passes.log_probs(cases):
            if found is None:
                shape = int(starts[-1]), log_probs.shape[1]
                found = log_probs.new_empty(shape), log_probs.new_empty(shape[0])
            for part in _parts(triples, log_probs):
                own = log_probs.index_select(0, _index(part[:, 2], log_probs)).clamp_(min=_LOWEST)
                rows, probs = _index(starts[part[:, 0]] + part[:, 1], own), own.exp()
                found[0].index_copy_(0, rows, probs)
                found[1].index_copy_(0, rows, -own.mul_(probs).sum(dim=1))
        assert found is not None
        if unedited:
            self._kept[key] = found
        return found


def _starts(cases: Sequence[Case]) -> NDArray[np.int64]:
    """Where each case's positions begin, among those of all the cases; and where they end."""
    return np.array([*accumulate((len(case.more) + 1 for case in cases), initial=0)])


def _parts(triples: NDArray[np.int64], log_probs: Tensor) -> list[NDArray[np.int64]]:
    """The triples, as many at a time as keeps the rows that they gather small."""
    size = _ROWS_IN_CPU_CACHE if log_probs.is_cpu else len(log_probs)
    return [triples[start : start + size] for start in range(0, len(triples), size)]


def _index(rows: NDArray[np.int64], of: Tensor) -> Tensor:
    return torch.as_tensor(rows, device=of.device)


def _lumped(log_probs: Tensor, top: Tensor) -> Tensor:
    """The log-probabilities of these tokens, and in a last column that of all the others."""
    rest = log_probs.scatter(1, top, -torch.inf).logsumexp(dim=1, keepdim=True)
    return torch.cat([log_probs.gather(1, top), rest], dim=1).clamp(min=_LOWEST)


def _sums(owners: Sequence[NDArray[np.int64]], parts: Sequence[Tensor]) -> NDArray[np.float64]:
    if not parts:
        return np.zeros(0)
    return np.bincount(np.concatenate(owners), torch.cat(list(parts)).cpu().numpy()).astype(float)
