"""How much of a pair's mismatch rounding explains, and which operation makes the rest."""

import math
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import torch

from nnassay._errors import InputError
from nnassay.numerics._arithmetic import Float64
from nnassay.numerics._causes import Entry, diagnose, trail
from nnassay.numerics._distances import spacing, worst_entry
from nnassay.numerics._shadows import WIDE
from nnassay.numerics._tape import Step
from nnassay.numerics.forward._computation import Computation, Run
from nnassay.numerics.forward._divergence import Parting, Trace, first_parting
from nnassay.numerics.forward._pair import EXACT, FLOAT32, Pair, Sizes, gaps_between, worst
from nnassay.numerics.forward._precise import half_ulp
from nnassay.sites import dtype_name

_NUDGES = 6
_JITTERS = 11


def gap_limit(pair: Pair, allowances: float) -> Sizes:
    """How large a gap the rounding that no precise run can take away would explain.

    That is `allowances` times the outputs' largest movement when private operands are nudged.
    """
    if worst(pair.gap, EXACT * pair.scale)[0] <= 1 and not pair.compiled:
        return EXACT * pair.scale
    allowance = least_limit(pair, allowances) / allowances
    for side, other, error in zip(pair.sides, pair.sides[::-1], pair.errors[::-1], strict=True):
        # A kernel that cannot be seen into may round as much as the other side would in its dtype.
        allowance = np.maximum(allowance, error * pair.kernel_eps(side) / other.eps)
    nudgeable = [side for side in pair.sides if pair.private(side)]
    for draw in range(_NUDGES if nudgeable and np.isfinite(pair.gap).all() else 0):
        ratio = worst(pair.gap, allowances * allowance)[0]
        # No further draw would close a gap that is this far past the first two.
        if ratio <= 1 or (draw >= 2 and ratio > 1000 and not pair.few.any()):
            break
        with suppress(InputError, KeyError):  # The nudge took it out of its domain.
            moves = [
                pair.between(
                    pair.listed(side, pair.nudged(side, draw).true), pair.true(side), finite=True
                )
                for side in nudgeable
            ]
            allowance = np.maximum(allowance, np.hypot.reduce(moves))
    return allowances * allowance


def least_limit(pair: Pair, allowances: float) -> Sizes:
    """Float32's own error, which covers a constant that was typed to 8 digits."""
    in_float64 = all(side.eps <= Float64.eps for side in pair.sides)
    return pair.scale * (EXACT if in_float64 else allowances * FLOAT32)


def traces_of(pair: Pair, wrong: Iterable[int]) -> tuple[Trace, Trace]:
    """A taped precise run of each side, to be searched back from these outputs."""
    first, second = (
        Trace(side.run(taped=True, is_private=pair.is_private), [pair.names[i][k] for i in wrong])
        for k, side in enumerate(pair.sides)
    )
    return first, second


def located(pair: Pair, limit: Sizes) -> Parting:
    """Where the two sides first part, on the way to the outputs that are past the limit."""
    wrong = np.flatnonzero((pair.gap > limit).any(axis=1))
    traces = traces_of(pair, wrong)
    for side, trace in zip(pair.sides, traces, strict=True):
        if pair.private(side):
            with suppress(InputError):
                trace.compare_with(pair.nudged(side, 0, taped=True))
    ends = [pair.true(side)[wrong[0]] for side in pair.sides]
    share = (gaps_between(*ends) > EXACT * pair.scale[wrong[0], 1]).double().mean().item()
    return first_parting(*traces, share)


def rounding_error(pair: Pair, side: Computation) -> Sizes:
    """A side's error. A near tie that rounding decided, as in top-k routing, does not count."""
    error = pair.error_of(side)
    if followed := _followed(side):
        ends = (pair.listed(side, each) for each in (followed.real, followed.true))
        error = np.minimum(error, pair.between(*ends))
    return np.hypot(error, pair.gap) if _gap_is_error_of(pair, side) else error


def _followed(side: Computation, jitter: int | None = None) -> Run | None:
    if side.precise.mode.chooses:
        run = side.run(follows=True, jitter=jitter)
        if run.mode.flips and run.mode.near_ties:
            return run
    return None


def _gap_is_error_of(pair: Pair, side: Computation) -> bool:
    """Rounding that came before the run, or out of its sight, shows only in the gap."""
    if not pair.gap.any() or worst(pair.gap, EXACT * pair.scale)[0] <= 1:
        return False
    coarsest = [
        max((spacing([x.values.dtype]) for x in pair.private(each)), default=0)
        for each in pair.sides
    ]
    coarser = coarsest[1] > max(coarsest[0], pair.reference.eps)
    if side is pair.candidate:
        return coarser or bool(pair.kernel_eps(side))
    return bool(coarsest[0]) and not coarser


def one_rounding(pair: Pair) -> Sizes:
    """Half a unit in the last place of each output. One that is zero takes the largest's."""
    halves = []
    for plain, true in zip(pair.plain(pair.reference), pair.true(pair.reference), strict=True):
        if true.dtype not in WIDE:
            halves.append(torch.zeros(true.shape, dtype=torch.float64))
        elif plain.dtype is torch.float64:  # Python's numbers are, whatever they were made in.
            halves.append(true.abs() * pair.reference.eps / 2)
        else:
            halves.append(half_ulp(true.abs().contiguous(), plain.dtype))
    sizes = pair.between(halves, [torch.zeros_like(each) for each in halves], finite=True)
    zero = pair.size <= EXACT * pair.scale
    return np.where(zero, sizes.max(axis=0), sizes)


def pooled_errors(pair: Pair, *errors: Sizes) -> tuple[Sizes, Sizes, Sizes] | None:
    """Both sides' errors over several nearby inputs, and the effect of one rounding of those.

    None if there is nothing to move, or the moved inputs are not valid.
    """
    found, moves = [[each] for each in errors], []
    for draw in range(_JITTERS):
        try:
            true = [pair.listed(side, side.run(jitter=draw).true) for side in pair.sides]
            for side, own, precise in zip(pair.sides, found, true, strict=True):
                error = pair.between(pair.listed(side, side.jittered(draw)), precise)
                if followed := _followed(side, draw):
                    ends = (pair.listed(side, each) for each in (followed.real, followed.true))
                    error = np.minimum(error, pair.between(*ends))
                hidden = pair.between(*true) if _gap_is_error_of(pair, side) else 0
                own.append(np.hypot(error, hidden))
        except (InputError, KeyError):
            return None
        # The inputs moved by 1.4 units in the last place, in the mean square.
        moves.append(pair.between(true[0], pair.true(pair.reference), finite=True) / 2.8)
        if not moves[0].any():
            return None
    reference, candidate, moved = (np.hypot.reduce(x) / math.sqrt(len(x)) for x in (*found, moves))
    return (reference, candidate, moved) if np.isfinite([reference, candidate]).all() else None


def least_accurate_step(pair: Pair, output: int) -> tuple[Step, str] | None:
    """Follows the candidate's worst entry back to where its error grew most."""
    run = pair.candidate.run(taped=True, follows=True)
    end, eps = run.ends[pair.names[output][1]], pair.reference.eps
    if end.real.dtype not in WIDE:
        return None
    entry = Entry.at(end, worst_entry(end.real, end.shadow))
    hidden = pair.gap[output, 1] > abs(entry.real - entry.true)
    if hidden or not (links := trail(entry, eps)):
        return None
    found = diagnose(links, eps, lambda: False)
    coarse = [each for each in links if spacing([each.out.value.real.dtype]) > eps]
    if coarse and entry.finite:
        return coarse[-1].step, f"rounding to {dtype_name(coarse[-1].out.value.real.dtype)}"
    return found.step, "rounding" if found.step.traits.moves else found.cause
