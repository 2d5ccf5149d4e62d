"""Lines with bands for their intervals."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from nnassay.report._style import MARKERS, SHAPES, series

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DASHES = ("-", "--", ":", "-.")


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
            marker = own if repeat < 2 else SHAPES[-repeat % len(SHAPES)]
            style = marker + _DASHES[repeat % len(_DASHES)]
            axes.plot(rows["x"], rows["estimate"], style, color=colour, label=label, ms=3, lw=1.1)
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
