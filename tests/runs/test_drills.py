"""A short form of benchmarks/faults.py, and the faults that it does not reach."""

import errno
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tables
import torch
from drills import Drill, nnassay_command
from hypothesis import given
from hypothesis import strategies as st

import nnassay
from nnassay._errors import RunError
from nnassay.report import _drawing
from nnassay.runs import Job, RunFolder

RESULT = nnassay.compare(tables.two_arms(([1, 2, 4], [0, 0, 1]), ("seed",)))


@pytest.fixture(scope="module", autouse=True)
def no_drawing():
    """Figures would take nine tenths of the time."""
    with pytest.MonkeyPatch.context() as patch:
        drawn = _drawing.Drawn(dict.fromkeys(("pdf", "png"), b"a" * 200))
        patch.setattr(_drawing, "draw", lambda *_: drawn)
        yield


@pytest.fixture(scope="module")
def drill(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("The drills fork.")
    home = tmp_path_factory.mktemp("drill")
    np.savez(home / "data.npz", x=np.arange(60).reshape(20, 3) % 7, y=np.arange(20) % 2)
    sizes = ["--width", 4, "--inits", 6, "--draws", 1, "--steps", 6, "--observed", 4]
    words = ["forecast", "--data", home / "data.npz", "--device", "cpu", *sizes]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    yield Drill(nnassay_command(*words), home)
    torch.set_num_threads(threads)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("fault", "times"), [("kill", 4), ("interrupt", 2), ("fill_disk", 3), ("two_writers", 1)]
)
def test_a_fault_loses_no_job_and_changes_no_verdict(drill, fault, times):
    assert getattr(drill, fault)(times).total() >= times


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_damaged_evidence_gives_no_verdict_and_is_redone(drill):
    assert set(drill.damage()) == {"truncated", "deleted", "zeroed"}


@given(st.floats(0, 1, exclude_max=True), st.sampled_from([16, 512, None]))
def test_a_harmed_file_is_redone(tmp_path_factory, start, length):
    folder = RunFolder(tmp_path_factory.mktemp("run"))
    rows = pa.table({"arm": ["a", "b"] * 50, "value": np.random.default_rng(0).random(100)})
    folder.write_rows("job", rows)
    path = folder.path / "evidence/job.parquet"
    whole = path.read_bytes()
    at = int(start * len(whole))
    path.write_bytes(whole[:at] + (bytes(length) + whole[at + length :] if length else b""))
    assert folder.is_done(Job("job", "", {})) == (path.read_bytes() == whole)


def test_a_lost_seed_stays_invalid_when_the_result_is_saved(drill, tmp_path):
    folder = shutil.copytree(drill.clean, tmp_path / "run")
    lost = min(folder.glob("evidence/*"))
    lost.unlink()
    for each in (folder, nnassay.load(folder).save(tmp_path / "saved")):
        (finding,) = nnassay.load(each).findings
        assert finding.verdict == "invalid" and f"{lost.name} is missing" in finding.reason


def test_a_copy_of_a_jobs_file_is_not_counted_twice(tmp_path):
    RESULT.save(tmp_path)
    shutil.copy(tmp_path / "evidence/rows.parquet", tmp_path / "evidence/rows (1).parquet")
    with pytest.raises(nnassay.InputError, match=r"rows \(1\)\.parquet is no job"):
        nnassay.load(tmp_path)


def test_a_save_that_runs_out_of_room_is_not_finished(drill, tmp_path, monkeypatch):
    def full(path, *_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    result, write = nnassay.load(drill.clean), Path.write_bytes
    last = f".{max(drill.clean.glob('evidence/*')).name}.part"
    monkeypatch.setattr(Path, "write_bytes", lambda p, b: (full if p.name == last else write)(p, b))
    with pytest.raises(RunError, match="Make room"):
        result.save(tmp_path)
    with pytest.raises(nnassay.InputError, match="unfinished"):
        nnassay.load(tmp_path)
    monkeypatch.setattr(Path, "mkdir", full)
    with pytest.raises(RunError, match="Make room"):
        result.save(tmp_path / "new")


def test_running_out_of_memory_is_one_message(command, monkeypatch, tmp_path):
    monkeypatch.setattr("nnassay.data._table.read_table", lambda *_: bytes(2**62))
    status, _, said = command("compare", tmp_path / "rows.csv", "--out", tmp_path / "run")
    assert status == 3 and said.startswith("Error: Out of memory")
