"""Two computations side by side: their outputs, their distances, and what only one of them reads.

A size is an array with a row for each output, and a column for each of two norms: the Euclidean
and the maximum.
"""

import math
from contextlib import suppress
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.numerics._arithmetic import Float64, Perturbed
from nnassay.numerics._distances import largest, spacing
from nnassay.numerics._shadows import WIDE
from nnassay.numerics.forward._computation import Computation, Outputs, Run
from nnassay.numerics.forward._divergence import SLIGHT
from nnassay.numerics.forward._precise import Operand, differing
from nnassay.report import counted

Sizes = NDArray[np.float64]

EXACT = 1e-10
"""Two float64 runs of the same maths are closer than this, relative to their terms."""
FLOAT32 = torch.finfo(torch.float32).eps
_FEW = 32
_MOST_FUSED = 256


class Pair:
    """Raises `InputError` unless each output of one side has its counterpart on the other.

    Attributes:
        names: Each output's path on the two sides.
        compiled: Whether either side runs under `torch.compile`.
        few: For each output, whether it is so small that its error is a matter of chance.
    """

    def __init__(self, reference: Computation, candidate: Computation) -> None:
        self.reference, self.candidate = self.sides = reference, candidate
        self.names = _paired(list(reference.plain), list(candidate.plain))
        self.compiled = reference.compiled or candidate.compiled
        self.few = np.array([each.numel() < _FEW for each in self.plain(reference)])

    def listed(self, side: Computation, outputs: Outputs) -> list[Tensor]:
        return [outputs[names[side is self.candidate]] for names in self.names]

    def true(self, side: Computation) -> list[Tensor]:
        return self.listed(side, side.precise.true)

    def plain(self, side: Computation) -> list[Tensor]:
        return self.listed(side, side.plain)

    def between(self, first: list[Tensor], second: list[Tensor], *, finite: bool = False) -> Sizes:
        """The distances. `finite` leaves out the entries where only one has a number."""
        rows = []
        for a, b, fills in zip(first, second, self._fills, strict=True):
            gaps = gaps_between(a, b)
            if fills is not None and gaps.shape == fills.shape:
                gaps = gaps.masked_fill(fills, 0)
            rows.append(_norms(gaps.nan_to_num(0, 0) if finite else gaps))
        return np.array(rows)

    @cached_property
    def size(self) -> Sizes:
        """Of the reference's precise outputs. Each whole number counts as 1."""
        ours = self.true(self.reference)
        wide = [x if x.dtype in WIDE else torch.ones_like(x, dtype=torch.float64) for x in ours]
        return self.between(wide, [torch.zeros_like(each) for each in wide], finite=True)

    @cached_property
    def gap(self) -> Sizes:
        """What is left between the two once rounding is taken away."""
        return self.between(self.true(self.reference), self.true(self.candidate))

    @cached_property
    def errors(self) -> tuple[Sizes, Sizes]:
        """Each side's rounding error, in the entries that stay finite."""
        first, second = (self.error_of(side, finite=True) for side in self.sides)
        return first, second

    def error_of(self, side: Computation, *, finite: bool = False) -> Sizes:
        """In float64, which no run betters, it is the effect of disturbing the last bits."""
        error = self.between(self.plain(side), self.true(side), finite=finite)
        if side.eps > Float64.eps:
            return error
        moved = self.listed(side, side.run(arithmetic=Perturbed()).true)
        return np.maximum(error, self.between(moved, self.true(side), finite=True))

    @cached_property
    def smooth_errors(self) -> list[Sizes]:
        """`errors` without the jumps where rounding decided an index, a mask or a step."""
        floats = np.array([[each.dtype in WIDE] for each in self.true(self.reference)])
        found = []
        for side, error in zip(self.sides, self.errors, strict=True):
            if side.precise.mode.chooses and (self.gap > EXACT * self.size).any():
                arithmetic = Perturbed() if side.eps <= Float64.eps else None
                with suppress(InputError, KeyError):
                    run = side.run(follows=True, arithmetic=arithmetic)
                    if run.mode.flips:
                        ends = (self.listed(side, each) for each in (run.real, run.true))
                        error = np.minimum(error, self.between(*ends, finite=True))
            found.append(error * floats)
        return found

    @cached_property
    def scale(self) -> Sizes:
        """The outputs' size, or that of the terms behind them where those cancel or add up."""
        pairs = zip(self.smooth_errors, self.sides, strict=True)
        return np.maximum.reduce([self.size, *(error / side.eps for error, side in pairs)])

    def relative(self, sizes: Sizes, at: tuple[int, ...]) -> float:
        return float(sizes[at] / (self.size[at] or self.scale[at] or 1))

    def is_private(self, operand: Operand) -> bool:
        """Whether the other side read nothing with these values, in any order or grouping."""
        same, prints = self._shared
        return not (operand in same or operand.fingerprint in prints or operand.is_mask)

    def private(self, side: Computation) -> list[Operand]:
        return list(filter(self.is_private, side.precise.mode.operands))

    def kernel_eps(self, side: Computation) -> float:
        """The spacing of the results of its private steps that cannot be seen into; 0 if none."""
        made = [each.values for each in self.private(side) if each.fresh]
        seen_nothing = not side.precise.mode.dtypes
        return max((spacing([x.dtype]) for x in made if x.numel() > 1 or seen_nothing), default=0)

    def nudged(self, side: Computation, draw: int, *, taped: bool = False) -> Run:
        """A precise run with each private operand moved by half a unit in its last place."""
        return side.run(
            taped=taped,
            is_private=self.is_private,
            nudge=derive_seed(side.workspace.seed, side.role, draw),
            dithered=any(each.fresh for each in self.private(side)),
        )

    @cached_property
    def _shared(self) -> tuple[set[Operand], set[int]]:
        read = [side.precise.mode.operands for side in self.sides]
        same = set(read[0]) & set(read[1])
        own = [[each for each in operands if each not in same] for operands in read]
        counts = {each.values.numel() for operands in own for each in operands}
        prints = {each.fingerprint for each in same if each.values.numel() in counts}
        first, second = ([each.fingerprint for each in operands] for operands in own)
        prints |= set(first) & set(second)
        first, second = ([each for each in side if each not in prints] for side in (first, second))
        if (sum(first) - sum(second)) % 2**64 == 0:
            return same, prints | {*first, *second}
        return same, prints | _fused(first, set(second)) | _fused(second, set(first))

    @cached_property
    def _fills(self) -> list[Tensor | None]:
        """The entries that both sides mask with a huge negative number, which hides the rest."""
        found: list[Tensor | None] = []
        for a, b in zip(self.true(self.reference), self.true(self.candidate), strict=True):
            found.append(None)
            if a.is_floating_point() and a.shape == b.shape and (fills := a <= -1e4).any():
                rest = largest(a.masked_fill(fills, 0).nan_to_num(0, 0))
                if rest:
                    found[-1] = fills & (a < -100 * rest) & a.isclose(b.to(a), SLIGHT, 0)
        return found


def gaps_between(first: Tensor, second: Tensor) -> Tensor:
    """Entry by entry. Whole numbers are 0 or 1 apart, and a number is infinitely far from NaN."""
    if first.shape != second.shape:
        return torch.tensor(math.inf)
    second = second.to(first.device)
    if first.dtype not in WIDE and second.dtype not in WIDE:
        return (first != second).double()
    wide = torch.complex128 if first.is_complex() or second.is_complex() else torch.float64
    first, second = first.to(wide), second.to(wide)
    return (first - second).abs().nan_to_num(math.inf, math.inf).where(differing(first, second), 0)


def worst(sizes: Sizes, limits: Sizes) -> tuple[float, tuple[int, ...]]:
    """The largest ratio of a size to its limit, and its output and norm."""
    with np.errstate(all="ignore"):
        ratios = np.nan_to_num(sizes / limits, nan=0, posinf=math.inf)
    return float(ratios.max()), tuple(map(int, np.unravel_index(ratios.argmax(), ratios.shape)))


def _norms(gaps: Tensor) -> tuple[float, float]:
    top = gaps.max().item() if gaps.numel() else 0.0
    return (top * (gaps / top).norm().item() if 0 < top < math.inf else top), top


def _paired(first: list[str], second: list[str]) -> list[tuple[str, str]]:
    """By path; or in order, as between a tuple and a dict, unless both have keys."""
    if set(first) == set(second):
        return [(name, name) for name in first]
    keyed = all(any("['" in name for name in names) for names in (first, second))
    if len(first) == len(second) and (not keyed or len(first) == 1):
        return list(zip(first, second, strict=True))
    lone = next(name for name in [*first, *second] if name not in first or name not in second)
    raise InputError(
        f"The reference returns {counted(len(first), 'tensor')} and the candidate {len(second)}, "
        f"and only the {'reference' if lone in first else 'candidate'} has {lone}. Wrap them, so "
        "that both return the same things."
    )


def _fused(parts: list[int], wholes: set[int]) -> set[int]:
    """The fingerprints of weights that the other side holds joined, as q, k and v often are."""
    found = set()
    # The parts of one whole are read in turn, with at most a bias or another projection between.
    for stride in (1, 2, 3):
        for start in range(len(parts)):
            run = parts[start : start + stride * _MOST_FUSED : stride]
            for count, total in enumerate(accumulate(run), start=1):
                if total % 2**64 in wholes:
                    found |= {total % 2**64, *run[:count]}
    return found
