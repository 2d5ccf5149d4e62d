"""The forms of figure that only this study has. Its numbers are exact, and have no intervals."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nnassay.report import COLOURS, SHADES, VERDICT_COLOURS

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Chain:
    """A sum's running total after each term. The axis is broken, so that zero has a place."""

    title: str
    rows: pd.DataFrame
    lanes: tuple[int, int]
    height: float = 1.6

    def draw(self, axes: "Axes") -> None:
        x, sizes = self.rows["x"].to_numpy(), self.rows["value"].abs().to_numpy()
        least, most = (int(np.floor(np.log10(f(sizes[sizes > 0])))) for f in (np.min, np.max))
        zero = least - 3
        heights = np.log10(np.where(sizes > 0, sizes, 10.0**zero))
        lanes = np.isin(x, x[list(self.lanes)])
        axes.plot(x, heights, color=COLOURS["baseline"], lw=0.8)
        axes.plot(x[~lanes], heights[~lanes], "s", color=COLOURS["baseline"], ms=3, label="host")
        axes.plot(x[lanes], heights[lanes], "o", color=COLOURS["treatment"], ms=4, label="±C lanes")
        powers = range(least, most + 2, max(1, (most + 1 - least) // 4))
        axes.set_yticks([zero, *powers], ["0", *(f"1e{power}" for power in powers)])
        axes.set(xticks=x, xlabel="terms added", ylabel="|running total|")
        axes.grid(axis="y")


@dataclass(frozen=True)
class Counts:
    """Misses out of points, by activation and format. Rows have a `sum` and a `count`."""

    title: str
    rows: pd.DataFrame
    height: float = 0.95

    def draw(self, axes: "Axes") -> None:
        (x, across), (y, down) = (
            pd.factorize(self.rows[each]) for each in ("activation", "format")
        )
        colours = [
            VERDICT_COLOURS["refuted" if missed else "supported"] for missed in self.rows["sum"]
        ]
        axes.bar(x, 0.9, 0.94, y - 0.45, color=colours, alpha=0.25)
        for at, (missed, total) in zip(
            zip(x, y, strict=True), self.rows[["sum", "count"]].to_numpy(int), strict=True
        ):
            axes.text(*at, f"{missed}/{total}", ha="center", va="center", fontsize=6)
        axes.set_xticks(range(len(across)), across)
        axes.set_yticks(range(len(down)), down)
        axes.set(xlim=(-0.5, len(across) - 0.5), ylim=(len(down) - 0.5, -0.5), frame_on=False)
        axes.tick_params(length=0)


@dataclass(frozen=True)
class Reach:
    """How large an upstream gradient is still silenced. Rows are activations, columns powers."""

    title: str
    rows: pd.DataFrame
    height: float = 1.6

    def draw(self, axes: "Axes") -> None:
        y, kept = range(len(self.rows)), self.rows["largest suppressed"]
        bars = axes.barh(y, kept, 0.7, color=SHADES[5], label="suppressed")
        axes.bar_label(bars, [f"{each:g}" for each in kept], label_type="center", fontsize=7)
        if "smallest leaking" in self.rows:
            leaks = self.rows["smallest leaking"]
            axes.plot(leaks, y, "X", color=COLOURS["treatment"], ms=4, label="first leak")
        axes.axvline(self.rows["overflow"].max(), color="black", ls="--", lw=0.8, label="overflow")
        axes.set_yticks(y, self.rows.index)
        axes.set(xlabel="log2 of |y|", ylim=(len(y) - 0.5, -0.5))
        axes.tick_params(axis="y", length=0)
