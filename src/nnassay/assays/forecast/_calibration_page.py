"""The report of a calibration. A forecast that was measured shows the same figures and table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nnassay.assays.forecast._claims import BEATS_BASELINE, CLAIMS, TITLES, TRUTH
from nnassay.assays.forecast._config import CalibrationConfig
from nnassay.report import (
    COLOURS,
    SHADES,
    SHAPES,
    Figure,
    Page,
    Table,
    Yours,
    counted,
    listed,
    paged,
    python_call,
    settings_in,
)
from nnassay.runs import Manifest
from nnassay.verdicts import Claim, Finding, Judgement, matching, standard_errors_by

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.ticker import Locator


_HEADINGS = {"mae": "MAE", "relative-mae": "Relative MAE", "correlation": "Correlation"}
_SCATTERS = 3
_MOST_SERIES = 12

_MOST_TICKS = 8
_MOST_VECTOR_POINTS = 5000
_FAR = 10
"""Past this many times the largest measured gap, an axis turns logarithmic to keep all in view."""


@dataclass(frozen=True)
class ErrorBars:
    """Points with error bars, side by side at each `x`. Rows have a `label`.

    Attributes:
        colours: One for each label.
        reach: The largest measured gap.
        joined: Whether a line joins each label's points. Otherwise a line marks zero.
    """

    title: str
    rows: pd.DataFrame
    axes_names: tuple[str, str]
    colours: Sequence[Any]
    reach: float
    joined: bool = False
    height: float = 1.9

    def draw(self, axes: "Axes") -> None:
        if scale := _log_tail(self.rows["estimate"], self.reach):
            axes.set_yscale("symlog", **scale[0])
            axes.yaxis.set_major_locator(scale[1])
            axes.set_yticks([], minor=True)
        xs = np.sort(self.rows["x"].unique())
        series = self.rows.groupby("label", sort=False)
        spread = min(0.04 if self.joined else 0.13, 0.7 / series.ngroups)
        for i, (label, rows) in enumerate(series):
            at = xs.searchsorted(rows["x"]) + (i - (series.ngroups - 1) / 2) * spread
            colour, style = self.colours[i], SHAPES[i % len(SHAPES)] + ("-" if self.joined else "")
            axes.vlines(at, rows["low"], rows["high"], color=colour, linewidth=0.9)
            axes.plot(at, rows["estimate"], style, color=colour, label=label, ms=3, lw=1)
        if not self.joined:
            axes.axhline(0, color="black", linewidth=0.6, zorder=1)
        axes.set_xticks(*_thinned(xs))
        axes.set(xlabel=self.axes_names[0], ylabel=self.axes_names[1], xlim=(-0.5, len(xs) - 0.5))
        axes.grid(axis="y")


@dataclass(frozen=True)
class Scatter:
    """Measured against predicted, coloured by depth. Rows have those three columns."""

    title: str
    rows: pd.DataFrame
    height: float = 1.9

    def draw(self, axes: "Axes") -> None:
        from matplotlib import colormaps, colors

        rows = self.rows.sort_values(["depth", "predicted", "measured"])
        depths = np.sort(rows["depth"].unique())
        points = axes.scatter(
            rows["predicted"],
            rows["measured"],
            c=depths.searchsorted(rows["depth"]),
            cmap=colors.ListedColormap(colormaps["viridis"](np.linspace(0, 0.88, len(depths)))),
            vmin=-0.5,
            vmax=len(depths) - 0.5,
            s=7,
            alpha=0.8,
            linewidths=0,
            rasterized=len(rows) > _MOST_VECTOR_POINTS,
        )
        ends = [rows["measured"].min(), rows["measured"].max()]
        if scale := _log_tail(rows["predicted"], rows["measured"].abs().max()):
            axes.set_xscale("symlog", **scale[0])
            axes.xaxis.set_major_locator(scale[1])
            axes.set_xticks([], minor=True)
        else:
            ends = [min(ends[0], rows["predicted"].min()), max(ends[1], rows["predicted"].max())]
        axes.plot(ends, ends, "--", color="black", linewidth=0.8, label="measured = predicted")
        axes.set(xlabel="predicted gap", ylabel="measured gap")
        if len(depths) > 1:
            places, labels = _thinned(depths)
            axes.figure.colorbar(points, ax=axes, label="depth").set_ticks(places, labels=labels)


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    return Page(
        title="How good are these forecasts?",
        method=method(judgement),
        claims=CLAIMS,
        rerun=python_call(
            "calibration", Yours("rows"), **settings_in(manifest.config, CalibrationConfig)
        ),
        packages=(),
        notes=manifest.notes,
        figures=figures(judgement),
        tables=[metrics_table(judgement)],
    )


def method(judgement: Judgement, *, baseline_told: bool = False) -> str:
    claims = [claim for claim in judgement.claims if claim.name == "mae"]
    asked = claims[0].agreement
    assert asked is not None
    tested = [claim for claim in judgement.claims if claim.name == BEATS_BASELINE]
    truth = matching(judgement.evidence, {"metric": "gap", "arm": TRUTH.name})
    cells = truth["stratum"].nunique()
    clusters = "initializations" if claims[0].units == ("seed",) else "feedback draws"
    names = (
        TITLES[claim.arm].lower() if baseline_told else f"'{claim.arm}'"
        for claim in tested or claims
    )
    text = (
        f"The forecasts of {listed(names)} were set against {counted(len(truth), 'measured gap')} "
        f"in {counted(cells, 'cell')} of depth and width, by their mean absolute error (MAE), that "
        "error over the size of the mean gap, and Pearson's correlation"
        f"{', pooled and within cells' if cells > 1 else ''}. Cells are fixed, and the {clusters} "
        "in each are the clusters."
    )
    if asked.resamples:
        text += (
            f" The bootstrap drew {asked.resamples:,} resamples with seed {asked.seed}, and its "
            f"intervals are too short where a cell has few {clusters}."
        )
    if tested:
        baseline = "the baseline" if baseline_told else f"the baseline '{tested[0].baselines[0]}'"
        text += f" A predictor's MAE, over that of {baseline}, had to be below 1."
    return text


def metrics_table(judgement: Judgement) -> Table:
    found = {(f.claim, f.where.get("predictor")): _cell(f) for f in judgement.findings}
    rows = [
        {"Predictor": TITLES.get(arm, arm)}
        | {heading: found[name, arm] for name, heading in _HEADINGS.items()}
        for arm in _predictors(judgement)
    ]
    caption = "Each predictor, with 95% intervals. The findings say why a figure is undefined."
    return Table("finite_time_metrics_ci", caption, pd.DataFrame(rows))


def figures(judgement: Judgement) -> list[Figure]:
    predictors = _predictors(judgement)
    unit = next(iter(predictors.values())).units[0]
    gaps = matching(judgement.evidence, {"metric": "gap"})
    keys = ["stratum", "depth", "width", "seed", "draw"]
    wide = gaps.pivot(index=keys, columns="arm", values="value").reset_index()
    truth = wide[TRUTH.name]
    if truth.isna().all():
        return []

    def scatter(arm: str, letter: str = "") -> Scatter:
        rows = pd.DataFrame({"depth": wide["depth"], "predicted": wide[arm], "measured": truth})
        return Scatter(letter + TITLES.get(arm, arm), rows)

    arms, reach = list(predictors), truth.abs().max()
    letters = (f"({letter}) " for letter in "abcdef")
    colours = [SHADES[i % len(SHADES)] for i in range(len(arms))]
    if "baseline" in gaps["role"].unique():
        colours[-1] = COLOURS["baseline"]
    panels: list[ErrorBars | Scatter] = [
        _measured(next(letters), wide[keys].assign(value=truth), unit, reach),
        *(scatter(arm, next(letters)) for arm in arms[:_SCATTERS]),
        *(
            ErrorBars(
                f"{next(letters)}Residuals by {by}",
                _residuals(wide, arms[:_MOST_SERIES], by, unit),
                (by, "predicted − measured"),
                colours,
                reach,
            )
            for by in ("depth", "width")
        ),
    ]
    caption = (
        "The measured gap, each run's forecast against it, and the mean signed residuals. Bars are "
        f"one standard error over {'initializations' if unit == 'seed' else 'feedback draws'}. "
        f"A panel draws up to {_MOST_SERIES} widths or predictors, and no run that diverged."
    )
    further = [scatter(arm) for arm in arms[_SCATTERS:]]
    return [
        Figure("finite_time_calibration", caption, panels),
        *paged("further_predictors", "Each run's forecast against its measured gap.", further),
    ]


def _cell(finding: Finding) -> str:
    """Three significant digits throughout, so that a column reads evenly."""
    if finding.estimate is None:
        return "undefined"
    value, *ends = (
        f"{each:z#.3g}".removesuffix(".")
        for each in (finding.estimate, finding.low, finding.high)
        if each is not None
    )
    return f"{value} [{', '.join(ends) or 'no interval'}]"


def _predictors(judgement: Judgement) -> dict[str, Claim]:
    """Each predictor's first figure, in the claims' order, which has the baseline last."""
    return {claim.arm: claim for claim in judgement.claims if claim.name == "mae"}


def _measured(letter: str, rows: pd.DataFrame, unit: str, reach: float) -> ErrorBars:
    means = standard_errors_by(rows, ["width", "depth"], unit)
    widths = means["width"].unique()
    means = means[means["width"].isin(widths[:: -(-len(widths) // _MOST_SERIES)])]
    means = means.assign(x=means["depth"], label="width " + means["width"].astype(str))
    colours = _greys(means["width"].nunique())
    return ErrorBars(f"{letter}Measured gap", means, ("depth", "gap"), colours, reach, joined=True)


def _residuals(wide: pd.DataFrame, arms: list[str], by: str, unit: str) -> pd.DataFrame:
    keys = wide[["stratum", by, unit]]
    means = [
        standard_errors_by(keys.assign(value=wide[arm] - wide[TRUTH.name]), [by], unit).assign(
            label=TITLES.get(arm, arm)
        )
        for arm in arms
    ]
    return pd.concat(means).rename(columns={by: "x"})


def _greys(count: int) -> list[str]:
    """From light to black, for series that have an order."""
    return [f"{level:.3f}" for level in np.linspace(0, 0.68, count)[::-1]]


def _log_tail(values: pd.Series, reach: float) -> tuple[dict[str, Any], "Locator"] | None:
    """Where some values blew up: a scale, half linear and half logarithmic, and its ticks."""
    from matplotlib.ticker import FixedLocator

    if not (farthest := values.abs().max()) > _FAR * reach > 0:
        return None
    edge = float(f"{2 * reach:.0e}")
    decades = np.floor(np.log10(farthest / edge))
    ticks = [edge / 2, edge, edge * 10**decades]
    scale = {"linthresh": edge, "linscale": max(decades, 1)}
    return scale, FixedLocator(sorted({0, *ticks, *(-tick for tick in ticks)}))


def _thinned(values: Any) -> tuple[range, list[str]]:
    places = range(0, len(values), -(-len(values) // _MOST_TICKS))
    return places, [str(values[place]) for place in places]
