"""How often a calibration's intervals hold the true figure, with 4 initializations a cell.

    python benchmarks/forecast_coverage.py [TABLES [ROWS.csv]]

Prints one JSON line for each design. The truth is the figure of one very large table. Given a
study's rows, the designs instead draw each cell's initializations from those, and the truth is the
figure of the whole file.
"""

import json
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from nnassay.stats import TAIL, Clusters, agreement

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import forecasts as plain

_STUDY = {"depths": range(1, 7), "widths": (32, 64, 128)}
DESIGNS = {
    "1 cell": {"depths": [2], "widths": [64]},
    "6 cells": {},
    "18 cells": _STUDY,
    "6 cells, 1 to 8 draws": {"ragged": True},
    "6 cells, errors from t(4)": {"tail": 4},
}


def coverage(draw: Callable[[], pd.DataFrame], truth: dict[str, float], count: int) -> Counter:
    """It calls the statistics as `calibration` does, without making a result of each table."""
    tally: Counter = Counter()
    for seed in range(count):
        table = draw()
        cells = pd.factorize(table["depth"].to_numpy() + 1j * table["width"].to_numpy())[0]
        clusters = Clusters(cells, table["init_seed"].to_numpy(), "seed")
        p, y = table["good_gap"].to_numpy(), table["empirical_gap"].to_numpy()
        for name, true in truth.items():
            figure = getattr(agreement, name.replace("-", "_"))(p, y)
            low, high = map(figure.unscaled, clusters.jackknife(figure).interval)
            tally[f"jackknife {name}"] += low <= true <= high
            low, high, _ = clusters.bootstrap(figure, 1000, seed)
            tally[f"bootstrap {name}"] += low <= true <= high
        if "baseline_gap" in table:  # as simulated, it errs just as much
            ratio = clusters.jackknife(agreement.mae_ratio(p, y, table["baseline_gap"].to_numpy()))
            tally["false supported"] += ratio.p_below(0) <= TAIL
    return tally


def resampled(pool: pd.DataFrame, rng: np.random.Generator) -> Callable[[], pd.DataFrame]:
    cells = [list(c.groupby("init_seed").groups.values()) for _, c in pool.groupby(plain.CELLS)]

    def draw() -> pd.DataFrame:
        picked = [cell[i] for cell in cells for i in rng.integers(len(cell), size=4)]
        seeds = np.repeat(np.arange(len(picked)), [len(rows) for rows in picked])
        return pool.loc[np.concatenate(picked)].assign(init_seed=seeds)

    return draw


def main(count: int, rows: str | None) -> None:
    rng = np.random.default_rng(0)
    if rows:
        study = pd.read_csv(rows)
        keys = study[[*plain.CELLS, "init_seed", "empirical_gap"]]
        pools = {c: keys.assign(good_gap=study[c]) for c in ("velocity_gap", "lookahead_gap")}
        designs = {name: (resampled(pool, rng), pool) for name, pool in pools.items()}
    else:
        draws = {name: partial(plain.simulated, rng, **shape) for name, shape in DESIGNS.items()}
        designs = {name: (draw, draw(inits=5000)) for name, draw in draws.items()}
    for name, (draw, whole) in designs.items():
        tally = coverage(draw, plain.figures(whole, "good_gap"), count)
        shares = {key: round(float(held) / count, 4) for key, held in sorted(tally.items())}
        print(json.dumps({"design": name, "tables": count, **shares}), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000, sys.argv[2] if sys.argv[2:] else None)
