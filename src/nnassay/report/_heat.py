"""A grid of coloured cells."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nnassay.report._style import COLOURS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CHARACTERS_ACROSS = 32
_CHARACTERS_A_CELL, _CHARACTERS_A_PANEL, _MOST_LINES = 8, 44, 6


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
        if self.written and across <= _CHARACTERS_A_PANEL and len(ys) <= _MOST_LINES:
            for row in self.rows.itertuples():
                ink = "white" if row.estimate < np.mean(cells.get_clim()) else "black"
                text: dict[str, Any] = {"size": 5, "ha": "center", "va": "center", "color": ink}
                axes.text(xs.index(row.x), ys.index(row.y), _spelled(row), **text)
        if self.marked and self.marked[0] in xs and self.marked[1] in ys:
            x, y, name = self.marked
            ring: dict[str, Any] = {"mfc": "none", "mec": COLOURS["treatment"], "mew": 1.4}
            axes.plot(xs.index(x), ys.index(y), "o", ms=7, label=name, clip_on=False, **ring)
        axes.set(xlabel=self.axes_names[0], ylabel=self.axes_names[1])
        axes.figure.colorbar(cells, ax=axes, label=self.axes_names[2])


def _spelled(row: Any) -> str:
    """The estimate above its interval, with no leading zeros, so that five fit across."""
    estimate, low, high = (
        re.sub(r"\b0\.", ".", f"{round(each, 2):z.3g}")
        for each in (row.estimate, row.low, row.high)
    )
    return estimate if np.isnan(row.low) else f"{estimate}\n[{low}, {high}]"
