"""A pool that hands each job to the next free worker, and workers that are local processes."""

import multiprocessing
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any, Protocol

from nnassay._errors import RunError
from nnassay.runs._job import Job, Measure, Needs, Output
from nnassay.runs.workers._packing import attempt, outcome, pack, unpack

ATTEMPTS = 3

_Task = tuple[Job, Needs]


class WorkerDied(Exception):
    """Its message gives the likely cause."""


class Worker(Protocol):
    """Holds one copy of the measure. `load` and `run` block, and may raise `WorkerDied`."""

    def load(self) -> None: ...

    def run(self, job: Job, needs: Needs) -> Output: ...

    def stop(self) -> None:
        """Ends the worker at once, and with it any call that is waiting."""


class Pool:
    """Up to `size` workers, started as jobs call for them and kept from stage to stage.

    A worker gets no job until it has loaded, so one that a cluster has no room for holds up none.
    """

    def __init__(self, start: Callable[[], Worker], size: int) -> None:
        self._start, self._size = start, size
        self._threads = ThreadPoolExecutor(size)
        self._idle: list[Worker] = []
        # A worker that is still loading has no task.
        self._busy: dict[Future[Any], tuple[Worker, _Task | None]] = {}
        self._failed_starts = 0

    def run(self, work: Sequence[_Task]) -> Iterator[tuple[Job, Output]]:
        """Yields each output as it is ready. A job that loses its worker is run again."""
        waiting, deaths = deque(work), Counter[Job]()
        fatal = None
        while (waiting and not fatal) or self._running():
            if not fatal:
                self._assign(waiting)
            for future in wait(self._busy, return_when=FIRST_COMPLETED).done:
                worker, task = self._busy[future]
                try:
                    output = future.result()
                except WorkerDied as cause:
                    worker.stop()
                    fatal = self._count(task, deaths, cause) or fatal
                    waiting.extendleft([task] if task else [])
                else:
                    self._idle.append(worker)
                    if task:
                        yield task[0], output
                    else:
                        self._failed_starts = 0
                del self._busy[future]
        if fatal:
            raise RunError(f"{fatal} Then run the same command again; finished jobs are kept.")

    def close(self) -> None:
        for worker in {*self._idle, *(worker for worker, _ in self._busy.values())}:
            worker.stop()
        self._threads.shutdown()

    def _running(self) -> int:
        return sum(task is not None for _, task in self._busy.values())

    def _assign(self, waiting: deque[_Task]) -> None:
        while waiting and self._idle:
            worker, task = self._idle.pop(), waiting.popleft()
            self._busy[self._threads.submit(worker.run, *task)] = worker, task
        wanted = min(self._size, self._running() + len(waiting))
        for _ in range(wanted - len(self._busy) - len(self._idle)):
            worker = self._start()
            self._busy[self._threads.submit(worker.load)] = worker, None

    def _count(self, task: _Task | None, deaths: Counter[Job], cause: WorkerDied) -> str | None:
        """Why the run must stop, if this death is one too many."""
        if task is None:
            self._failed_starts += 1
            hopeless = self._failed_starts > self._size
            return f"The workers die as they start. {cause}" if hopeless else None
        job = task[0]
        deaths[job] += 1
        if deaths[job] < ATTEMPTS:
            return None
        return (
            f"A worker died each of the {ATTEMPTS} times that the job '{job.title}' ran. It may "
            "have run out of memory: use fewer workers, or smaller batches."
        )


def processes(measure: Measure, count: int) -> Callable[[], Worker]:
    """What starts one of `count` workers."""
    # Pickled here, since multiprocessing would move the user's tensors to shared memory.
    return partial(_Process, pack(measure), count)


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
        return self._call(_work, pack(job), needs)

    def stop(self) -> None:
        for process in self._own:
            process.kill()
        self._pool.shutdown()

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            packed = self._pool.submit(attempt, partial(function, *arguments)).result()
        except BrokenProcessPool:
            raise WorkerDied(
                'A script may lack the guard `if __name__ == "__main__":`, or memory may have '
                "run out. Add the guard, or use fewer workers."
            ) from None
        return outcome(packed)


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


def _work(job: bytes, needs: Needs) -> Output:
    return _measure(unpack(job), needs)
