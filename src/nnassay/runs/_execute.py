"""Chooses where jobs run: in this process, in local workers, or on Ray."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache, partial

from nnassay._errors import InputError
from nnassay.runs._job import Job, Measure, Needs, Output
from nnassay.runs.workers import Pool, current_cluster, processes

MAX_WORKERS = 256

Executor = Callable[[Sequence[tuple[Job, Needs]]], Iterator[tuple[Job, Output]]]


def check_workers(workers: int) -> None:
    if not isinstance(workers, int) or not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"There cannot be {workers!r} workers. Give 1 to {MAX_WORKERS}.")


def runs_elsewhere(workers: int) -> bool:
    """Whether jobs will run on copies of the measure, in other processes."""
    return workers > 1 or current_cluster.get() is not None


@contextmanager
def executor(measure: Measure, workers: int, devices: list[str]) -> Iterator[Executor]:
    """A function that runs jobs and yields each output as it is ready.

    Args:
        devices: Where the models run, which decides whether a worker on Ray asks for a GPU.
    """
    if not runs_elsewhere(workers):
        yield lambda work: ((job, measure(job, needs)) for job, needs in work)
        return
    if cluster := current_cluster.get():
        prepare = cache(partial(cluster.actors, measure, cluster.gpus_for(devices)))
    else:
        prepare = cache(partial(processes, measure, workers))
    # Prepared for the first worker, so that a finished run starts nothing.
    with closing(Pool(lambda: prepare()(), workers)) as pool:
        yield pool.run
