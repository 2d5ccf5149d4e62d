import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import tables

import nnassay
from nnassay.runs import RunFolder


def graft(toy_files, out, **options):
    models = (str(toy_files / name) for name in ("donor", "recipient"))
    return nnassay.graft(*models, toy_files / "past.csv", shots=3, maps="ridge", out=out, **options)


def rows(folder):
    return pd.read_parquet(folder / "evidence")


@pytest.fixture
def copied(toy_run, tmp_path):
    return shutil.copytree(toy_run, tmp_path / "run")


def test_a_killed_run_resumes_to_the_same_rows(toy_files, toy_run, tmp_path):
    flags = {"donor": "donor", "recipient": "recipient", "task": "past.csv"}
    words = [f"--{flag}={toy_files / name}" for flag, name in flags.items()]
    words = [sys.executable, "-m", "nnassay", "graft", *words, "--shots=3", "--map=ridge"]
    words.append(f"--out={tmp_path}")
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as child:
        next(line for line in child.stderr if line.startswith("[8/"))
        with pytest.raises(nnassay.InputError, match="Another process"):
            RunFolder(tmp_path).locked().__enter__()
        time.sleep(0.02)
        child.kill()
    assert child.returncode == -signal.SIGKILL
    with pytest.raises(nnassay.InputError, match="unfinished"):
        nnassay.load(tmp_path)
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("evidence/[!.]*")}
    graft(toy_files, tmp_path)
    pd.testing.assert_frame_equal(rows(tmp_path), rows(toy_run), check_exact=True)
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in finished.items())
    assert not (tmp_path / ".scratch").exists()


@pytest.mark.slow
def test_workers_give_the_same_rows(toy_files, toy_run, tmp_path):
    graft(toy_files, tmp_path, workers=2)
    pd.testing.assert_frame_equal(rows(tmp_path), rows(toy_run), atol=1e-4, rtol=1e-4)


def test_a_truncated_file_is_refused_and_then_redone(toy_files, toy_run, copied):
    os.truncate(copied / "evidence/1-past-test-sham-map.parquet", 100)
    with pytest.raises(nnassay.InputError, match=r"test-sham-map\.parquet is damaged"):
        nnassay.load(copied)
    graft(toy_files, copied)
    pd.testing.assert_frame_equal(rows(copied), rows(toy_run), check_exact=True)


def test_a_missing_null_is_invalid_and_never_supported(command, copied):
    (copied / "evidence/1-past-test-sham-map.parquet").unlink()
    assert command("report", copied)[1].startswith("invalid: transfers")


@pytest.mark.usefixtures("figures")
def test_changing_stored_rows_changes_verdict_table_and_figure(command, toy_run, copied):
    path = copied / "evidence/1-past-test-arms-of-one-draw.parquet"
    rows = pd.read_parquet(path)
    rows.assign(value=rows["value"].mask(rows["arm"] == "graft", 0.0)).to_parquet(path)
    assert command("report", copied)[1].startswith("inconclusive: transfers")
    for name in ("findings.json", "tables/arms.tex", "figures/transfer.pdf", "report.html"):
        assert (copied / name).read_bytes() != (toy_run / name).read_bytes()


@pytest.mark.usefixtures("figures")
def test_a_result_outlives_its_folder_and_saves_whole(copied, toy_run, tmp_path):
    result = nnassay.load(copied)
    shutil.rmtree(copied)
    saved = result.save(tmp_path / "saved")
    for path in toy_run.rglob("*.*"):
        assert (saved / path.relative_to(toy_run)).read_bytes() == path.read_bytes()


def test_a_newer_format_and_a_strangers_folder_are_refused(copied, tmp_path):
    result = nnassay.compare(tables.two_arms(([1, 2, 4], [0, 0, 1]), ("seed",)))
    with pytest.raises(nnassay.InputError, match="it is a graft run"):
        result.save(copied)
    with pytest.raises(nnassay.InputError, match="is not empty"):
        result.save(tmp_path)
    with pytest.raises(nnassay.InputError, match="not an nnassay run"):
        nnassay.load(tmp_path)
    (copied / "manifest.json").write_text('{"format": 3}')
    with pytest.raises(nnassay.InputError, match="Upgrade"):
        nnassay.load(copied)


def assert_findings_are_the_stored_ones(folder):
    stored = json.loads((folder / "findings.json").read_text())["findings"]
    for found, old in zip(nnassay.load(folder).findings, stored, strict=True):
        assert (found.claim, found.where, found.verdict) == (
            old["claim"],
            old["where"],
            old["verdict"],
        )
        assert found.estimate == pytest.approx(old["estimate"])


@pytest.mark.parametrize("kind", ["1-compare", "1-graft", "2-graft"])
@pytest.mark.usefixtures("figures")
def test_a_released_folder_still_opens_whole(command, tmp_path, kind):
    """These folders are never written again: a change of format must migrate them."""
    shutil.unpack_archive(Path(__file__).parent / f"format-{kind}.tar.xz", tmp_path)
    assert_findings_are_the_stored_ones(tmp_path)
    assert command("report", tmp_path)[0] == 0
    assert (tmp_path / "figures/contrasts.pdf").exists()
    assert (tmp_path / "figures/layers.pdf").exists() == kind.endswith("graft")


def test_a_format_1_folder_of_every_other_kind_still_opens(command, tmp_path):
    """Nor are these. They are packed without their artifacts and reports."""
    shutil.unpack_archive(Path(__file__).parent / "format-1-others.tar.xz", tmp_path)
    kinds = {"compare", "graft"}
    for folder in tmp_path.iterdir():
        kinds.add(json.loads((folder / "manifest.json").read_text())["assay"])
        assert_findings_are_the_stored_ones(folder)
        assert command("report", folder)[0] == 0
        assert any(folder.glob("tables/*.csv"))
    assert len(kinds) == 12
