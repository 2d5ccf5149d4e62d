import os

import numpy as np

from nnassay.runs import Checkpoint, Output


def test_a_checkpoint_gives_back_what_was_saved_and_nothing_once_damaged(tmp_path):
    checkpoint = Checkpoint(tmp_path / "scratch/job.checkpoint")
    assert checkpoint.load() is None
    checkpoint.save(Output([{"value": float("inf")}], {"weights": np.arange(900.0)}, {"epochs": 2}))
    found = checkpoint.load()
    assert (found.rows, found.facts) == ([{"value": float("inf")}], {"epochs": 2})
    assert found.arrays["weights"].tolist() == list(range(900))
    os.truncate(checkpoint.path, 4000)
    assert checkpoint.load() is None
