"""How often `compare` is wrong on simulated tables with a known effect.

    python benchmarks/error_rates.py [TABLES]

Prints one JSON line for each design and effect.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np

import nnassay

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tables


def main(count: int) -> None:
    for name, (simulate, units, plain_effect) in tables.DESIGNS.items():
        for effect in (0.0, plain_effect):
            draw = partial(simulate, np.random.default_rng(0), effect)
            found = [
                nnassay.compare(tables.two_arms(draw(), units)).findings[0] for _ in range(count)
            ]
            line = {"design": name, "effect": effect, "tables": count}
            line["supported"] = np.mean([each.verdict == "supported" for each in found])
            line["coverage"] = np.mean([each.low <= effect <= each.high for each in found])
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
