"""Groups of bars."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nnassay.report._style import series, wrapped

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Bars:
    """Groups of bars. Rows have a `group`, a `label` and a `role`.

    Attributes:
        limits: Of the vertical axis: a rate's by default, and the data's if None.
    """

    title: str
    rows: pd.DataFrame
    axis: str
    height: float = 2.1
    limits: tuple[float, float] | None = (0, 1.02)

    def draw(self, axes: "Axes") -> None:
        groups = list(dict.fromkeys(self.rows["group"]))
        width = 0.84 / self.rows["label"].nunique()
        for i, (label, rows, colour, repeat) in enumerate(series(self.rows)):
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
        axes.set(ylabel=self.axis, ylim=self.limits, xlim=(-0.55, len(groups) - 0.45))
        axes.tick_params(axis="x", length=0)
