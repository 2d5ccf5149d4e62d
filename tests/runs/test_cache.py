import os

import numpy as np
import pytest

from nnassay.experiments.bank import Bank, bank_texts
from nnassay.experiments.language import LanguageHolder
from nnassay.runs import Output, cache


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


def test_only_a_named_models_bank_is_cached(toy, toy_files, monkeypatch):
    monkeypatch.setenv("NNASSAY_CACHE_GB", "1")
    texts = bank_texts(" {input} -> {output}\n", 0)[:2]

    def states(given, texts=texts):
        """The rows of the first layer, and whether the model ran."""
        holder, passes = LanguageHolder.named(given, "model", None, None), []
        with (
            holder.running(),
            holder.language.blocks[0].register_forward_hook(lambda *_: passes.append(1)),
        ):
            return Bank(holder.source, texts).states(holder).arrays["rows 0"], bool(passes)

    # A model in memory may have hooks or attributes that no hash covers.
    given = [toy_files / "donor", toy_files / "donor", toy_files / "recipient", toy, toy]
    (cold, warm, *_), ran = zip(*map(states, given), strict=True)
    assert ran == (True, False, True, True, True) and (cold == warm).all()
    assert states(toy_files / "donor", texts[:1])[1]
