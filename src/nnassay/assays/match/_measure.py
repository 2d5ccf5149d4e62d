"""Settles the two claims for a pair: first whether the maths is the same, then the accuracy."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from nnassay._errors import InputError
from nnassay.assays.match._claims import ALLOWANCES, MOST_ERROR, Outcome
from nnassay.assays.match._pair import Pair, Sizes, gaps_between, worst
from nnassay.numerics import (
    SLIGHT,
    WIDE,
    Computation,
    Entry,
    Float64,
    Parting,
    Run,
    Step,
    Trace,
    diagnose,
    first_parting,
    half_ulp,
    parting_under_noise,
    spacing,
    trail,
    worst_entry,
)
from nnassay.sites import dtype_name

EXACT = 1e-10
"""Two float64 runs of the same maths are closer than this, relative to their terms."""
_FLOAT32 = torch.finfo(torch.float32).eps
_NUDGES = 6
_JITTERS = 11
# The error of fewer numbers than this is too much a matter of chance to be judged on one input.
_FEW = 32
# The largest of many errors varies more than their Euclidean norm.
_LIMITS = MOST_ERROR * np.array([1, 2])


@dataclass(frozen=True)
class Match:
    """The two claims' outcomes, and the tolerances of `assert_close` that rounding explains."""

    same_maths: Outcome
    as_accurate: Outcome
    atol: float | None = None
    rtol: float | None = None


def match(pair: Pair) -> Match:
    if stopped := _cannot_compare(pair):
        return Match(stopped, Outcome("accuracy is compared only where the maths is the same"))
    limit = _limit_of_gap(pair)
    maths = _same_maths(pair, limit)
    if maths.holds:
        accuracy = _as_accurate(pair)
    else:
        accuracy = Outcome("accuracy is compared only where the maths is the same")
    return Match(maths, accuracy, *_tolerances(pair, limit, accuracy.holds))


def _cannot_compare(pair: Pair) -> Outcome | None:
    for side in pair.sides:
        if not side.repeats:
            return Outcome(
                f"the {side.role} does not repeat: two calls from one seed give different outputs, "
                "so fix any other source of randomness, and any state that it keeps"
            )
    for (name, _), a, b in zip(pair.names, *map(pair.plain, pair.sides), strict=True):
        if a.shape != b.shape:
            note = f"{name} has the shape {list(a.shape)} in the reference, and {list(b.shape)}"
            return Outcome(f"{note} in the candidate", name, math.inf, EXACT)
    if all(each.isnan().all() for each in pair.true(pair.reference)):
        return Outcome("the reference is NaN throughout, in float64 too; try other inputs")
    return None


def _limit_of_gap(pair: Pair) -> Sizes:
    """How large a gap the rounding that no precise run can take away would explain."""
    if worst(pair.gap, EXACT * pair.scale)[0] <= 1 and not _compiled(pair):
        return EXACT * pair.scale
    allowance = _least_allowance(pair)
    for side, other, error in zip(pair.sides, pair.sides[::-1], pair.errors[::-1], strict=True):
        # A kernel that cannot be seen into may round as much as the other side would in its dtype.
        allowance = np.maximum(allowance, error * pair.kernel_eps(side) / other.eps)
    nudgeable = [side for side in pair.sides if pair.private(side)]
    for draw in range(_NUDGES if nudgeable and np.isfinite(pair.gap).all() else 0):
        ratio = worst(pair.gap, ALLOWANCES * allowance)[0]
        # No further draw would close a gap that is this far past the first two.
        if ratio <= 1 or (draw >= 2 and ratio > 1000 and not _few(pair).any()):
            break
        with suppress(InputError, KeyError):  # The nudge took it out of its domain.
            moves = [
                pair.between(
                    pair.listed(side, pair.nudged(side, draw).true), pair.true(side), finite=True
                )
                for side in nudgeable
            ]
            allowance = np.maximum(allowance, np.hypot.reduce(moves))
    return ALLOWANCES * allowance


def _least_allowance(pair: Pair) -> Sizes:
    """Float32's own error, which covers a constant that was typed to 8 digits."""
    in_float64 = all(side.eps <= Float64.eps for side in pair.sides)
    return pair.scale * (EXACT / ALLOWANCES if in_float64 else _FLOAT32)


def _same_maths(pair: Pair, limit: Sizes) -> Outcome:
    ratio, at = worst(pair.gap, limit)
    gap, allowed, name = pair.relative(pair.gap, at), pair.relative(limit, at), pair.names[at[0]][0]
    outcome = Outcome("", name, gap, allowed or EXACT)
    if ratio <= 1:
        return _explained(pair, limit, outcome)
    reference, candidate = pair.sides
    if reference.random and candidate.random and not reference.draws_like(candidate):
        return Outcome(
            "the two draw different random numbers from one seed; switch dropout and sampling "
            "off, or pass the noise as an input"
        )
    apart = f"{_of(pair, at)}they are {gap:.2g} apart with rounding taken away"
    if math.isinf(gap):
        apart = f"{_of(pair, at)}one has a number where the other has none, in float64 too"
    # A kernel in half precision already has a wide allowance. Two hidden sides have no yardstick.
    hidden = [eps for eps in map(pair.kernel_eps, pair.sides) if eps]
    if hidden and ratio <= (3 if max(hidden) <= _FLOAT32 else 1) * (10 if len(hidden) > 1 else 1):
        return Outcome(
            f"{apart}, a little past the {allowed:.2g} that rounding explains; a step that cannot "
            "be seen into may round more than is usual, so try it in a wider dtype"
        )
    parting = _located(pair, limit)
    rounding = pair.relative(pair.errors[0], at)
    note = (
        f"the two do other maths: {apart}, where a gap of {allowed:.2g} would be explained and "
        f"the reference's own rounding is {rounding:.2g}; {_place(parting)}"
    )
    if reference.random != candidate.random:
        note += (
            f"; only the {'reference' if reference.random else 'candidate'} draws random numbers"
        )
    if hidden:
        note += "; inside a step that cannot be seen into, far more rounding would look the same"
    return _naming(replace(outcome, note=note), parting)


def _explained(pair: Pair, limit: Sizes, outcome: Outcome) -> Outcome:
    """The outcome of a gap within its limit, unless the operations themselves show a fault."""
    if worst(limit, EXACT * pair.scale)[0] <= 1 and not _compiled(pair):
        note = f"the two agree exactly once rounding is taken away (to {outcome.measured:.1g})"
        return replace(outcome, note=note)
    private = [each for side in pair.sides for each in pair.private(side)]
    if worst(pair.gap, ALLOWANCES * _least_allowance(pair))[0] > 1:
        wrong = np.flatnonzero((pair.gap > EXACT * pair.scale).any(axis=1))
        if parting := parting_under_noise(*_traces(pair, wrong)):
            note = (
                f"the two do other maths: {_place(parting)}; there they are {parting.gap:.2g} "
                f"apart, which no earlier rounding explains, although their outputs are within it"
            )
            return _naming(replace(outcome, note=note, measured=parting.gap, limit=SLIGHT), parting)
    why = "float32's own error"
    if _compiled(pair) or any(map(pair.kernel_eps, pair.sides)):
        why = "the rounding in a compiled kernel or another step that cannot be seen into"
    elif private:
        why = "the rounding of stored values that only one side has"
    note = (
        f"the two agree up to {outcome.limit:.2g}, which is what {why} would explain (the gap is "
        f"{outcome.measured:.2g}); a smaller fault would be missed"
    )
    if any(spacing([each.values.dtype]) > _FLOAT32 for each in private):
        note += ", so check in float32 too"
    return replace(outcome, note=note)


def _traces(pair: Pair, wrong: Iterable[int]) -> tuple[Trace, Trace]:
    first, second = (
        Trace(side.run(taped=True, is_private=pair.is_private), [pair.names[i][k] for i in wrong])
        for k, side in enumerate(pair.sides)
    )
    return first, second


def _located(pair: Pair, limit: Sizes) -> Parting:
    wrong = np.flatnonzero((pair.gap > limit).any(axis=1))
    traces = _traces(pair, wrong)
    for side, trace in zip(pair.sides, traces, strict=True):
        if pair.private(side):
            with suppress(InputError):
                trace.compare_with(pair.nudged(side, 0, taped=True))
    ends = [pair.true(side)[wrong[0]] for side in pair.sides]
    share = (gaps_between(*ends) > EXACT * pair.scale[wrong[0], 1]).double().mean().item()
    return first_parting(*traces, share)


def _place(parting: Parting) -> str:
    places = [
        f"the {role}'s {step}"
        for role, step in (("candidate", parting.candidate), ("reference", parting.reference))
        if step
    ]
    if parting.rearranged:
        near = f", at or after {places[0]}" if places else ""
        return f"both compute the same numbers, so look at their order or selection{near}"
    return f"they first part at {' and '.join(places)}"


def _naming(outcome: Outcome, parting: Parting) -> Outcome:
    if step := parting.candidate or parting.reference:
        outcome = replace(outcome, operation=step.name, source=str(step.place))
    if step := parting.reference:
        outcome = replace(outcome, reference_operation=step.name, reference_source=str(step.place))
    return outcome


def _as_accurate(pair: Pair) -> Outcome:
    reference, candidate = (_error(pair, side) for side in pair.sides)
    if (np.isinf(reference) & np.isinf(candidate)).any():
        return Outcome("both sides overflow or give NaN where float64 does not; try smaller inputs")
    yardstick = np.maximum(reference, _one_rounding(pair))
    ratio, at = worst(candidate, _LIMITS * yardstick)
    few = _few(pair)
    if math.isfinite(ratio) and (few.all() or (ratio > 1 and (ratio < 4 or few[at[0]]))):
        if pooled := _pooled(pair, reference, candidate):
            reference, candidate, conditioning = pooled
            yardstick = np.maximum.reduce(
                [reference, _one_rounding(pair), few[:, None] * conditioning]
            )
            ratio, at = worst(candidate, _LIMITS * yardstick)
        if few[at[0]] and 1 < ratio <= (1.5 if pooled else 25):
            return Outcome(
                f"{_of(pair, at)}the candidate's error is {ratio * MOST_ERROR:.2g} times the "
                "reference's, but so few numbers can differ that much by chance; return more"
            )
    error, unit = pair.relative(candidate, at), pair.relative(yardstick, at)
    times = ratio * _LIMITS[at[1]]
    outcome = Outcome("", pair.names[at[0]][0], error, min(unit * _LIMITS[at[1]], 1e30) or EXACT)
    measured = (
        f"{_of(pair, at)}the candidate's rounding error is {error:.2g}, which is "
        f"{times:,.{int(times < 100)}f} times the reference's {unit:.2g}"
    )
    if not error:
        measured = "the candidate has no rounding error"
    if math.isinf(error):
        measured = (
            f"{_of(pair, at)}the candidate overflows or gives NaN, and the reference does not"
        )
    if ratio <= 1:
        return replace(outcome, note=measured)
    note = f"the maths is the same, but {measured}"
    if pair.reference.eps <= Float64.eps < pair.candidate.eps:
        why = "run the reference in the candidate's dtype, as the check makes its own float64 run"
        return replace(outcome, note=f"{note}; {why}")
    if not (found := _least_accurate_step(pair, at[0])):
        why = "it lies in stored values of a coarser dtype, or in a step that cannot be seen into"
        return replace(outcome, note=f"{note}; {why}")
    step, cause = found
    note += f"; the first operation at fault is {step}, and the cause is {cause}"
    return replace(outcome, note=note, operation=step.name, source=str(step.place))


def _error(pair: Pair, side: Computation) -> Sizes:
    """A near tie that rounding decided, as in top-k routing, is no error of the arithmetic."""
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


def _one_rounding(pair: Pair) -> Sizes:
    """Of each of the reference's outputs. One that is truly zero is held to the largest's."""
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


def _pooled(pair: Pair, *errors: Sizes) -> tuple[Sizes, Sizes, Sizes] | None:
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


def _least_accurate_step(pair: Pair, output: int) -> tuple[Step, str] | None:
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


def _tolerances(pair: Pair, limit: Sizes, accurate: bool) -> tuple[float, float]:
    """Twice what the two errors and the explained gap add up to, as one digit."""
    reference, candidate = pair.errors
    if not accurate:
        candidate = np.minimum(candidate, _LIMITS * np.maximum(reference, _one_rounding(pair)))
    sizes = reference + candidate + np.minimum(pair.gap, limit)
    floats = [i for i, each in enumerate(pair.plain(pair.reference)) if each.dtype in WIDE]
    eps = spacing([torch.float64, *(pair.plain(pair.reference)[i].dtype for i in floats)])
    return _rounded_up(2 * max(sizes[floats, 1], default=0)), _rounded_up(eps)


def _rounded_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value)) if value > 1e-300 else 1
    return float(f"{math.ceil(value / unit) * unit:.1g}")


def _compiled(pair: Pair) -> bool:
    return any(side.compiled for side in pair.sides)


def _few(pair: Pair) -> Any:
    return np.array([each.numel() < _FEW for each in pair.plain(pair.reference)])


def _of(pair: Pair, at: tuple[int, ...]) -> str:
    return f"in {pair.names[at[0]][0]}, " if len(pair.names) > 1 else ""
