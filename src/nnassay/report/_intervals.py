"""Points with their intervals, one on each line."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from nnassay.report._style import COLOURS, MARKERS, wrapped

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_ROWS = 60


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
            axes.plot(rows["estimate"], rows.index, MARKERS[role], color=colour, label=role, ms=4)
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
