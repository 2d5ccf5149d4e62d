"""Settles the two claims for a pair: first whether the maths is the same, then the accuracy."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnassay._errors import InputError
from nnassay.assays.match._claims import (
    ALLOWANCES,
    MOST_ERROR,
    NOT_COMPARED,
    SCHEMA,
    Match,
    MatchConfig,
    Outcome,
    claim_for,
)
from nnassay.assays.match._page import layout
from nnassay.evidence import to_table
from nnassay.numerics import WIDE, Float64, check_torch, converted, pytree, spacing, undisturbed
from nnassay.numerics.forward import (
    EXACT,
    FLOAT32,
    SLIGHT,
    Computation,
    Pair,
    Parting,
    Sizes,
    Workspace,
    gap_limit,
    least_accurate_step,
    least_limit,
    located,
    near_equal_tables,
    one_rounding,
    parting_by_setting,
    parting_under_noise,
    pooled_errors,
    rests_on_ties,
    rounding_error,
    traces_of,
    worst,
)
from nnassay.runs import Manifest, Result, Runner
from nnassay.sites import dtype_name, tensors_hash, usable_device

# The largest of many errors varies more than their Euclidean norm.
_LIMITS = MOST_ERROR * np.array([1, 2])
# A constant that was typed to 8 digits seldom moves an output by more than this.
_SMALL_GAP = 100 * FLOAT32


def run_check(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    inputs: Any,
    config: MatchConfig,
    runner: Runner,
    notes: Sequence[str] = (),
) -> Result:
    check_torch()
    with undisturbed():
        workspace = Workspace(config.seed)
        pair = Pair(
            Computation("reference", reference, inputs, workspace),
            Computation("candidate", candidate, inputs, workspace),
        )
        found = match(pair)
    given = {str(i): each for i, each in enumerate(pytree.tree_leaves(pair.reference.inputs))}
    dense = {k: x for k, x in given.items() if isinstance(x, Tensor) and x.layout is torch.strided}
    dtypes = {dtype_name(each.dtype) for side in pair.sides for each in side.plain.values()}
    manifest = Manifest(
        assay="match",
        config={"reference": _name(reference), "candidate": _name(candidate)} | config.model_dump(),
        hashes={"inputs": tensors_hash({k: x.resolve_conj() for k, x in dense.items()})},
        details={"dtypes": sorted(dtypes), "outputs": len(pair.names)},
        notes=[*notes, *notes_on(pair)],
    )
    return runner.saved(result_of(manifest, found.rows(None)))


def run_factory(make: Callable[..., Any], config: MatchConfig, runner: Runner) -> Result:
    """A factory that takes a `dtype` is given it. What another makes is converted afterwards."""
    device = config.device and usable_device(config.device)
    dtype = getattr(torch, config.dtype) if config.dtype else None
    # The factory's own random weights and inputs are then the same in each run.
    torch.manual_seed(config.seed)
    parameter = inspect.signature(make).parameters.get("dtype")
    if parameter and (dtype or parameter.default is parameter.empty):
        made, dtype = make(dtype=dtype or torch.float32), None
    else:
        made = make()
    if not (isinstance(made, tuple | list) and len(made) == 3 and all(map(callable, made[:2]))):
        raise InputError(
            f"The factory returned a {type(made).__name__}. It must return (reference, candidate, "
            "inputs): two functions or modules, and a tuple of their arguments."
        )
    reference, candidate, inputs = made
    if dtype or device:
        workspace = Workspace(config.seed)
        for role, side in (("reference", reference), ("candidate", candidate)):
            Computation(role, side, inputs, workspace)
        held = {each.dtype for root in workspace.state.roots for each in root.parameters()}
        if dtype and spacing({torch.float64, *(held & WIDE.keys())}) > spacing([dtype]):
            raise InputError(
                f"The factory's weights are coarser than {config.dtype}, and would keep their "
                "rounding, which would then read as a fault. Give the factory a dtype argument."
            )
        inputs = converted(inputs, (), workspace.state.roots, dtype, device)
    return run_check(reference, candidate, inputs, config, runner)


def match(pair: Pair, cause: str = "") -> Match:
    """What holds of each claim. If the `cause` of any gap is known, it is not searched for."""
    if stopped := _cannot_compare(pair):
        return Match(stopped, Outcome("accuracy is compared only where the maths is the same"))
    limit = gap_limit(pair, ALLOWANCES)
    maths = _same_maths(pair, limit, cause)
    if maths.holds:
        maths = _as_far_as_compared(pair, maths)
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


def _as_far_as_compared(pair: Pair, outcome: Outcome) -> Outcome:
    for (name, _), each in zip(pair.names, pair.true(pair.reference), strict=True):
        if each.numel() and not each.isfinite().any():
            return Outcome(
                f"neither side has a finite number in {name}, in float64 too; try other inputs"
            )
    if ignored := dict.fromkeys(path for side in pair.sides for path in side.ignored):
        return replace(outcome, note=f"{outcome.note}; this leaves out {', '.join(ignored)}")
    return outcome


def _same_maths(pair: Pair, limit: Sizes, cause: str) -> Outcome:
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
    if hidden and ratio <= (3 if max(hidden) <= FLOAT32 else 1) * (10 if len(hidden) > 1 else 1):
        return Outcome(
            f"{apart}, a little past the {allowed:.2g} that rounding explains; a step that cannot "
            "be seen into may round more than is usual, so try it in a wider dtype"
        )
    if rests_on_ties(pair, limit):
        return Outcome(
            f"{apart}, but only where values tie or lie on the edge of a step, and the two decide "
            "those differently; if that does not matter, try inputs without ties, as in float32"
        )
    if tables := near_equal_tables(pair, limit):
        return Outcome(
            f"{apart}, all of it from a stored table of {tables[0]:,} numbers on each side; the "
            f"two tables are {tables[1]:.2g} apart, which the rounding in building them may "
            "explain, so build them inside the functions"
        )
    parting = Parting(None, None) if cause else located(pair, limit)
    rounding = pair.relative(pair.errors[0], at)
    note = (
        f"the maths differs: {apart}, where a gap of {allowed:.2g} would be explained and "
        f"the reference's own rounding is {rounding:.2g}; {cause or _place(parting)}"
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
    if worst(limit, EXACT * pair.scale)[0] <= 1 and not pair.compiled:
        return replace(outcome, note="the two agree exactly once rounding is taken away")
    if refuted := _fault_within_limit(pair, outcome):
        return refuted
    private = [each for side in pair.sides for each in pair.private(side)]
    # With nothing out of sight, only a side's own lost digits can have made the limit wide.
    wide = not (private or pair.compiled) or limit[:, :1] >= pair.size[:, :1] / 2
    doubted = wide & (pair.gap > _SMALL_GAP * pair.size) & (pair.size > EXACT * pair.scale)
    if doubted.any():
        _, at = worst(pair.gap * doubted, pair.size)
        return Outcome(
            f"{_of(pair, at)}they are {pair.relative(pair.gap, at):.2g} apart with rounding taken "
            f"away, but so many digits are lost that earlier rounding could explain "
            f"{pair.relative(limit, at):.2g}; try a wider dtype, or inputs that cancel less"
        )
    why = "float32's own error"
    if pair.compiled or any(map(pair.kernel_eps, pair.sides)):
        why = "the rounding in a compiled kernel or another step that cannot be seen into"
    elif private:
        why = "the rounding of stored values that only one side has"
    note = (
        f"the two agree up to {outcome.limit:.2g}, which is what {why} would explain (the gap is "
        f"{outcome.measured:.2g}); a smaller fault would be missed"
    )
    if any(spacing([each.values.dtype]) > FLOAT32 for each in private):
        note += ", so check in float32 too"
    return replace(outcome, note=note)


def _fault_within_limit(pair: Pair, outcome: Outcome) -> Outcome | None:
    wrong = np.flatnonzero((pair.gap > EXACT * pair.scale).any(axis=1))
    if not len(wrong):
        return None
    traces = traces_of(pair, wrong)
    if worst(pair.gap, least_limit(pair, ALLOWANCES))[0] > 1 and (
        parting := parting_under_noise(*traces)
    ):
        why = f"there they are {parting.gap:.2g} apart, which no earlier rounding explains"
        outcome = replace(outcome, measured=parting.gap, limit=SLIGHT)
    elif parting := parting_by_setting(*traces):
        _, at = worst(pair.gap, EXACT * pair.scale)
        gap, limit = pair.relative(pair.gap, at), pair.relative(EXACT * pair.scale, at)
        why, outcome = f"there {parting.setting}", Outcome("", pair.names[at[0]][0], gap, limit)
    else:
        return None
    gap = pair.relative(pair.gap, worst(pair.gap, pair.scale)[1])
    note = (
        f"the maths differs: {_place(parting)}; {why}, though the outputs are just {gap:.2g} apart"
    )
    return _naming(replace(outcome, note=note), parting)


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
    reference, candidate = (rounding_error(pair, side) for side in pair.sides)
    if (np.isinf(reference) & np.isinf(candidate)).any():
        return Outcome("both sides overflow or give NaN where float64 does not; try smaller inputs")
    yardstick = np.maximum(reference, one_rounding(pair))
    ratio, at = worst(candidate, _LIMITS * yardstick)
    few = pair.few
    if math.isfinite(ratio) and (few.all() or (ratio > 1 and (ratio < 4 or few[at[0]]))):
        if pooled := pooled_errors(pair, reference, candidate):
            reference, candidate, conditioning = pooled
            yardstick = np.maximum.reduce(
                [reference, one_rounding(pair), few[:, None] * conditioning]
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
    if not (found := least_accurate_step(pair, at[0])):
        why = "it lies in stored values of a coarser dtype, or in a step that cannot be seen into"
        return replace(outcome, note=f"{note}; {why}")
    step, cause = found
    note += f"; the first operation at fault is {step}, and the cause is {cause}"
    return replace(outcome, note=note, operation=step.name, source=str(step.place))


def _tolerances(pair: Pair, limit: Sizes, accurate: bool) -> tuple[float, float]:
    """Twice what the two errors and the explained gap add up to, as one digit."""
    reference, candidate = pair.errors
    if not accurate:
        candidate = np.minimum(candidate, _LIMITS * np.maximum(reference, one_rounding(pair)))
    sizes = reference + candidate + np.minimum(pair.gap, limit)
    floats = [i for i, each in enumerate(pair.plain(pair.reference)) if each.dtype in WIDE]
    eps = spacing([torch.float64, *(pair.plain(pair.reference)[i].dtype for i in floats)])
    return _rounded_up(2 * max(sizes[floats, 1], default=0)), _rounded_up(eps)


def _rounded_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value)) if value > 1e-300 else 1
    return float(f"{math.ceil(value / unit) * unit:.1g}")


def _of(pair: Pair, at: tuple[int, ...]) -> str:
    return f"in {pair.names[at[0]][0]}, " if len(pair.names) > 1 else ""


def result_of(manifest: Manifest, rows: list[dict[str, Any]]) -> Result:
    claims = [claim_for(row["claim"], row["check"]) for row in rows]
    return Result(manifest, claims, to_table(rows, SCHEMA).to_pandas(), layout)


def notes_on(pair: Pair) -> list[str]:
    notes = []
    for side in pair.sides:
        if side.blind and side.repeats:
            notes.append(f"Only the outputs of the {side.role} are seen, because {side.blind}.")
        if side.ignored:
            notes.append(f"{NOT_COMPARED}, of the {side.role}: {', '.join(side.ignored)}.")
    for (name, _), a, b in zip(pair.names, *map(pair.plain, pair.sides), strict=True):
        if a.dtype != b.dtype:
            kinds = f"{dtype_name(a.dtype)} in the reference, and {dtype_name(b.dtype)}"
            return [*notes, f"The dtype of {name} is {kinds} in the candidate."]
    return notes


def _name(fn: Any) -> str:
    return getattr(fn, "__name__", type(fn).__name__)
