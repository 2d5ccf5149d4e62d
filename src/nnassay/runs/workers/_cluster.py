"""`on_ray`, which says where jobs run. Ray is imported when the first job needs it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.util import find_spec

from nnassay._errors import InputError, missing_extra
from nnassay.runs._job import Measure
from nnassay.runs.workers._pool import Worker


@dataclass(frozen=True)
class Cluster:
    """What `on_ray` was asked for.

    Attributes:
        leaving: Shuts down, at the end of the block, what was started within it.
    """

    address: str | None
    cpus: int
    gpus: float | None
    leaving: ExitStack

    def gpus_for(self, devices: list[str]) -> float:
        """How many GPUs a worker needs, to run models on these devices."""
        for device in devices:
            if device.startswith("cuda:") and device != "cuda:0" and (self.gpus or 1) <= 1:
                raise InputError(
                    f"Ray gives each worker a GPU of its own, so none has {device}. Use the "
                    "device cuda, and CUDA_VISIBLE_DEVICES to choose among this machine's GPUs."
                )
        if self.gpus is not None:
            return self.gpus
        if "auto" in devices:
            raise InputError(
                "With the device auto, say how many GPUs each worker spreads its model over: "
                "--ray-gpus N, or on_ray(gpus=N)."
            )
        return int(any(device.startswith("cuda") for device in devices))

    def actors(self, measure: Measure, gpus: float) -> Callable[[], Worker]:
        """What starts a worker."""
        import ray

        from nnassay.runs.workers import _ray

        if not ray.is_initialized():
            self.leaving.callback(ray.shutdown)
            if self.address is None:
                _ray.start_local()
            else:
                _ray.join(self.address)
        if not _ray.has_room(cpus=self.cpus, gpus=gpus):
            lack = f"Ray has no node with {self.cpus} CPUs and {gpus:g} GPUs for a worker."
            if self.address is None:
                raise InputError(f"{lack} Lower --ray-cpus or --ray-gpus.")
            print(f"{lack} Waiting for the cluster to add one.", file=sys.stderr)
        return _ray.actors(measure, cpus=self.cpus, gpus=gpus)


current_cluster: ContextVar[Cluster | None] = ContextVar("current_cluster", default=None)


@contextmanager
def on_ray(
    address: str | None = None, *, cpus: int = 1, gpus: float | None = None
) -> Iterator[None]:
    """Runs the jobs of every assay in the block on Ray, as many at once as its `workers` says.

    The rows are those of a run in one process. Workers need no shared disk.

    Args:
        address: A cluster's `HOST:PORT`, or `auto` on one of its nodes. By default, an instance
            on this machine, which lasts as long as the block. If you have called `ray.init`
            yourself, that connection is used, and left open.
        cpus: Cores for each worker.
        gpus: GPUs for each worker, or a share of one. By default 1 if the run's device is a GPU.

    Raises:
        InputError: If the extra `ray` is not installed; and from an assay, if the cluster cannot
            be reached.
    """
    if not isinstance(address, str | None):
        raise InputError(f"Ray's address cannot be {address!r}. Give it as HOST:PORT.")
    if not isinstance(cpus, int) or cpus < 1:
        raise InputError(f"A worker cannot have {cpus!r} CPUs. Give a whole number from 1.")
    if gpus is not None and not (
        isinstance(gpus, int | float) and gpus >= 0 and (gpus < 1 or gpus % 1 == 0)
    ):
        raise InputError(
            f"A worker cannot have {gpus!r} GPUs. Give a whole number, or a share of 1."
        )
    if find_spec("ray") is None:
        raise missing_extra("ray", "Running on Ray")
    with ExitStack() as leaving:
        token = current_cluster.set(Cluster(address, cpus, gpus, leaving))
        leaving.callback(current_cluster.reset, token)
        yield
