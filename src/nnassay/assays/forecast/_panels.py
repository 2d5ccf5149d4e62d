"""The two forms of panel in a calibration's figure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nnassay.report import SHAPES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.ticker import Locator

_MOST_TICKS = 8
_MOST_VECTOR_POINTS = 5000
_FAR = 10
"""Past this many times the largest measured gap, an axis turns logarithmic to keep all in view."""


@dataclass(frozen=True)
class Whiskers:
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
            colour, style = self.colours[i], SHAPES[i % len(SHAPES)] + "-" * self.joined
            axes.vlines(at, rows["low"], rows["high"], color=colour, linewidth=0.9)
            axes.plot(at, rows["estimate"], style, color=colour, label=label, ms=3, lw=1)
        if not self.joined:
            axes.axhline(0, color="black", linewidth=0.6, zorder=1)
        axes.set_xticks(*_thinned(xs))
        axes.set(xlabel=self.axes_names[0], ylabel=self.axes_names[1], xlim=(-0.5, len(xs) - 0.5))
        axes.grid(axis="y")


@dataclass(frozen=True)
class Diagonal:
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
        places, labels = _thinned(depths)
        axes.figure.colorbar(points, ax=axes, label="depth").set_ticks(places, labels=labels)


def greys(count: int) -> list[str]:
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
