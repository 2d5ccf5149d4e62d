"""Workers that are processes on this machine, and read the run's files where they lie."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any

from nnassay.runs._job import Job, Measure, Needs, Output
from nnassay.runs.workers._packing import pack, unpack
from nnassay.runs.workers._pool import Worker, WorkerDied


def processes(measure: Measure, count: int) -> Callable[[], Worker]:
    """What starts one of `count` workers."""
    # Pickled here, since multiprocessing would move the user's tensors to shared memory.
    return partial(_Process, pack(measure, pickle.dumps), count)


class _Process:
    """A pool of one process, since a pool breaks as a whole when any of its processes dies."""

    def __init__(self, packed: bytes, count: int) -> None:
        self._packed, self._count = packed, count
        others = set(multiprocessing.active_children())
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pool.submit(_follow_parent)
        self._own = set(multiprocessing.active_children()) - others

    def load(self) -> None:
        self._call(_load, self._packed, self._count)

    def run(self, job: Job, needs: Needs) -> Output:
        return self._call(_work, job, needs)

    def stop(self) -> None:
        for process in self._own:
            process.kill()
        self._pool.shutdown()

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise WorkerDied(
                'A script may lack the guard `if __name__ == "__main__":`, or memory may have '
                "run out. Add the guard, or use fewer workers."
            ) from None


_measure: Measure


def _follow_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A worker whose parent was killed would otherwise wait for its next job for ever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _load(packed: bytes, count: int) -> None:
    global _measure
    _measure = unpack(packed)
    _measure.share_machine(count)


def _work(job: Job, needs: Needs) -> Output:
    return _measure(job, needs)
