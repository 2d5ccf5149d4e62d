import os

import numpy as np
import pytest

import nnassay
from nnassay.runs import Checkpoint, Output, cache


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("NNASSAY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NNASSAY_CACHE_GB", "0.0000025")
    return tmp_path / "cache"


def get(key, value, size=125):
    """An entry takes over 1,000 bytes, so two fit."""
    return cache.cached(key, lambda: Output(arrays={"x": np.full(size, value)})).arrays["x"][0]


def test_the_least_recently_used_entry_goes_first_and_other_files_stay(home, command):
    assert [get("a", 1), get("b", 2)] == [1, 2]
    (home / "mine.safetensors").write_text("not an entry")
    for age, path in enumerate(sorted(cache.entries())):
        os.utime(path, (age, age))
    assert [get("a", 0), get("c", 3), get("a", 0), get("b", 4)] == [1, 3, 1, 4]
    assert [get("d", 5, size=999), get("d", 6, size=999), len(cache.entries())] == [5, 6, 2]
    assert "holds 0 files" in command("cache", "--clear")[1]
    assert [path.name for path in home.iterdir()] == ["mine.safetensors"]


def test_a_damaged_entry_or_a_folder_that_cannot_be_made_changes_no_result(home, monkeypatch):
    get("a", 1)
    (path,) = cache.entries()
    path.write_bytes(path.read_bytes()[:-1000] + bytes(1000))
    assert [get("a", 2), get("a", 3)] == [2, 2]
    monkeypatch.setenv("NNASSAY_CACHE", str(path / "below a file"))
    assert [get("a", 4), get("a", 5)] == [4, 5]


def test_a_limit_that_is_no_size_is_refused(monkeypatch, command):
    monkeypatch.setenv("NNASSAY_CACHE_GB", "lots")
    status, _, said = command("cache")
    assert status == 2 and "NNASSAY_CACHE_GB" in said


def test_a_graft_reads_the_bank_of_a_named_model_once(toy, toy_files, monkeypatch):
    monkeypatch.setenv("NNASSAY_CACHE_GB", "1")
    saves, save = [], Checkpoint.save
    monkeypatch.setattr(Checkpoint, "save", lambda *given: saves.append(save(*given)))
    small = {"donor_layers": 1, "recipient_layers": 1, "strengths": 1, "maps": "ridge"}
    small |= {"shots": 3, "max_select": 5, "max_test": 10, "progress": False}
    cold, warm = (
        nnassay.graft(toy, toy_files / "recipient", toy_files / "past.csv", **small) for _ in "ab"
    )
    # A model in memory may have hooks or attributes that no hash covers.
    assert (len(saves), len(cache.entries())) == (1, 1)
    assert cold.evidence.equals(warm.evidence)
