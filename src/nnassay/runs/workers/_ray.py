"""Ray itself: starting or joining an instance, and workers that are its actors.

An actor may ask the main process for files while its job runs.
"""

import ipaddress
import logging
import os
import pickle
import socket
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError

from nnassay._errors import InputError, first_line
from nnassay.runs._job import Job, Measure, Needs, Output
from nnassay.runs.workers._home import HomeArtifact, HomeCheckpoint, ask_home
from nnassay.runs.workers._packing import attempt, outcome, pack, unpack
from nnassay.runs.workers._pool import Worker, WorkerDied

# Whether the call has finished, with its result; or else what the actor asks of the main process.
# Both are pickled, since the arrays that Ray itself delivers are read-only.
_Reply = tuple[bool, bytes]


def start_local() -> None:
    """Starts an instance that listens on loopback alone, and talks to nothing beyond it."""
    with _safeguards():
        # On finding a TPU, Ray would ask the cloud's metadata server about it.
        ray.init(
            "local", resources={"TPU": 0}, include_dashboard=False, logging_level=logging.ERROR
        )


def _safeguards() -> ExitStack:
    """Ray has no public setting for these. If it drops one of the private ones, nothing starts."""
    with ExitStack() as stack:
        try:
            from ray._private import node, ray_constants, services

            environment = {
                "RAY_USAGE_STATS_ENABLED": "0",
                ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
                "PYTHONPATH": os.pathsep.join(sys.path),
            }
            stack.enter_context(patch.dict(os.environ, environment))
            # Or Ray finds its address by the route to a public name server, and listens there.
            stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
            # Or, under `uv run`, each worker installs the project again.
            stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
            # This server probes cloud metadata addresses, even with no dashboard or statistics.
            stack.enter_context(patch.object(node.Node, "start_api_server"))
            if not ipaddress.ip_address(address := services.get_node_ip_address()).is_loopback:
                raise ValueError(f"it would listen on {address}")
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"Ray {ray.__version__} cannot be kept to this machine ({first_line(error)}). "
                "Install the version that the extra nnassay[ray] names, or start Ray yourself and "
                "give its address."
            ) from error
        return stack.pop_all()


def join(address: str) -> None:
    fix = "Give the HOST:PORT that `ray start --head` printed, or none for a local instance."
    try:
        if address != "auto":
            _knock(address)
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise InputError(f"Cannot join Ray at '{address}': {first_line(error)}. {fix}") from error


def has_room(*, cpus: int, gpus: float) -> bool:
    """Whether any one node is large enough for a worker."""
    sizes = [each["Resources"] for each in ray.nodes() if each["Alive"]]
    return any(size.get("CPU", 0) >= cpus and size.get("GPU", 0) >= gpus for size in sizes)


def _knock(address: str) -> None:
    """Ray itself tries a wrong address for minutes."""
    place = urlsplit(address if "://" in address else f"//{address}")
    if not (place.hostname and place.port):
        raise ValueError("that is not a host and a port")
    socket.create_connection((place.hostname, place.port), timeout=5).close()


def actors(measure: Measure, *, cpus: int, gpus: float) -> Callable[[], Worker]:
    """What starts a worker that has these resources to itself."""
    kind = ray.remote(num_cpus=cpus, num_gpus=gpus)(_Actor)
    return partial(_Handle, kind, ray.put(pack(measure)))


class _Handle:
    """The main process's end."""

    def __init__(self, kind: Any, packed: Any) -> None:
        self._actor, self._packed = kind.remote(), packed

    def load(self) -> None:
        outcome(self._result(self._actor.load.remote(self._packed)))

    def run(self, job: Job, needs: Needs) -> Output:
        sent = replace(job, checkpoint=HomeCheckpoint(job.checkpoint.path, job.checkpoint.owner))
        needed = {name: HomeArtifact(each.path) for name, each in needs.items()}
        call = self._actor.run.remote(pack(sent), needed)
        while True:
            finished, packed = self._result(call)
            if finished:
                return outcome(packed)
            call = self._actor.answer.remote(pickle.dumps(pickle.loads(packed)()))

    def stop(self) -> None:
        ray.kill(self._actor)

    def _result(self, call: Any) -> Any:
        try:
            return ray.get(call)
        except RayError as error:
            raise WorkerDied(
                f"Ray says: {first_line(error)}. Check that every node has this nnassay, and "
                "memory to spare."
            ) from error


class _Actor:
    """A job runs in a thread of its own, so that a call can return with the job's question."""

    def __init__(self) -> None:
        self._replies = SimpleQueue[Future[bytes] | bytes]()
        self._answers = SimpleQueue[bytes]()
        self._thread = ThreadPoolExecutor(1, initializer=ask_home.set, initargs=(self._ask,))

    def load(self, packed: bytes) -> bytes:
        def keep() -> None:
            self._measure = unpack(packed)

        return attempt(keep)

    def run(self, job: bytes, needs: Needs) -> _Reply:
        ran = self._thread.submit(attempt, lambda: self._measure(unpack(job), needs))
        ran.add_done_callback(self._replies.put)
        return self._reply()

    def answer(self, packed: bytes) -> _Reply:
        self._answers.put(packed)
        return self._reply()

    def _reply(self) -> _Reply:
        reply = self._replies.get()
        return (False, reply) if isinstance(reply, bytes) else (True, reply.result())

    def _ask(self, call: Callable[[], Any]) -> Any:
        self._replies.put(pickle.dumps(call))
        return pickle.loads(self._answers.get())
