"""A grid of coloured cells."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nnassay.report._style import COLOURS

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
