"""The forms of figure. Each takes rows of estimate, low and high, and colours them by role."""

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
_MARKERS = {"baseline": "s", "positive": "^", "treatment": "o", "null": "X", "diagnostic": "D"}
_MOST_ROWS = 60


def wrapped(text: object, width: int) -> str:
    return textwrap.fill(str(text), width, max_lines=4, placeholder="…")


@dataclass(frozen=True)
class Bars:
    """Groups of bars of a rate. Rows have a `group`, a `label` and a `role`."""

    title: str
    rows: pd.DataFrame
    axis: str
    height: float = 2.1

    def draw(self, axes: "Axes") -> None:
        groups = list(dict.fromkeys(self.rows["group"]))
        width = 0.84 / self.rows["label"].nunique()
        for i, (label, rows, colour, repeat) in enumerate(_series(self.rows)):
            x = (
                np.array([groups.index(group) for group in rows["group"]])
                - 0.42
                + (i + 0.5) * width
            )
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
        axes.set_xticks(range(len(groups)), [wrapped(g, max(6, 44 // len(groups))) for g in groups])
        axes.set(ylabel=self.axis, ylim=(0, 1.02), xlim=(-0.55, len(groups) - 0.45))
        axes.tick_params(axis="x", length=0)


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
            axes.plot(rows["estimate"], rows.index, _MARKERS[role], color=colour, label=role, ms=4)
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
class Curves:
    """A rate against `x`, with a band for its interval. Rows have a `label` and a `role`."""

    title: str
    rows: pd.DataFrame
    axes_names: tuple[str, str]
    height: float = 2.0

    def draw(self, axes: "Axes") -> None:
        for label, unsorted, colour, repeat in _series(self.rows):
            rows = unsorted.sort_values("x")
            style = _MARKERS[rows["role"].iloc[0]] + ("--" if repeat else "-")
            axes.plot(rows["x"], rows["estimate"], style, color=colour, label=label, ms=3, lw=1.1)
            axes.fill_between(rows["x"], rows["low"], rows["high"], color=colour, alpha=0.16, lw=0)
        axes.set(xlabel=self.axes_names[0], ylabel=self.axes_names[1], ylim=(-0.02, 1.02))
        axes.grid(axis="y")


@dataclass(frozen=True)
class Heat:
    """A rate over a grid of whole numbers. Rows have an `x` and a `y`.

    Attributes:
        marked: A cell to ring, and what the ring means.
    """

    title: str
    rows: pd.DataFrame
    axes_names: tuple[str, str, str]
    marked: tuple[int, int, str] | None = None
    height: float = 2.3

    def draw(self, axes: "Axes") -> None:
        grid = self.rows.pivot(index="y", columns="x", values="estimate")
        xs, ys = list(grid.columns), list(grid.index)
        edges = [np.arange(len(each) + 1) - 0.5 for each in (xs, ys)]
        cells = axes.pcolormesh(*edges, grid.to_numpy(), vmin=0, vmax=1, cmap="cividis")
        cells.set_edgecolor("face")
        for axis, labels in ((axes.xaxis, xs), (axes.yaxis, ys)):
            ticks = range(0, len(labels), -(-len(labels) // 8))
            axis.set_ticks(ticks, [str(labels[tick]) for tick in ticks])
        if self.marked and self.marked[0] in xs and self.marked[1] in ys:
            x, y, name = self.marked
            ring: dict[str, Any] = {"mfc": "none", "mec": COLOURS["treatment"], "mew": 1.4}
            axes.plot(xs.index(x), ys.index(y), "o", ms=7, label=name, clip_on=False, **ring)
        axes.set(xlabel=self.axes_names[0], ylabel=self.axes_names[1])
        axes.figure.colorbar(cells, ax=axes, label=self.axes_names[2])


def _series(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame, str, bool]]:
    """Each label's rows and colour, and whether an earlier label has that colour too."""
    roles = set()
    for label, own in rows.groupby("label", sort=False):
        role = own["role"].iloc[0]
        yield label, own, COLOURS[role], role in roles
        roles.add(role)
