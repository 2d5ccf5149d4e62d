"""Takes one function through the checks, from the cheapest to the dearest, to a result."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from nnassay._errors import InputError
from nnassay.assays.gradients._claims import ARM, METRIC, SCHEMA, GradientsConfig, claim_for
from nnassay.assays.gradients._page import layout
from nnassay.evidence import to_table
from nnassay.numerics import (
    MOST_WORK,
    Exact,
    Float64,
    NoPreciseForm,
    Perturbed,
    at_entry,
    check_torch,
    converted,
    dense,
    distance,
    pytree,
    undisturbed,
)
from nnassay.numerics.backward import (
    KINKED,
    Fault,
    FormulaCheck,
    GradientError,
    GradientProblem,
    Outcome,
    RoundingCheck,
    erased_effect,
    flipped_gradients,
)
from nnassay.runs import Manifest, Result, Runner, progress
from nnassay.sites import dtype_name, tensors_hash, usable_device

# A function that makes no more numbers than this is cheap enough to repeat exactly on a hunch.
_TINY = 2_000
_MOST_TRIED = 2


def run_check(
    fn: Callable[..., Any],
    inputs: Any,
    config: GradientsConfig,
    runner: Runner,
    hashes: dict[str, str] | None = None,
) -> Result:
    def problem_afresh() -> GradientProblem:
        return GradientProblem(
            fn, inputs, config.autocast and getattr(torch, config.autocast), config.seed
        )

    check_torch()
    with undisturbed():
        problem = problem_afresh()
        try:
            outcomes, notes = _check(problem, runner.progress)
        except NoPreciseForm as error:
            try:
                with _unfused():
                    outcomes, notes = _check(problem_afresh(), runner.progress)
                notes.append(f"Plain kernels stood in for the fused ones, because {error}.")
            except NoPreciseForm:
                why = Outcome(f"there is no reference to compare with, because {error}")
                outcomes, notes = dict.fromkeys(problem.leaves, why), []
    given = {str(i): each for i, each in enumerate(pytree.tree_leaves(problem.inputs))}
    dtypes = sorted({dtype_name(each.dtype) for each in problem.variables.values()})
    if any(each.is_complex() for each in problem.variables.values()):
        notes.append("In a complex tensor, an entry's last index is 0 for the real part, else 1.")
    manifest = Manifest(
        assay="gradients",
        config={"function": getattr(fn, "__name__", type(fn).__name__), "dtypes": dtypes}
        | config.model_dump(),
        hashes={"inputs or weights": tensors_hash(given | problem.leaves), **(hashes or {})},
        notes=notes,
    )
    rows = to_table([_row(name, outcome) for name, outcome in outcomes.items()], SCHEMA)
    claims = [claim_for(name) for name in outcomes]
    return runner.saved(Result(manifest, claims, rows.to_pandas(), layout))


def _row(tensor: str, outcome: Outcome) -> dict[str, Any]:
    row: dict[str, Any] = {"tensor": tensor, "metric": METRIC, "note": outcome.note}
    if outcome.error is not None and outcome.tolerance:
        row |= {"error": outcome.error, "tolerance": outcome.tolerance}
        row["value"] = outcome.error / outcome.tolerance
    if fault := outcome.fault:
        row |= {"entry": fault.entry, "autograd": fault.autograd, "true": fault.true}
        row |= {name: getattr(fault.blame, name) for name in ("operation", "source", "cause")}
    return ARM.columns | row


def _check(problem: GradientProblem, show_progress: bool) -> tuple[dict[str, Outcome], list[str]]:
    checker = Checker(problem, show_progress=show_progress)
    return checker.outcomes(), checker.notes


def made_by(make: Callable[[], Any], config: GradientsConfig) -> tuple[Callable[..., Any], Any]:
    """A factory's function and inputs, moved and cast as the config asks."""
    device = config.device and usable_device(config.device)
    # The factory's own random weights and inputs are then the same in each run.
    torch.manual_seed(config.seed)
    made = make()
    if not (isinstance(made, tuple | list) and len(made) == 2 and callable(made[0])):
        raise InputError(
            f"The factory returned a {type(made).__name__}. It must return (fn, inputs): a "
            "function or a module, and a tuple of its arguments."
        )
    fn, inputs = made
    if config.dtype or device:
        check_torch()
        problem = GradientProblem(fn, inputs, None, 0)
        held = [each for name, each in problem.variables.items() if not name.startswith("inputs")]
        dtype = getattr(torch, config.dtype) if config.dtype else None
        inputs = converted(problem.inputs, held, problem.state.roots, dtype, device)
    return fn, inputs


class Checker:
    """Holds each gradient against its float64 shadow, and then against central differences."""

    def __init__(self, problem: GradientProblem, *, show_progress: bool) -> None:
        self._problem, self._show_progress = problem, show_progress
        self._perturbed: dict[str, GradientError] = {}
        in_float64 = all(each.dtype is torch.float64 for each in problem.leaves.values())
        self._rounding = RoundingCheck(
            problem, Perturbed() if in_float64 else Float64(), taped=False
        )
        self._formula = FormulaCheck(problem, self._rounding)

    def outcomes(self) -> dict[str, Outcome]:
        if not self._repeatable():
            why = (
                "the function is not repeatable: two calls from one torch seed give different "
                "outputs, so fix any other source of randomness, and any state that it keeps"
            )
            return dict.fromkeys(self._problem.leaves, Outcome(why))
        self._look_closer()
        readings = self._rounding.readings
        found = {name: self._from_rounding(name, each) for name, each in readings.items()}
        for name, outcome in flipped_gradients(
            self._problem, self._rounding, self._formula.independent
        ).items():
            found[name] = found[name] if found[name].fault else outcome
        rest = [name for name in found if not self._final(name, found[name])]
        if any(each.isnan().any() for each in self._rounding.outputs):
            why = "the function's value is NaN at this point, in float64 too, so it has no gradient"
            return found | dict.fromkeys(rest, Outcome(why))
        for name, outcome in self._from_formula(rest):
            if outcome.fault or _passes(found[name]):
                found[name] = outcome
        if gone := erased_effect(self._problem, self._rounding):
            found = {name: Outcome(gone) if _passes(each) else each for name, each in found.items()}
        return found

    @property
    def notes(self) -> list[str]:
        count = sum(flip.count for flip in self._rounding.lock_step.flips)
        if not count or not self._rounding.trusted:
            return []
        return [
            f"Rounding decided {count} of the branches, such as a ReLU's side or a maximum's "
            "place. A few among many are ordinary, and the reference follows them."
        ]

    @property
    def _exact(self) -> bool:
        return isinstance(self._rounding.arithmetic, Exact)

    def _repeatable(self) -> bool:
        def alike(outputs: list[torch.Tensor]) -> bool:
            return all(
                a.equal(b)
                or distance(a.nan_to_num(), b.nan_to_num().double()) <= 16 * self._rounding.eps
                for a, b in zip(self._problem.plain.outputs, outputs, strict=True)
            )

        return alike(self._rounding.ran.outputs) or alike(self._problem.run(backward=False).outputs)

    def _look_closer(self) -> None:
        """Repeats the lock-step run with a tape, and more precisely where float64 may not do."""
        problem, first = self._problem, self._rounding
        zeros = first.has_bare_zeros()
        hunch = first.lock_step.work <= _TINY and (first.has_zeros() or not first.trusted)
        if first.doubted:
            self._rounding = RoundingCheck(problem, first.arithmetic, taped=True)
        if (self._rounding.doubted or zeros or hunch) and first.lock_step.work <= MOST_WORK:
            try:
                self._rounding = RoundingCheck(problem, Exact(), taped=True)
                return
            except NoPreciseForm:
                pass
        if zeros and first.trusted and RoundingCheck(problem, Perturbed(), taped=False).doubted:
            self._perturbed = RoundingCheck(problem, Perturbed(), taped=True).readings

    def _from_rounding(self, name: str, reading: GradientError) -> Outcome:
        fault, rounding = reading.fault, self._rounding
        if not reading.doubted:
            perturbed = self._perturbed.get(name)
            return _beyond(perturbed) if perturbed and perturbed.fault else self._supported(reading)
        if reading.drifts:
            return Outcome(
                f"the error is {reading.error:.2g}, too near the tolerance of "
                f"{reading.tolerance:.2g} to tell a fault from rounding that has built up; try "
                "a larger batch, or a wider dtype"
            )
        if fault and math.isnan(fault.true) and not math.isfinite(fault.autograd):
            return self._not_finite(name, reading, fault)
        known = fault and not math.isnan(fault.true)
        whole = reading.tolerance == rounding.tolerance
        misled = not known or (whole and rounding.lock_step.flips and not self._exact)
        if misled and rounding.trusted and (alone := self._right_alone(name)):
            return self._supported(alone)
        if not (fault and known and rounding.trusted):
            return _beyond(reading)
        return Outcome.refuted(fault, reading.error, reading.tolerance)

    def _supported(self, reading: GradientError) -> Outcome:
        measured = (
            "its terms cancel, and what rounding leaves of them" if reading.cancels else "the error"
        )
        note = (
            f"autograd agrees with {self._rounding.arithmetic.name} and with central differences: "
            f"{measured} is {reading.error:.2g}, within the tolerance of {reading.tolerance:.2g}"
        )
        return Outcome(note, reading.error, reading.tolerance)

    def _not_finite(self, name: str, reading: GradientError, fault: Fault) -> Outcome:
        """Autograd's answer is not finite at any precision, so differences give the truth."""
        real = dense(self._problem.plain.gradients[name])
        broken = [tuple(index) for index in (~real.isfinite()).nonzero()[:_MOST_TRIED].tolist()]
        slopes = {index: self._formula.true_slope(name, index) for index in broken}
        finite = all(each.isfinite().all() for each in self._problem.plain.outputs)
        if known := {index: true for index, true in slopes.items() if true is not None}:
            index = max(known, key=lambda each: round(abs(known[each]), 6))
            fault = Fault(at_entry(index), real[index].item(), known[index], fault.blame)
            return Outcome.refuted(fault, 1.0, reading.tolerance)
        if finite and math.isnan(fault.autograd):
            return Outcome.refuted(fault, 1.0, reading.tolerance)
        why = KINKED if finite else "the function's value is not finite"
        return Outcome(f"{fault.entry} {why}; autograd gives {fault.autograd}, from {fault.blame}")

    def _right_alone(self, name: str) -> GradientError | None:
        """A shadow that was led down a branch against its own values can mislead."""
        real, true = self._problem.plain.gradients.get(name), self._formula.independent().get(name)
        if real is None or true is None:
            return None
        reading = GradientError(distance(dense(real), true), self._rounding.tolerance)
        return reading if reading.error <= reading.tolerance else None

    def _final(self, name: str, outcome: Outcome) -> bool:
        """Whether float64 differences have nothing to add."""
        reading = self._rounding.readings[name]
        if outcome.fault and (self._exact or not reading.fault):
            return True
        return reading.fault is not None and math.isnan(reading.fault.true) and not _passes(outcome)

    def _from_formula(self, names: list[str]) -> Iterator[tuple[str, Outcome]]:
        cancelled = {name for name in names if self._rounding.readings[name].cancels}
        pending = self._formula.unsettled(names, cancelled) if names else []
        if not pending:
            return
        with progress(0, len(pending), shown=self._show_progress and len(pending) > 8) as advance:
            for name in pending:
                if outcome := self._formula.examine(name, name in cancelled):
                    yield name, outcome
                advance(f"differences in {name}")


def _passes(outcome: Outcome) -> bool:
    return outcome.error is not None and not outcome.fault


def _beyond(reading: GradientError) -> Outcome:
    place = f" {reading.fault.entry}, from {reading.fault.blame} on," if reading.fault else ""
    return Outcome(
        f"the gradient{place} rests on the last bits of float64, so it is beyond the reference's "
        "precision; a smaller case can be settled exactly"
    )


@contextmanager
def _unfused() -> Iterator[None]:
    """Replaces the vendors' fused kernels, some of which have no float64 form, by plain ones."""
    libraries: tuple[Any, ...] = (torch.backends.mkldnn, torch.backends.cudnn)
    before = [each.enabled for each in libraries]
    try:
        for each in libraries:
            each.enabled = False
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        for each, enabled in zip(libraries, before, strict=True):
            each.enabled = enabled
