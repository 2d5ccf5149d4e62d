"""The report of a forecast: its tables, figure, notes and method, and the call that repeats it."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from nnassay.assays.forecast import _calibration_page as calibration
from nnassay.assays.forecast._claims import CLAIMS, COSTS_LOSS, LOOKAHEAD, TITLES, TRUTH, VELOCITY
from nnassay.assays.forecast._config import GAUSSIAN, ForecastConfig
from nnassay.data import BUILT_IN_SETS
from nnassay.report import (
    Curves,
    Figure,
    Page,
    Rerun,
    Table,
    Yours,
    counted,
    listed,
    paged,
    python_call,
    settings_in,
)
from nnassay.runs import Manifest
from nnassay.verdicts import Judgement, estimate_by, matching

_RUN = ["depth", "width", "seed", "draw"]
_RULES = {"fa": "feedback alignment (FA)", "dfa": "direct feedback alignment (DFA)"}


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    config, evidence = manifest.config, judgement.evidence
    rule, measured = config["rule"].upper(), config["measure"]
    runs = _runs(evidence, config["steps"])
    tables = [
        Table("forecasts", f"Each mean gap at step {config['steps']}.", _means(evidence)),
        Table("finite_time_rows", "Every run. A blank is explained in its note.", runs),
    ]
    return Page(
        title=f"How much loss will {rule} cost against backprop?",
        method=_method(config, judgement),
        claims=CLAIMS,
        rerun=_call(config, judgement),
        notes=[*manifest.notes, *_notes(runs, config["steps"])],
        figures=[*_curves(evidence, config), *(calibration.figures(judgement) if measured else ())],
        tables=[calibration.metrics_table(judgement), *tables] if measured else tables,
    )


def _runs(evidence: pd.DataFrame, steps: int) -> pd.DataFrame:
    """A row for each run, in the form that `calibration` reads."""
    rows = evidence[evidence["metric"] != "curve"]
    values = rows.pivot(index=_RUN, columns=["metric", "arm"], values="value")
    runs = values["gap"][[arm for arm in TITLES if arm in values["gap"]]].copy()
    nothing = pd.Series(index=values.index, dtype=float)
    runs["horizon"] = (steps - values.get(("past-horizon", LOOKAHEAD.name), nothing)).astype(
        "Int64"
    )
    for arm in (VELOCITY, LOOKAHEAD):
        if arm.name in runs:
            fell_back = values.get(("fallback", arm.name), nothing)
            runs[arm.name.replace("_gap", "_fallback")] = fell_back.astype("Int64")
    runs["rate"] = values["rate", LOOKAHEAD.name]
    why = matching(rows, {"metric": "gap"}).dropna(subset="note").groupby(_RUN)["note"]
    runs["note"] = why.agg(lambda notes: "; ".join(notes.unique()))
    runs = runs.reset_index().rename_axis(columns=None)
    return runs.rename(columns={"seed": "init_seed", "draw": "feedback_draw"})


def _means(evidence: pd.DataFrame) -> pd.DataFrame:
    by = ["depth", "width", "arm"]
    means = estimate_by(matching(evidence, {"metric": "gap"}), by, ["seed"])
    past = matching(evidence, {"metric": "past-horizon"})
    counts = (past["value"] > 0).groupby([past[column] for column in by]).agg(["sum", "size"])
    status = pd.Series(
        [
            f"{'valid' if 2 * late < runs else 'invalid'}: {late} of {runs} runs past the horizon"
            for late, runs in counts.itertuples(index=False)
        ],
        counts.index,
        dtype=str,
    )
    means = means.join(status.rename("forecast"), on=by)
    means["forecast"] = means["forecast"].mask(means["estimate"].isna(), "invalid: a run diverged")
    order = {arm: place for place, arm in enumerate(TITLES)}
    return means.sort_values(
        by, key=lambda column: column.map(order) if column.name == "arm" else column
    )


def _curves(evidence: pd.DataFrame, config: Mapping[str, Any]) -> list[Figure]:
    rows = matching(evidence, {"metric": "curve"})
    means = estimate_by(rows, ["stratum", "arm", "role", "step"], ["seed"])
    names = {LOOKAHEAD.name: "observed, then forecast", TRUTH.name: "measured"}
    means = means.assign(x=means["step"].astype(int), label=means["arm"].map(names))
    past = matching(evidence, {"metric": "past-horizon", "arm": LOOKAHEAD.name})
    panels = []
    for cell, own in means.groupby("stratum", sort=False):
        marks = [(config["observed"], "last observed step")]
        if late := matching(past, {"stratum": cell})["value"].quantile(0.5, "higher"):
            marks.append((config["steps"] - late, "the median run's horizon"))
        levels = ((config["margin"], "margin"),)
        panels.append(
            Curves(cell, own, ("step", "gap"), 1.5, None, levels=levels, marks=tuple(marks))
        )
    caption = "The mean gap over the runs that did not diverge, with its 95% interval."
    return paged("gap_over_time", caption, panels)


def _notes(runs: pd.DataFrame, steps: int) -> Iterator[str]:
    of = f"of {len(runs)} runs"
    if late := runs["horizon"][runs["horizon"] < steps].tolist():
        yield f"In {len(late)} {of} the horizon is before step {steps}; the first is {min(late)}."
    elif runs["horizon"].notna().all():
        yield f"Every run's horizon reaches step {steps}."
    fallbacks = {
        "velocity_fallback": "Linear extrapolation fell back to relinearization",
        "lookahead_fallback": "The look-ahead turned upward and was held at its lowest loss",
    }
    for column, what in fallbacks.items():
        if column in runs and (count := runs[column].sum()):
            yield f"{what} in {count} {of}."
    if len(faults := runs["note"].dropna()):
        yield f"A gap is missing in {len(faults)} {of}. In the first, {faults.iloc[0]}."


def _method(config: Mapping[str, Any], judgement: Judgement) -> str:
    rule, steps = config["rule"].upper(), config["steps"]
    rate = (
        f"{config['rate']:g}"
        if config["rate"]
        else f"{config['relative_rate']:g} n over the largest eigenvalue of the initial tangent "
        "kernel"
    )
    networks = (
        f"an MLP ({config['model']}) with {counted(config['depths'][0], 'hidden layer')}"
        if config["model"]
        else f"MLPs with {config['activation']} activations and {'' if config['bias'] else 'no '}"
        f"biases, of depth {listed(config['depths'])} (hidden layers) and width "
        f"{listed(config['widths'])}"
    )
    source = f" of {config['data']}" if config["data"] != "the data" else ""
    method = (
        f"We trained {networks} by backprop and by {_RULES[config['rule']]}, from "
        f"{counted(config['inits'], 'initialization')} with "
        f"{counted(config['draws'], 'feedback draw')}{' each' if config['inits'] > 1 else ''}, for "
        f"{counted(config['observed'], 'full-batch step')} on the squared loss of "
        f"n = {config['examples']:,} examples{source}, at a learning rate of {rate}. Each residual "
        f"was then rolled out to step {steps} under the rule's linearized operator, and the gap is "
        f"{rule}'s loss minus backprop's."
    )
    if any(claim.name == COSTS_LOSS for claim in judgement.claims):
        method += (
            f" The claim was that the mean gap, as forecast by look-ahead interpolation, exceeds "
            f"{config['margin']:g}. "
            "It was invalid if a run diverged, or unless most runs' horizons reached the last "
            "step; a horizon ends where a rollout turns upward, or where the look-ahead's "
            "correction to relinearization is no longer small. The forecast's interval covers the "
            "spread between runs, and not the predictor's own error."
        )
    if config["measure"]:
        method += (
            f" After all forecasts were stored, every run was trained to step {steps}. The "
            f"baseline forecast was that the gap stays as it is at step {config['observed']}. "
            + calibration.method(judgement, baseline_told=True)
        )
    return method


def _call(config: Mapping[str, Any], judgement: Judgement) -> Rerun:
    data = config["data"]
    if config["model"]:
        config = {name: each for name, each in config.items() if name not in ("depths", "widths")}
    return python_call(
        "forecast",
        data
        if data in (*BUILT_IN_SETS, GAUSSIAN)
        else Yours("data", None if data == "the data" else data),
        model=Yours("model", config["model"]) if config["model"] else None,
        calibration_only=all(claim.name != COSTS_LOSS for claim in judgement.claims) or None,
        **settings_in(config, ForecastConfig),
    )
