"""Small assays on all cores: alone, and with as many busy processes as cores.

One is a graft, which spends most of its time in Python. The other is `reliance` on a deep and
narrow network, whose many short operations suffer most from spinning.

Each is timed as nnassay runs it, and with torch's threads left to spin. That last run is stopped
once it has taken `PATIENCE` times as long as the assay alone. It needs Linux.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

PATIENCE = 6


class _TooSlow(BaseException):
    pass


def comparisons() -> Iterator[dict[str, object]]:
    """In a process of its own, which has torch's default of a thread for each core."""
    usual = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    for assay in _ASSAYS:
        yield json.loads(subprocess.check_output([sys.executable, __file__, assay], env=usual))


@contextmanager
def _busy_cores() -> Iterator[None]:
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            loop = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(loop.kill)
        yield


def _give_up(*_: object) -> None:
    raise _TooSlow


def _graft() -> Callable[[], Any]:
    import nnassay
    from nnassay.studies.graft_lm import _toy

    models = _toy.planted("donor", code=20), _toy.planted("recipient", code=16)
    pairs = [(item.input, item.outputs[0]) for item in _toy.task().items]
    small = {"shots": 3, "maps": "ridge", "strengths": 1, "progress": False}
    return lambda: nnassay.graft(*models, pairs, **small)


def _reliance() -> Callable[[], Any]:
    import torch
    from torch import nn

    import nnassay

    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(24)]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(8 * 64, 2))
    strata = {"all": (torch.randn(2000, 8, 64), torch.arange(2000) % 2)}
    return lambda: nnassay.reliance(model, strata, switch="0", progress=False)


_ASSAYS = {"graft": _graft, "reliance": _reliance}


def _measure(assay: str) -> dict[str, object]:
    # As in a user's script, torch comes first and has read its settings.
    import torch

    run, rows = _ASSAYS[assay](), []

    def seconds() -> float:
        start = time.perf_counter()
        with suppress(_TooSlow):
            rows.append(run().evidence)
        return time.perf_counter() - start

    def spinning() -> float:
        with patch("nnassay._threads._watch"):
            return seconds()

    seconds()
    alone, alone_spinning = map(min, zip(*[(seconds(), spinning()) for _ in range(2)], strict=True))
    with _busy_cores():
        busy = seconds()
        signal.signal(signal.SIGALRM, _give_up)
        signal.setitimer(signal.ITIMER_REAL, PATIENCE * alone)
        finished = len(rows)
        busy_spinning = spinning()
        signal.setitimer(signal.ITIMER_REAL, 0)
    return {
        "assay": assay,
        "threads": torch.get_num_threads(),
        "alone_s": round(alone, 2),
        "busy_s": round(busy, 2),
        "busy_over_alone": round(busy / alone, 2),
        "spinning_alone_s": round(alone_spinning, 2),
        "spinning_busy_s": round(busy_spinning, 2),
        "spinning_busy_finished": len(rows) > finished,
        "same_rows": all(each.equals(rows[0]) for each in rows),
    }


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1])))
