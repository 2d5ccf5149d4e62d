"""Joins a Ray cluster, or starts an instance that talks to nothing beyond this machine."""

import logging
import os
import socket
import sys
from contextlib import ExitStack
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import node, ray_constants

from nnassay._errors import InputError, first_line


def start_local() -> None:
    """Listens on loopback alone. Ray has no public setting for some of this, as noted below."""
    environment = {
        "RAY_USAGE_STATS_ENABLED": "0",
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, environment))
        # Or Ray finds its address by the route to a public name server, and listens there.
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Or, under `uv run`, each worker installs the project again.
        stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        # This server probes cloud metadata addresses, even with no dashboard or usage statistics.
        stack.enter_context(patch.object(node.Node, "start_api_server"))
        # On finding a TPU, Ray would ask the cloud's metadata server about it.
        ray.init(
            "local", resources={"TPU": 0}, include_dashboard=False, logging_level=logging.ERROR
        )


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
