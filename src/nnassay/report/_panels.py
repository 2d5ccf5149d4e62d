"""The forms of figure: intervals, bars, curves, heat maps and margins, in shared colours."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {
    "baseline": "#7F7F7F",
    "positive": "#0072B2",
    "treatment": "#D55E00",
    "null": "#CC79A7",
    "diagnostic": "#009E73",
}
MARKERS = {"baseline": "s", "positive": "^", "treatment": "o", "null": "X", "diagnostic": "D"}
VERDICT_COLOURS = {
    "supported": "#009E73",
    "refuted": "#D55E00",
    "inconclusive": "#E69F00",
    "invalid": "#7F7F7F",
}

SHADES = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#7F7F7F")
"""For series that have no role, such as widths."""
SHAPES = "osD^vP*X"

_MOST_ROWS = 60
_FLAT = 0.01
_MOST_MARKERS = 20
_DASHES = ("-", "--", ":", "-.")
_SPARE_MARKERS = "v*P<>p"
_CHARACTERS_ACROSS = 32
_CHARACTERS_A_CELL, _CHARACTERS_A_PANEL, _MOST_LINES = 8, 44, 6


@dataclass(frozen=True)
class Intervals:
    """A point and its interval on each line. Rows have a `label` and a `role`.

    Attributes:
        threshold: Where to draw the line that the intervals are judged against, and its name.
    """

    title: str
    rows: pd.DataFrame
    axis: str
    threshold: tuple[float, str] | None = None

    @property
    def height(self) -> float:
        lines = max(label.count("\n") for label in self._labels) + 1
        return 0.75 + (0.05 + 0.12 * lines) * len(self._labels)

    @property
    def _labels(self) -> list[str]:
        return [wrapped(label, 24) for label in self.rows["label"].iloc[:_MOST_ROWS]]

    def draw(self, axes: "Axes") -> None:
        shown = self.rows.iloc[:_MOST_ROWS].reset_index(drop=True)
        for role, rows in shown.groupby("role", sort=False):
            colour = COLOURS[role]
            axes.hlines(rows.index, rows["low"], rows["high"], color=colour, linewidth=1.3)
            style = {"color": colour, "label": role, "ms": _size(MARKERS[role], 5), "mew": 0}
            axes.plot(rows["estimate"], rows.index, MARKERS[role], **style)
        if self.threshold:
            at, name = self.threshold
            axes.axvline(at, color="black", linestyle="--", linewidth=0.8, label=name)
            axes.axvline(0, color=COLOURS["baseline"], linewidth=0.5, zorder=1)
        axes.set_yticks(shown.index, self._labels)
        rest = f" (first {len(shown)} of {len(self.rows)})" if len(shown) < len(self.rows) else ""
        axes.set(xlabel=wrapped(self.axis + rest, 36), ylim=(len(shown) - 0.5, -0.5))
        axes.locator_params(axis="x", nbins=5)
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x")


@dataclass(frozen=True)
class Bars:
    """Groups of bars. Rows have a `group`, a `label` and a `role`.

    Attributes:
        limits: Of the vertical axis: a rate's by default, and the data's if None.
        threshold: A level that some bars are judged against, and its name.
    """

    title: str
    rows: pd.DataFrame
    axis: str
    height: float = 2.1
    limits: tuple[float, float] | None = (0, 1.02)
    threshold: tuple[float, str] | None = None

    def draw(self, axes: "Axes") -> None:
        groups = list(dict.fromkeys(self.rows["group"]))
        order = self.rows.assign(place=pd.factorize(self.rows["label"])[0]).reset_index(drop=True)
        within = order.groupby("group")["place"]
        width = 0.84 / within.size().max()
        # A group that lacks some of the labels has its own bars centred.
        offsets = within.rank() - (within.transform("size") + 1) / 2
        placed = order.assign(x=order["group"].map(groups.index) + width * offsets)
        for label, rows, colour, repeat in series(placed):
            x = rows["x"]
            axes.bar(
                x,
                rows["estimate"],
                width * 0.88,
                label=label,
                facecolor="white" if repeat else colour,
                edgecolor=colour,
                hatch="//////" if repeat else None,
                linewidth=0.8,
            )
            axes.vlines(x, rows["low"], rows["high"], color="black", linewidth=0.8)
            # A bar of no height would leave an interval that belongs to no series.
            flat = x[rows["estimate"].abs() < _FLAT * order["estimate"].abs().max()]
            ends = flat - width * 0.44, flat + width * 0.44
            axes.hlines([0] * len(flat), *ends, colour, linewidth=2.5, zorder=3, clip_on=False)
        if self.threshold:
            at, name = self.threshold
            axes.axhline(at, color="black", linestyle="--", linewidth=0.8, label=name)
        axes.set_xticks(range(len(groups)), [wrapped(g, max(6, 50 // len(groups))) for g in groups])
        axes.set(ylabel=self.axis, ylim=self.limits, xlim=(-0.55, len(groups) - 0.45))
        axes.tick_params(axis="x", length=0)


@dataclass(frozen=True)
class Curves:
    """An estimate against `x`. Rows have a `label`, and a `role` if they are arms.

    Attributes:
        limits: Of the vertical axis: a rate's by default, and the data's if None.
        scales: Of each axis: `linear`, `log` or `symlog`.
        levels: Horizontal lines, such as a threshold, each with its name.
        marks: Vertical lines, each with its name.
        ticked: Whether each `x` gets a tick, and nothing else does.
    """

    title: str
    rows: pd.DataFrame
    axes_names: tuple[str, str]
    height: float = 2.0
    limits: tuple[float, float] | None = (-0.02, 1.02)
    scales: tuple[str, str] = ("linear", "linear")
    levels: tuple[tuple[float, str], ...] = ()
    ticked: bool = False
    marks: tuple[tuple[float, str], ...] = ()

    def draw(self, axes: "Axes") -> None:
        for i, (label, unsorted, colour, repeat) in enumerate(series(self.rows)):
            rows = unsorted.sort_values("x")
            own = MARKERS[rows["role"].iloc[0]] if "role" in rows else SHAPES[i % len(SHAPES)]
            # A legend's short line hides the dashes, so each further series has its own marker.
            marker = _SPARE_MARKERS[(repeat - 1) % len(_SPARE_MARKERS)] if repeat else own
            style: dict[str, Any] = {"color": colour, "label": label, "mew": 0, "lw": 1.1}
            style |= {"ms": _size(marker, 4), "markevery": -(-len(rows) // _MOST_MARKERS)}
            axes.plot(rows["x"], rows["estimate"], marker + _DASHES[repeat % len(_DASHES)], **style)
            axes.fill_between(rows["x"], rows["low"], rows["high"], color=colour, alpha=0.16, lw=0)
        for i, (at, name) in enumerate(self.levels, start=1):
            axes.axhline(at, color="black", ls=_DASHES[i % len(_DASHES)], lw=0.8, label=name)
        for i, (at, name) in enumerate(self.marks, start=2):
            axes.axvline(at, color="black", ls=_DASHES[i % len(_DASHES)], lw=0.8, label=name)
        axes.set(xlabel=self.axes_names[0], ylabel=self.axes_names[1])
        axes.set(xscale=self.scales[0], yscale=self.scales[1])
        if self.limits:
            axes.set_ylim(self.limits)
        if self.ticked:
            xs = sorted(self.rows["x"].unique())
            axes.set_xticks(xs, [f"{x:g}" for x in xs])
            axes.set_xticks([], minor=True)
        axes.grid(axis="y")


@dataclass(frozen=True)
class Heat:
    """An estimate over a grid. Rows have an `x` and a `y`, whose order is the grid's.

    Attributes:
        marked: A cell to ring, and what the ring means.
        limits: Of the colour scale: a rate's by default, and the data's if None.
        written: Whether each cell shows its rate and interval, where there is room.
    """

    title: str
    rows: pd.DataFrame
    axes_names: tuple[str, str, str]
    marked: tuple[int, int, str] | None = None
    height: float = 2.3
    limits: tuple[float, float] | None = (0, 1)
    written: bool = False

    def draw(self, axes: "Axes") -> None:
        grid = self.rows.pivot(index="y", columns="x", values="estimate")
        xs, ys = list(grid.columns), list(grid.index)
        edges = [np.arange(len(each) + 1) - 0.5 for each in (xs, ys)]
        least, most = self.limits or (None, None)
        cells = axes.pcolormesh(*edges, grid.to_numpy(), vmin=least, vmax=most, cmap="cividis")
        cells.set_edgecolor("face")
        for axis, labels in ((axes.xaxis, xs), (axes.yaxis, ys)):
            ticks = range(0, len(labels), -(-len(labels) // 8))
            axis.set_ticks(ticks, [str(labels[tick]) for tick in ticks])
        if min(len(xs), 8) * max(len(str(x)) for x in xs) > _CHARACTERS_ACROSS:
            axes.tick_params(axis="x", labelrotation=90)
        across = _CHARACTERS_A_CELL * len(xs) + max(len(str(y)) for y in ys)
        written = self.written and across <= _CHARACTERS_A_PANEL and len(ys) <= _MOST_LINES
        if written:
            for row in self.rows.itertuples():
                ink = "white" if row.estimate < np.mean(cells.get_clim()) else "black"
                text: dict[str, Any] = {"size": 5, "ha": "center", "va": "center", "color": ink}
                axes.text(xs.index(row.x), ys.index(row.y), _spelled(row), **text)
        if self.marked and self.marked[0] in xs and self.marked[1] in ys:
            x, y, name = self.marked
            ring: dict[str, Any] = {"mfc": "none", "mec": COLOURS["treatment"], "mew": 1.4}
            corner = 0.35 if written else 0
            spot = xs.index(x) + corner, ys.index(y) + corner
            axes.plot(*spot, "o", ms=4 if written else 7, label=name, clip_on=False, **ring)
        axes.set(xlabel=self.axes_names[0], ylabel=self.axes_names[1])
        axes.figure.colorbar(cells, ax=axes, label=self.axes_names[2])


def _size(marker: str, points: float) -> float:
    """Crosses and stars have less ink, and would read as blots at the size of a dot."""
    return points * (1.3 if marker in "XP*" else 1)


def _spelled(row: Any) -> str:
    """The estimate above its interval, with no leading zeros, so that five fit across."""
    estimate, low, high = (
        re.sub(r"\b0\.", ".", f"{round(each, 2):z.3g}")
        for each in (row.estimate, row.low, row.high)
    )
    return estimate if np.isnan(row.low) else f"{estimate}\n[{low}, {high}]"


def wrapped(text: object, width: int) -> str:
    return textwrap.fill(str(text), width, max_lines=4, placeholder="…")


def series(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame, str, int]]:
    """Each label's rows and colour, and how many earlier labels have that colour too."""
    used: list[str] = []
    for i, (label, own) in enumerate(rows.groupby("label", sort=False)):
        colour = COLOURS[own["role"].iloc[0]] if "role" in own else SHADES[i % len(SHADES)]
        yield label, own, colour, used.count(colour)
        used.append(colour)


@dataclass(frozen=True)
class Margins:
    """Sizes in units of their limit, on a log axis whose left edge stands for zero.

    Attributes:
        rows: With the columns `label`, `value` and `verdict`.
        limit: What the legend calls the line at 1.
    """

    rows: pd.DataFrame
    xlabel: str
    limit: str
    title: str = ""

    @property
    def height(self) -> float:
        return 0.8 + sum(0.05 + 0.11 * (label.count("\n") + 1) for label in self._labels)

    @property
    def _labels(self) -> list[str]:
        return [wrapped(name, 34) for name in self.rows["label"]]

    def draw(self, axes: "Axes") -> None:
        rows = self.rows.reset_index(drop=True)
        edge = min(0.1, rows["value"][rows["value"] > 0].min(skipna=True) / 10)
        for verdict, own in rows.groupby("verdict"):
            marker = "o" if verdict == "supported" else "X"
            colour = VERDICT_COLOURS[verdict]
            values = own["value"].clip(lower=edge)
            style = {"color": colour, "label": verdict, "ms": _size(marker, 5), "mew": 0}
            axes.plot(values, own.index, marker, clip_on=False, **style)
        axes.axvline(1, color="black", linestyle="--", linewidth=0.8, label=self.limit)
        axes.set(xscale="log", xlabel=self.xlabel, ylim=(len(rows) - 0.5, -0.5))
        axes.set_xlim(edge, max(10, 3 * rows["value"].max()))
        axes.set_yticks(rows.index, self._labels)
        axes.locator_params(axis="x", numticks=4)
        axes.tick_params(axis="y", length=0, pad=6)
        axes.grid(axis="y")
