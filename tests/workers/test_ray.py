"""On a real Ray instance, which listens on loopback alone."""

import os
import socket
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest
import ray
from errands import (
    Errands,
    check_a_killed_worker_costs_only_its_job,
    check_closures_travel_and_errors_come_back,
    run_errands,
)

import nnassay
from nnassay.runs.workers import _ray

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

# The working folder, which is one place for the test and another for the workers. So they can no
# more see what lies under it than workers on another machine could.
UNSHARED = Path("/proc/self/cwd")


@pytest.fixture(scope="module")
def instance(tmp_path_factory):
    """Its working folder, which is also its cache. Ray is told that it has 2 cores and a GPU."""
    home = tmp_path_factory.mktemp("node")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setenv("XDG_CACHE_HOME", str(home))
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2, "GPU": 1}')
        _ray.start_local()
    yield home
    ray.shutdown()


def test_the_instance_listens_on_loopback_and_has_no_server_that_probes_clouds(instance):
    started = psutil.Process().children(recursive=True)
    sockets = [each for process in started for each in process.net_connections()]
    hosts = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
    assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not any("dashboard.py" in word for process in started for word in process.cmdline())


@pytest.mark.slow
def test_a_killed_actor_costs_only_its_job_with_no_shared_disk(instance, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with nnassay.on_ray():
        found = check_a_killed_worker_costs_only_its_job(tmp_path, UNSHARED / "run")
    alone = run_errands(Errands(tmp_path / "alone"), None, 1)
    pd.testing.assert_frame_equal(found, alone, check_exact=True)
    assert not (instance / "run").exists()


def test_closures_reach_an_actor_and_its_errors_come_back_whole(instance):
    with nnassay.on_ray():
        check_closures_travel_and_errors_come_back(workers=1)


def test_a_run_on_a_gpu_asks_for_one_and_bad_input_keeps_its_message(instance, tmp_path):
    class OnGpu(Errands):
        def __call__(self, job, needs):
            assert len(ray.get_gpu_ids()) == 1
            return super().__call__(job, needs)

    errands = OnGpu(tmp_path / "log")
    with nnassay.on_ray(), pytest.raises(nnassay.InputError) as raised:
        run_errands(errands, None, 2, second={"bad": True}, device="cuda")
    assert str(raised.value) == "That is no input."
    # There is room for one of the two workers.
    assert errands.starts("first")[0][0] == errands.starts("second")[0][0]
    with nnassay.on_ray(gpus=2), pytest.raises(nnassay.InputError, match=r"no node with .* 2 GPUs"):
        run_errands(errands, None, 1)


@pytest.mark.slow
def test_a_graft_gives_the_same_rows_from_folders_that_the_worker_lacks(
    instance, command, toy_files, toy_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name in ("donor", "recipient"):
        (tmp_path / name).symlink_to(toy_files / name)
    status, _, said = command(
        *("graft", "--donor", UNSHARED / "donor", "--recipient", UNSHARED / "recipient"),
        *("--map", "ridge"),
        *("--task", toy_files / "past.csv", "--shots", 3, "--out", UNSHARED / "run"),
        *("--executor", "ray"),
    )
    assert status == 0, said
    found, alone = (
        nnassay.load(each).evidence.drop(columns=["donor", "recipient"])
        for each in (tmp_path / "run", toy_run)
    )
    pd.testing.assert_frame_equal(found, alone, atol=1e-4, rtol=1e-4)
    assert len(list(instance.glob("nnassay/*/model.safetensors"))) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--executor", "slurm"], "Use local or ray"),
        (["--ray-cpus", 0], "cannot have 0 CPUs"),
        (["--ray-gpus", 1.5], "cannot have 1.5 GPUs"),
    ],
)
def test_bad_flags(command, tmp_path, words, message):
    status, _, said = command("study", "store", "--out", tmp_path, *words)
    assert status == 2 and message in said


@pytest.mark.parametrize(
    "words",
    [
        "graft --donor a --recipient b --task morph",
        "audit --data digits --rule dfa",
        "forecast --data digits",
        "reliance --model a --adapter b --task morph",
        "study store",
    ],
)
def test_a_missing_extra_gives_the_install_command(command, tmp_path, monkeypatch, words):
    monkeypatch.setitem(sys.modules, "ray", None)
    (tmp_path / "ray.toml").write_text('executor = "ray"')
    for flags in (["--executor", "ray"], ["--config", tmp_path / "ray.toml"]):
        status, _, said = command(*words.split(), "--out", tmp_path / "run", *flags)
        assert status == 2 and "-m pip install ray" in said


def test_an_address_where_nothing_listens_is_refused_at_once():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(nnassay.InputError, match=r"Cannot join Ray.*refused"):
            _ray.join(f"127.0.0.1:{closed.getsockname()[1]}")
    with pytest.raises(nnassay.InputError, match="not a host and a port"):
        _ray.join("head")


@pytest.mark.parametrize(("device", "message"), [("cuda:1", "device cuda"), ("auto", "--ray-gpus")])
def test_a_device_that_ray_cannot_give_is_refused(device, message):
    with nnassay.on_ray(), pytest.raises(nnassay.InputError, match=message):
        run_errands(Errands(os.devnull), None, 1, device=device)
