"""The maps of one graft between models of width 4,096, against the first release. It needs git.

A graft fits ridge maps from each of the donor's 32 layers into two of the recipient's, for the
true pairing of rows and for 19 shuffled ones. For each pairing it also fits Procrustes and CCA, on
three pairs of layers. Fitting them all takes the release most of an hour, so each distinct step is
timed once, and multiplied by its count.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from release import RELEASE, environments
from safetensors.torch import load_file, save_file

WIDTH, ROWS, DONOR_LAYERS, PAIRINGS, PAIRS = 4096, 1873, 32, 20, 3


def _rows() -> tuple[torch.Tensor, torch.Tensor]:
    """Two views of the same causes, whose variances fall as a power law, as in real states."""
    torch.manual_seed(0)
    causes = torch.randn(ROWS, 1024) / torch.arange(1, 1025).sqrt()
    donor, recipient = (causes @ torch.randn(1024, WIDTH) + torch.randn(ROWS, WIDTH) for _ in "ab")
    return donor, recipient


def _steps(package: str, out: str) -> dict[str, float]:
    """The seconds of each step. The vectors that it carried go to `out`."""
    fit_map = import_module(package).fit_map
    held = import_module(f"{package}._rows" if "graft" in package else package)
    donor, recipient = _rows()
    vectors, seconds, carried = torch.randn(4, WIDTH).double(), {}, {}

    def timed(step: str, call: Any) -> Any:
        start = time.perf_counter()
        found = call()
        seconds[step] = time.perf_counter() - start
        return found

    def carry(step: str, kind: str, paired: Any) -> None:
        carried[step] = timed(step, lambda: fit_map(kind, paired).linear(vectors)).contiguous()

    source, target = timed("centre", lambda: held.States(donor)), held.States(recipient)
    shuffled = held.Paired(source, target, torch.randperm(ROWS))
    carry("first ridge", "ridge", held.Paired(source, target))
    carry("further ridge", "ridge", shuffled)
    decomposed = "spectrum" if "graft" in package else "coordinates"
    timed("donor spectrum", lambda: getattr(source, decomposed))
    timed("recipient spectrum", lambda: getattr(target, decomposed))
    carry("procrustes", "procrustes", shuffled)
    carry("cca", "cca", shuffled)
    save_file(carried, out)
    return seconds


def _total(seconds: dict[str, float]) -> float:
    """Each fit of the dearer maps is taken to meet a new donor layer, while there is one."""
    counts = {
        "centre": DONOR_LAYERS + 2,
        "first ridge": DONOR_LAYERS,
        "further ridge": DONOR_LAYERS * (2 * PAIRINGS - 1),
        "donor spectrum": min(PAIRS * PAIRINGS, DONOR_LAYERS),
        "recipient spectrum": 2,
        "procrustes": PAIRS * PAIRINGS,
        "cca": PAIRS * PAIRINGS,
    }
    return sum(seconds[step] * count for step, count in counts.items())


def comparisons() -> Iterator[dict[str, Any]]:
    packages = "nnassay.assays.graft.maps", "nnassay.maps"
    with environments() as both, tempfile.TemporaryDirectory() as home:
        files = [str(Path(home, package)) for package in packages]
        then, now = (
            json.loads(subprocess.check_output([sys.executable, __file__, package, file], env=env))
            for package, file, env in zip(packages, files, both, strict=True)
        )
        old, new = map(load_file, files)
        gaps = {step: float((new[step] - old[step]).norm() / old[step].norm()) for step in old}
    before, after = _total(then), _total(now)
    yield {
        "baseline": f"release {RELEASE}",
        "ratio": round(before / after, 1),
        "then_s": round(before),
        "now_s": round(after),
        "steps_s": {step: [round(then[step], 3), round(now[step], 3)] for step in then},
        "relative_gap": {step: float(f"{gap:.1g}") for step, gap in gaps.items()},
    }


if __name__ == "__main__":
    print(json.dumps(_steps(*sys.argv[1:])))
