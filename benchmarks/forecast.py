"""The operator against `jacrev`, the bootstrap against a loop, and a forecast against training.

Times are CPU seconds, so run it with OMP_NUM_THREADS=1. Each is the best of several, with the two
sides taking turns. Where the two compute the same thing, they must agree.
"""

import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch

import nnassay
from nnassay.assays.forecast._config import ForecastConfig
from nnassay.assays.forecast._measure import Initialization, Networks
from nnassay.assays.forecast._predictors import matrix
from nnassay.stats import Clusters, agreement
from nnassay.training import Feedback, MlpState, read_mlp

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import forecasts as plain

Line = dict[str, Any]


def comparisons() -> Iterator[Line]:
    # First, since a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        yield fresh.submit(_memory).result()
    for depth, width in ((1, 32), (2, 64), (4, 128), (6, 128)):
        yield _operator(depth, width)
    yield _bootstrap()
    for shape in (
        (64, 128, 50),
        (64, 1024, 50),
        (64, 1024, 200),
        (256, 512, 50),
        (2000, 128, 50),
    ):
        yield _cost(*shape)


def _operator(depth: int, width: int) -> Line:
    model, (x, y) = plain.network([16, *[width] * depth, 4]), plain.gaussian(64, 16, 4)
    mlp = read_mlp(model, x)[0]
    feedback = Feedback.drawn("fa", mlp, 0)
    line, theirs, ours = _race(
        f"FA's operator from jacrev, depth {depth}, width {width}",
        lambda: plain.jacobian_product(model, plain.weights(model), x, feedback),
        lambda: matrix(MlpState(mlp, x, y, feedback)),
    )
    if (difference := float((theirs - ours).abs().max())) > 1e-12:
        raise SystemExit(f"The operators differ by {difference}.")
    return line | {"largest_difference": difference}


def _bootstrap() -> Line:
    """The study's size: 576 rows in 72 clusters, three predictors and three figures."""
    rng, samples = np.random.default_rng(0), 10_000
    table = plain.simulated(rng, depths=range(1, 7), widths=(32, 64, 128))
    table["third_gap"] = (table["good_gap"] + table["baseline_gap"]) / 2
    columns = ["good_gap", "baseline_gap", "third_gap"]

    def from_sums() -> Any:
        cells = table.groupby(plain.CELLS).ngroup().to_numpy()
        clusters = Clusters(cells, table["init_seed"].to_numpy(), "seed")
        y, *predictions = table[["empirical_gap", *columns]].to_numpy().T
        figures = (agreement.mae, agreement.relative_mae, agreement.correlation)
        ends = [[clusters.bootstrap(f(p, y), samples, 1)[:2] for f in figures] for p in predictions]
        return np.moveaxis(ends, -1, 0)

    line, theirs, ours = _race(
        "bootstrap by a NumPy loop, 10,000 resamples",
        lambda: plain.bootstrap_loop(table, columns, samples, 0),
        from_sums,
    )
    if (apart := float((np.abs(theirs - ours) / (theirs[1] - theirs[0])).max())) > 0.04:
        raise SystemExit(f"The ends differ by {apart:.0%} of an interval.")
    return line | {"largest_difference_over_length": round(apart, 4)}


def _cost(examples: int, width: int, steps: int) -> Line:
    """Backprop and one draw of FA, at depth 4. Both sides are given the rate."""

    def start(**settings: Any) -> Initialization:
        config = ForecastConfig(depths=(4,), widths=(width,), steps=steps, draws=1, **settings)
        data = plain.gaussian(examples, 16, 4, torch.float32)
        return Initialization(Networks(config, *data), 4, width, 0)

    alone, every = start(predictors=()), start()
    rate = alone.rate()
    line, truth, rows = _race(
        f"training to step {steps}, n = {examples}, width {width}",
        lambda: list(alone.measure(rate)),
        lambda: list(alone.forecast(rate)),
        turns=2 if width * examples < 10_000 else 1,
    )
    seconds = _timed(lambda: list(every.forecast(rate)))[0]
    gaps = {row["arm"]: row["value"] for row in truth + rows if row["metric"] == "gap"}
    return line | {
        "ratio_with_all_predictors": round(line["baseline_seconds"] / seconds, 2),
        "relative_error": round(abs(gaps["lookahead_gap"] / gaps["empirical_gap"] - 1), 4),
    }


def _memory() -> Line:
    data = plain.gaussian(10_000, 784, 10, torch.float32)
    nnassay.forecast(data, inits=1, draws=1, steps=15, progress=False)  # later steps add no memory
    return {
        "measure": "a whole forecast on 10,000 examples, 784 inputs and 10 outputs",
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


def _race(
    baseline: str, theirs: Callable[[], Any], ours: Callable[[], Any], turns: int = 4
) -> tuple[Line, Any, Any]:
    """The line for a comparison, and what each side gave."""
    rounds = [(_timed(theirs), _timed(ours)) for _ in range(turns)]
    slow, quick = (min(each[side][0] for each in rounds) for side in (0, 1))
    line = {
        "baseline": baseline,
        "ratio": round(slow / quick, 2),
        "baseline_seconds": round(slow, 4),
        "our_seconds": round(quick, 4),
    }
    return line, rounds[0][0][1], rounds[0][1][1]


def _timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.process_time()
    result = function()
    return time.process_time() - start, result
