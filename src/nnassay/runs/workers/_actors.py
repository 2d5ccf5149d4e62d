"""Workers that are Ray actors. One may ask the main process for files while its job runs."""

import pickle
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError

from nnassay._errors import first_line
from nnassay.runs._job import Job, Measure, Needs, Output
from nnassay.runs.workers._home import HomeArtifact, HomeCheckpoint, ask_home
from nnassay.runs.workers._packing import pack, unpack
from nnassay.runs.workers._pool import Worker, WorkerDied

# Whether the call has finished, with its result; or else what the actor asks of the main process.
# Both are pickled, since the arrays that Ray itself delivers are read-only.
_Reply = tuple[bool, bytes]


def actors(measure: Measure, *, cpus: int, gpus: float) -> Callable[[], Worker]:
    """What starts a worker that has these resources to itself."""
    kind = ray.remote(num_cpus=cpus, num_gpus=gpus)(_Actor)
    return partial(_Handle, kind, ray.put(pack(measure, cloudpickle.dumps)))


class _Handle:
    """The main process's end."""

    def __init__(self, kind: Any, packed: Any) -> None:
        self._actor, self._packed = kind.remote(), packed

    def load(self) -> None:
        self._result(self._actor.load.remote(self._packed))

    def run(self, job: Job, needs: Needs) -> Output:
        sent = replace(job, checkpoint=HomeCheckpoint(job.checkpoint.path, job.checkpoint.owner))
        needed = {name: HomeArtifact(each.path) for name, each in needs.items()}
        call = self._actor.run.remote(sent, needed)
        while True:
            finished, packed = self._result(call)
            if finished:
                return pickle.loads(packed)
            call = self._actor.answer.remote(pickle.dumps(pickle.loads(packed)()))

    def stop(self) -> None:
        ray.kill(self._actor)

    def _result(self, call: Any) -> Any:
        try:
            return ray.get(call)
        except RayTaskError as error:
            # The job's own error, so that bad input reads the same wherever it is found.
            raise error.cause from error
        except RayError as error:
            raise WorkerDied(
                f"Ray says: {first_line(error)}. Check that every node has this nnassay, and "
                "memory to spare."
            ) from error


class _Actor:
    """A job runs in a thread of its own, so that a call can return with the job's question."""

    def __init__(self) -> None:
        self._replies = SimpleQueue[Future[Output] | bytes]()
        self._answers = SimpleQueue[bytes]()
        self._thread = ThreadPoolExecutor(1, initializer=ask_home.set, initargs=(self._ask,))

    def load(self, packed: bytes) -> None:
        self._measure = unpack(packed)

    def run(self, job: Job, needs: Needs) -> _Reply:
        self._thread.submit(self._measure, job, needs).add_done_callback(self._replies.put)
        return self._reply()

    def answer(self, packed: bytes) -> _Reply:
        self._answers.put(packed)
        return self._reply()

    def _reply(self) -> _Reply:
        reply = self._replies.get()
        return (False, reply) if isinstance(reply, bytes) else (True, pickle.dumps(reply.result()))

    def _ask(self, call: Callable[[], Any]) -> Any:
        self._replies.put(pickle.dumps(call))
        return pickle.loads(self._answers.get())
