import os

import numpy as np
import pytest

from nnassay.runs import Checkpoint, Output

SO_FAR = Output([{"value": float("inf")}], {"weights": np.arange(900.0)}, {"epochs": 2})


def test_a_checkpoint_gives_back_what_was_saved_to_its_own_job_alone(tmp_path):
    checkpoint = Checkpoint(tmp_path / "scratch/job.checkpoint", "job")
    assert checkpoint.load() is None
    checkpoint.save(SO_FAR)
    found = checkpoint.load()
    assert (found.rows, found.facts) == ([{"value": float("inf")}], {"epochs": 2})
    assert found.arrays["weights"].tolist() == list(range(900))
    assert Checkpoint(checkpoint.path, "another job").load() is None


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: os.truncate(path, 4000),
        lambda path: path.write_bytes(path.read_bytes()[:-800] + bytes(800)),
        lambda path: path.write_bytes(path.read_bytes().replace(b": 2}", b": 3}")),
    ],
)
def test_a_damaged_checkpoint_is_not_loaded(tmp_path, harm):
    checkpoint = Checkpoint(tmp_path / "job.checkpoint")
    checkpoint.save(SO_FAR)
    harm(checkpoint.path)
    assert checkpoint.load() is None
