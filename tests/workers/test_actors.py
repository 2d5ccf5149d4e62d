"""Both ends of a worker on Ray, with a mock of Ray that calls each actor in this process."""

from functools import partial
from types import SimpleNamespace

import pandas as pd
import pytest
import ray
from errands import Errands, check_closures_travel_and_errors_come_back, run_errands

import nnassay


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    """The resources that each kind of actor was to have."""

    def start(kind):
        actor = kind()
        methods = {name: getattr(actor, name) for name in ("load", "run", "answer")}
        return SimpleNamespace(**{k: SimpleNamespace(remote=v) for k, v in methods.items()})

    def remote(**resources):
        asked.append(resources)
        return lambda kind: SimpleNamespace(remote=partial(start, kind))

    asked = []
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started."))
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 2, "GPU": 1}}])
    monkeypatch.setattr(ray, "remote", remote)
    for name in ("put", "get", "kill"):
        monkeypatch.setattr(ray, name, lambda held: held)
    return asked


def test_artifacts_and_checkpoints_pass_through_the_main_process(asked, tmp_path):
    with nnassay.on_ray(cpus=2):
        found = run_errands(Errands(tmp_path / "log"), tmp_path / "run", 2, device="cuda")
    alone = run_errands(Errands(tmp_path / "alone"), None, 1)
    pd.testing.assert_frame_equal(found, alone, check_exact=True)
    assert asked == [{"num_cpus": 2, "num_gpus": 1}]


def test_closures_reach_an_actor_and_its_errors_come_back_whole():
    with nnassay.on_ray():
        check_closures_travel_and_errors_come_back(workers=1)
