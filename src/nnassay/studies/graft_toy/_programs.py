"""Short programs over 11 values, with every step written out: `x0 op x1 op x2 op`."""

from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

VALUES = 11
LENGTH = 6
UNLABELLED = -100

_COMMON = ((1, 1), (1, 3), (1, 5), (2, 0), (3, 0), (-1, 0))
"""`x -> a·x + b` modulo 11: +1, +3, +5, ×2, ×3 and negation."""

OMEGA, PSI, _PAD = (VALUES + len(_COMMON) + i for i in range(3))
TOKENS = _PAD + 1

# Neither permutation is affine, so no chain of the common operations computes it.
_TABLES = {
    **{
        VALUES + i: [(a * x + b) % VALUES for x in range(VALUES)]
        for i, (a, b) in enumerate(_COMMON)
    },
    OMEGA: [7, 4, 9, 0, 8, 2, 10, 5, 1, 6, 3],
    PSI: [5, 8, 0, 6, 10, 9, 1, 3, 4, 2, 7],
}
_SEEN_INPUTS = 6

Programs = tuple[Tensor, Tensor]
"""Tokens, and each step's result at the position of its operation."""


@cache
def programs(skill: int, *, held_out: bool) -> Programs:
    """The programs of 1 to 3 steps that may use `skill`. A quarter of the longer are held out."""
    operations = [*range(VALUES, OMEGA), skill]
    written = [
        _written(start, steps)
        for count in (1, 2, 3)
        for steps in product(operations, repeat=count)
        for start in range(VALUES)
    ]
    order = np.random.default_rng(0).permutation(len(written))
    longer = order[order >= VALUES * len(operations)]
    held = np.isin(order, longer[: len(longer) // 4])
    chosen = torch.tensor(written)[order[held == held_out]]
    return chosen[:, 0], chosen[:, 1]


def stratum(*, with_omega: bool, held_out: bool) -> Programs:
    """The programs that use Ω, or those that do not, in a fixed random order."""
    tokens, results = programs(OMEGA, held_out=held_out)
    kept = (tokens == OMEGA).any(dim=1) == with_omega
    return tokens[kept], results[kept]


def is_seen(tokens: Tensor, results: Tensor) -> Tensor:
    """Whether a program applies Ω to none but the first 6 values."""
    return ~((tokens[:, 1:] == OMEGA) & (tokens[:, :-1] >= _SEEN_INPUTS)).any(dim=1)


def _written(value: int, steps: tuple[int, ...]) -> tuple[list[int], list[int]]:
    tokens, results = [value], [UNLABELLED]
    for operation in steps:
        value = _TABLES[operation][value]
        tokens += [operation, value]
        results += [value, UNLABELLED]
    return (tokens + [_PAD] * LENGTH)[:LENGTH], (results + [UNLABELLED] * LENGTH)[:LENGTH]
