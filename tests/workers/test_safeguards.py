"""Ray's own code, asked what it would do while our safeguards hold. Nothing starts or connects."""

import inspect
from unittest.mock import Mock

import pytest
import ray
from ray._common.usage import usage_lib
from ray._private import node, ray_constants, services, worker
from ray._private.accelerators import TPUAcceleratorManager
from ray._private.resource_and_label_spec import ResourceAndLabelSpec

from nnassay import InputError
from nnassay.runs.workers import _ray

OUTWARD = "192.0.2.1"


@pytest.fixture(autouse=True)
def on_a_cloud_machine(monkeypatch):
    """With a TPU, an outward address, statistics switched on, and `uv run`. All are mocks."""
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("It tried to connect."))
    monkeypatch.setattr(worker, "_global_node", None)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: OUTWARD)
    monkeypatch.setattr(TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4)
    uv = "ray._private.runtime_env.uv_runtime_env_hook"
    monkeypatch.setattr(f"{uv}._get_uv_run_cmdline", lambda: ["uv", "run"])
    monkeypatch.setattr(f"{uv}.hook", lambda _: {"py_executable": "uv run"})
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setattr(ray, "init", Mock())


def intentions(resources):
    found = ResourceAndLabelSpec._get_current_node_accelerator(0, resources)
    return {
        "an outward address": services.get_node_ip_address() == OUTWARD,
        "statistics": usage_lib.usage_stats_enabled(),
        "a TPU": TPUAcceleratorManager in (found or ()),
        "an install": worker._maybe_modify_runtime_env(None, True) is not None,
        "the server": not isinstance(node.Node.start_api_server, Mock),
    }


def test_each_safeguard_holds_while_ray_starts_and_no_longer():
    seen = []
    ray.init.side_effect = lambda *_, resources, **__: seen.append(intentions(resources))
    _ray.start_local()
    assert not any(seen[0].values()), seen
    assert all(intentions({}).values())


def test_ray_starts_its_server_by_the_method_that_is_held_back():
    starts = "services.start_api_server("
    assert inspect.getsource(node).count(starts) == 1
    assert starts in inspect.getsource(node.Node.start_api_server)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.delattr(node.Node, "start_api_server"),
        lambda patch: patch.delattr(ray_constants, "ENABLE_RAY_CLUSTER"),
        lambda patch: patch.setattr(services, "get_node_ip_address", lambda: OUTWARD),
    ],
)
def test_a_ray_that_has_dropped_a_safeguard_is_not_started(monkeypatch, change):
    change(monkeypatch)
    with pytest.raises(InputError, match="cannot be kept to this machine"):
        _ray.start_local()
    assert not ray.init.called and usage_lib.usage_stats_enabled()
