"""Runs jobs, in this process or in local workers. Only the caller writes to the folder."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Protocol

from nnassay._errors import InputError, RunError, first_line
from nnassay.runs._job import Artifact, Job, Output

MAX_WORKERS = 256

Needs = Mapping[str, Artifact]
Executor = Callable[[Sequence[tuple[Job, Needs]]], Iterator[tuple[Job, Output]]]


class Measure(Protocol):
    """An assay's measuring step. A worker keeps one, so it may hold a model between jobs."""

    def __call__(self, job: Job, needs: Needs) -> Output: ...

    def share_machine(self, workers: int) -> None:
        """Called once in each worker, which should then take only its share of the cores."""


def check_workers(workers: int) -> None:
    if not isinstance(workers, int) or not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"There cannot be {workers!r} workers. Give 1 to {MAX_WORKERS}.")


@contextmanager
def executor(measure: Measure, workers: int) -> Iterator[Executor]:
    """A function that runs jobs and yields each output as it is ready."""
    if workers == 1:
        yield lambda work: ((job, measure(job, needs)) for job, needs in work)
        return
    try:
        # Pickled here, since multiprocessing would move the user's tensors to shared memory.
        packed = pickle.dumps(measure)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(
            f"The models cannot be sent to worker processes ({first_line(error)}). "
            "Use one worker, or give the models as folders."
        ) from None
    others = set(multiprocessing.active_children())
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (packed, workers))

    def run_all(work: Sequence[tuple[Job, Needs]]) -> Iterator[tuple[Job, Output]]:
        running = {pool.submit(_work, job, needs): job for job, needs in work}
        for future in as_completed(running):
            yield running.pop(future), future.result()

    try:
        yield run_all
    except BrokenProcessPool:
        raise RunError(
            "A worker process died. It may have run out of memory, or a script may lack the "
            'guard `if __name__ == "__main__":`. Run again with fewer workers; finished jobs '
            "are kept."
        ) from None
    finally:
        for worker in set(multiprocessing.active_children()) - others:
            worker.terminate()
        pool.shutdown(cancel_futures=True)


_measure: Measure


def _start_worker(packed: bytes, workers: int) -> None:
    global _measure
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _measure = pickle.loads(packed)
    _measure.share_machine(workers)


def _exit_with_parent() -> None:
    """A worker whose parent was killed would otherwise wait for its next job for ever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _work(job: Job, needs: Needs) -> Output:
    return _measure(job, needs)
