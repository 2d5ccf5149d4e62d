"""Counts the false alarms and the missed faults of check_match and of PyTorch's own comparisons.

    python benchmarks/match_rivals.py > docs/results/match-rivals.csv

Prints a CSV with a row for each pair, dtype and seed, and the counts on stderr. Each rival has its
default tolerances, and `same` is given the reference's precise outputs as its `fp64_ref`.
"""

import csv
import logging
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import same

import nnassay
from nnassay.numerics.forward import Computation, Workspace

SEEDS = range(3)


def by_nnassay(reference: Any, candidate: Any, inputs: Any) -> str:
    verdicts = {each.verdict for each in nnassay.check_match(reference, candidate, inputs).findings}
    if "refuted" in verdicts:
        return "fails"
    return "passes" if verdicts == {"supported"} else "inconclusive"


def by_rivals(reference: Any, candidate: Any, inputs: Any) -> list[str]:
    first, second = (Computation("side", fn, inputs, Workspace(0)) for fn in (reference, candidate))
    expected, actual = list(first.plain.values()), list(second.plain.values())
    try:
        torch.testing.assert_close(actual, expected)
        close = True
    except AssertionError:
        close = False
    alike = same(expected, actual, fp64_ref=list(first.precise.true.values()))
    return ["passes" if each else "fails" for each in (close, alike)]


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from match_pairs import DTYPES, PAIRS, SAME, built

    logging.disable(logging.ERROR)  # `same` logs each failure.
    tools = ["nnassay", "assert_close", "same"]
    rows, counts = csv.writer(sys.stdout, lineterminator="\n"), Counter[tuple[str, ...]]()
    rows.writerow(["pair", "truth", "dtype", "seed", *tools])
    for name, (_, truth) in PAIRS.items():
        for dtype, seed in ((dtype, seed) for dtype in DTYPES for seed in SEEDS):
            with torch.no_grad():
                sides = built(name, dtype, seed)
                answers = [by_nnassay(*sides), *by_rivals(*sides)]
            kind = str(dtype).removeprefix("torch.")
            rows.writerow([name, truth, kind, seed, *answers])
            for tool, answer in zip(tools, answers, strict=True):
                counts[tool, kind, "correct" if truth == SAME else "faulty", answer] += 1
    for key, count in sorted(counts.items()):
        print(*key, count, sep=", ", file=sys.stderr)


if __name__ == "__main__":
    main()
