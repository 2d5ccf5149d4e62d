"""Times nnassay against the script that a user would write, within one run.

    python benchmarks/run.py [NAME ...]

Prints one JSON line for each comparison. `ratio` is the baseline's time over ours. All run on
one thread, unless OMP_NUM_THREADS says otherwise.
"""

import argparse
import json
import os
import subprocess
import sys
from importlib import import_module

BENCHMARKS = (
    "experiment",
    "graft",
    "busy",
    "sweep",
    "peers",
    "gradients",
    "audit",
    "forecast",
    "reliance",
    "checkpoints",
    "graft_activations",
    "choices",
    "compare",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
    names = parser.parse_args().names or BENCHMARKS
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark {', '.join(unknown)}; use {', '.join(BENCHMARKS)}")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if len(names) > 1:
        # A process's peak memory never falls, and its children inherit it.
        for name in names:
            subprocess.run([sys.executable, __file__, name], check=True)
        return
    for comparison in import_module(names[0]).comparisons():
        print(json.dumps({"benchmark": names[0], **comparison}), flush=True)


if __name__ == "__main__":
    main()
