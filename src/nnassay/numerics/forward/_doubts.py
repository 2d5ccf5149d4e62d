"""Gaps that are past their limit and need not be other maths: ties, and tables built two ways."""

from contextlib import suppress

import numpy as np

from nnassay._errors import InputError
from nnassay.numerics._distances import as_real, largest
from nnassay.numerics.forward._pair import FLOAT32, Pair, Sizes, worst
from nnassay.numerics.forward._precise import Operand

# Float32's error in the sine of a position of 32,768.
_MOST_TABLE_ERROR = 2**15 * FLOAT32


def rests_on_ties(pair: Pair, limit: Sizes) -> bool:
    """Whether the gap comes only from values that tie, or that lie on the edge of a step."""
    if not any(side.precise.mode.chooses for side in pair.sides):
        return False
    # A choice that is made out of sight, as in NumPy, flips as the other side's plain run does.
    errors, smooth = sum(pair.errors), sum(pair.smooth_errors)
    plain = pair.between(*map(pair.plain, pair.sides))
    flipped = (errors > 2 * smooth) & (pair.gap <= limit + errors) & (plain <= limit + smooth)
    if np.all(flipped | (pair.gap <= limit)):
        return True
    with suppress(InputError, KeyError):
        first, second = (pair.listed(side, side.run(untied=True).true) for side in pair.sides)
        return worst(pair.between(first, second), limit)[0] <= 1
    return False


def near_equal_tables(pair: Pair, limit: Sizes) -> tuple[int, float] | None:
    """The size and distance of two nearly equal stored tables, if the gap goes once they are one.

    A table has the error of all the steps that built it, and that grows with its length.
    """
    weights = set(pair.reference.workspace.weights.values())
    theirs, ours = (
        [each for each in pair.private(side) if not each.fresh and each not in weights]
        for side in pair.sides
    )
    stand_ins, found = {}, []
    for table in ours:
        size = table.values.numel()
        peers = [(_apart(table, x), x) for x in theirs if x.values.shape == table.values.shape]
        apart, nearest = min(peers, key=lambda peer: peer[0], default=(np.inf, table))
        if apart <= min(size * FLOAT32, _MOST_TABLE_ERROR):
            stand_ins[table.fingerprint] = nearest.shadow
            found.append((size, apart))
    if found:
        with suppress(InputError, KeyError):
            ends = pair.listed(pair.candidate, pair.candidate.run(stand_ins=stand_ins).true)
            if worst(pair.between(pair.true(pair.reference), ends), limit)[0] <= 1:
                return max(found, key=lambda each: each[1])
    return None


def _apart(table: Operand, other: Operand) -> float:
    """Infinite if only a few entries differ, which rounding does not do."""
    if (table.shadow.dtype, table.shadow.device) != (other.shadow.dtype, other.shadow.device):
        return np.inf
    gaps = as_real(table.shadow - other.shadow).nan_to_num(0)
    if gaps.count_nonzero() <= max(2, gaps.numel() / 100):
        return np.inf
    return largest(gaps) / (largest(as_real(table.shadow).nan_to_num(0, 0, 0)) or 1)
