"""Hands each job to the next free worker, and replaces workers that die."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, Protocol

from nnassay._errors import RunError
from nnassay.runs._job import Job, Needs, Output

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
