"""The power that a fresh run really has, at the size that `nnassay.plan` gives.

    python benchmarks/plan_power.py

For each design, 200 pilots are drawn and planned from. Each plan is then run 5 times, with the
planned effect as the truth, and judged by `nnassay.compare`. Prints one JSON line for each design.
"""

import json
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator

import nnassay

PILOTS, RUNS = 200, 5
Columns = dict[str, np.ndarray]


def yes_no(rng: Generator, n: int, effect: float) -> Columns:
    """The arms differ on a fifth of the items."""
    gains = rng.choice([1, -1, 0], n, p=[0.1 + effect / 2, 0.1 - effect / 2, 0.8])
    return {"item": np.arange(n), "ours": gains >= 0, "base": gains <= 0}


def scores(rng: Generator, n: int, effect: float) -> Columns:
    return {"item": np.arange(n), "ours": rng.normal(effect, 1, n), "base": rng.normal(size=n)}


def passages(rng: Generator, n: int, effect: float) -> Columns:
    """2 to 8 yes/no items share a passage, which can favour an arm."""
    cluster = np.repeat(range(n), rng.integers(2, 9, n))
    favour = rng.uniform(-0.25, 0.25, n)[cluster]
    ours, base = rng.random((2, len(cluster))) < [0.45 + effect + favour, 0.45 - favour]
    return {"item": np.arange(len(cluster)), "cluster": cluster, "ours": ours, "base": base}


def seeds(rng: Generator, n: int, effect: float) -> Columns:
    return {"seed": np.arange(n), "ours": rng.normal(effect, 1, n), "base": rng.normal(size=n)}


class Design(NamedTuple):
    draw: Callable[[Generator, int, float], Columns]
    unit: str
    pilot: int
    effect: float


DESIGNS = {
    "yes/no items": Design(yes_no, "item", 200, 0.07),
    "scored items": Design(scores, "item", 50, 0.35),
    "clusters": Design(passages, "cluster", 30, 0.15),
    "10 clusters": Design(passages, "cluster", 10, 0.15),
    "30 seeds": Design(seeds, "seed", 30, 1.2),
    "10 seeds": Design(seeds, "seed", 10, 1.2),
    "5 seeds": Design(seeds, "seed", 5, 1.2),
    "3 seeds": Design(seeds, "seed", 3, 1.2),
}


def measured(design: Design) -> dict[str, object]:
    """Each run is a stratum, and so is judged apart."""
    rng = np.random.default_rng(0)
    keywords = {"baseline": "base", "treatment": "ours"}

    def runs(sizes: Iterable[int]) -> pd.DataFrame:
        drawn = [design.draw(rng, n, design.effect) for n in sizes]
        strata = np.repeat(range(len(drawn)), [len(each["ours"]) for each in drawn])
        columns = {name: np.concatenate([each[name] for each in drawn]) for name in drawn[0]}
        return pd.DataFrame(columns | {"stratum": strata})

    plan = nnassay.plan(runs([design.pilot] * PILOTS), design.effect, **keywords)
    sizes = [size.needed[design.unit] for size in plan.sizes]
    findings = nnassay.compare(runs(sizes * RUNS), **keywords).findings
    power = float(np.mean([each.verdict == "supported" for each in findings]))
    low, median, high = np.quantile(sizes, [0.1, 0.5, 0.9], method="nearest").tolist()
    return {"p10": low, "median": median, "p90": high, "power": power}


if __name__ == "__main__":
    for name, design in DESIGNS.items():
        head = {"design": name, "pilot": design.pilot, "effect": design.effect}
        print(json.dumps(head | measured(design)), flush=True)
