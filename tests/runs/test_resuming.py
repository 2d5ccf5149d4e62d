"""What a folder must show before its jobs are trusted, on jobs that take no time."""

import errno
import json
import os
import shutil
import stat
import subprocess

import numpy as np
import pandas as pd
import pytest
import tables

import nnassay
from nnassay._settings import Settings
from nnassay.evidence import schema
from nnassay.report import Page, Table
from nnassay.runs import (
    Dispatcher,
    Job,
    Manifest,
    Output,
    Result,
    RunFolder,
    Runner,
    Stage,
    general_layout,
    read_result,
)
from nnassay.runs._folder import _changed_claims
from nnassay.verdicts import Claim

PROBES = {"the arm 'ours'": [0.5, -2.0, 1e-9, None], "the arm 'plain'": [1.0]}
ROWS = tables.two_arms(([1, 2, 4], [0, 0, 1]), ("seed",))


class LaterSettings(Settings):
    patience: int = 3


def fit(context, job, needs):
    context["ran"].append(job.key)
    return Output([], {"gain": np.full(500, context["gain"])}, files={"txt": b"a gain"})


def score(context, job, needs):
    context["ran"].append(job.key)
    gain = needs["fit"]["gain"][-1]
    arms = (("ours", "treatment", gain + job.seed / 100), ("plain", "baseline", 0.0))
    shared = {"seed": job.seed, "metric": "score"}
    return Output([{"arm": a, "role": r, "value": v, **shared} for a, r, v in arms])


def run(out, gain=1.0, prefix="", margin=0.1, layout=general_layout, columns=None, **manifest):
    """The result, and the keys of the jobs that ran."""
    context = {"gain": gain, "ran": []}
    first = Job(f"{prefix}fit", "", {}, keep=True, do=fit)
    later = [Job(f"{prefix}{i}", "", {}, i, {"fit": first}, do=score) for i in range(3)]
    claim = {"kind": "contrast", "arm": "ours", "baselines": ["plain"], "metric": "score"}
    result = Runner(out, progress=False).run(
        [Stage("fit", [first]), Stage("test", later)],
        Dispatcher(context),
        manifest=Manifest(**{"assay": "mine", "config": {}, "hashes": {}} | manifest),
        claims=[Claim(name="gains", margin=margin, **claim)],
        schema=schema(**columns or {}),
        layout=layout,
    )
    return result, context["ran"]


def load(folder):
    return read_result(RunFolder(folder), general_layout)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def edit_json(path, change):
    held = json.loads(path.read_text())
    change(held)
    path.write_text(json.dumps(held))


def as_format_1(folder):
    for name in ("nnassay.sha256", "artifacts/fit.txt"):
        (folder / name).unlink()
    edit_json(folder / "manifest.json", lambda held: held.update(format=1, probes={}))


def with_table(name):
    return lambda *_: Page("A", "B", tables=[Table(name, "C", pd.DataFrame({"a": [1]}))])


@pytest.mark.parametrize(
    "numbers", [[0.5, -2.01, 0, None], [0.5, -2, 0, 1], [np.nan, -2, 0, None], [0.5, -2]]
)
def test_a_changed_probe_is_refused_by_its_arm(tmp_path, numbers):
    run(tmp_path, probes=PROBES)
    before = contents(tmp_path)
    with pytest.raises(nnassay.InputError, match="behaviour of the arm 'ours' changed") as caught:
        run(tmp_path, probes=PROBES | {"the arm 'ours'": numbers})
    assert "plain" not in str(caught.value) and contents(tmp_path) == before


def test_a_probe_may_differ_by_rounding(tmp_path):
    run(tmp_path, probes=PROBES)
    rounded = {"the arm 'ours'": [0.500001, -2.00002, -3e-7, np.inf]}
    assert run(tmp_path, probes=PROBES | rounded)[1] == []


@pytest.mark.parametrize(
    ("dtype", "threads", "numbers", "same"),
    [
        ("bfloat16", 2, [1.008e-3, 1.008], True),
        ("bfloat16", 1, [1.008e-3, 1.008], False),
        ("float32", 2, [1.008e-3, 1.008], False),
        ("float32", 2, [1e-3, 1.0005], True),
        ("bfloat16", 2, [1e-3, 1.1], False),
    ],
)
def test_other_threads_widen_the_tolerance_as_the_dtype_needs(dtype, threads, numbers, same):
    before, after = (
        Manifest(assay="a", config={"dtype": dtype}, hashes={}, probes={"a": p}, determinism=flags)
        for p, flags in (([1e-3, 1.0], {"threads": 1}), (numbers, {"threads": threads}))
    )
    assert (not list(before.changed_probes(after))) == same


def test_a_probe_of_tiny_numbers_is_compared_at_its_own_scale(tmp_path):
    run(tmp_path, probes={"a": [1e-9, 2e-9, 1e30]})
    with pytest.raises(nnassay.InputError, match="2e-09 became 3e-09"):
        run(tmp_path, probes={"a": [1e-9, 3e-9, 1e30]})


def test_a_changed_margin_is_refused(tmp_path):
    run(tmp_path)
    with pytest.raises(nnassay.InputError, match=r"margin of the claim 'gains' was 0\.1 and is"):
        run(tmp_path, margin=5)


@pytest.mark.parametrize("old_format", [False, True])
@pytest.mark.parametrize("change", [{"probes": PROBES}, {"prefix": "new-"}])
def test_a_folder_that_cannot_be_trusted_keeps_only_the_users_files(tmp_path, old_format, change):
    folder, fresh = tmp_path / "run", tmp_path / "fresh"
    run(folder, layout=with_table("old"))
    if old_format:
        as_format_1(folder)
    own = dict.fromkeys(("tables/mine.csv", "artifacts/mine.safetensors", "notes.md"), b"mine")
    for name, content in own.items():
        (folder / name).write_bytes(content)
    assert len(run(folder, gain=-1.0, **change)[1]) == 4
    run(fresh, gain=-1.0, **change)
    assert contents(folder) == contents(fresh) | own


def test_a_format_1_folder_resumes_with_settings_that_it_never_had(tmp_path):
    run(tmp_path, config={"size": 1, "dropped": 2})
    as_format_1(tmp_path)
    os.truncate(tmp_path / "evidence/1.parquet", 100)
    assert run(tmp_path, config={"size": 1, "patience": 3, "keep": [], "chat": None})[1] == ["1"]
    with pytest.raises(nnassay.InputError, match="patience was None and is now 4"):
        run(tmp_path, config={"size": 1, "patience": 4}, probes=PROBES)


@pytest.mark.parametrize("change", [{"margin": 5}, {"columns": {"cluster": str}}])
def test_a_format_1_folder_with_other_claims_or_columns_is_redone(tmp_path, change):
    run(tmp_path)
    as_format_1(tmp_path)
    assert len(run(tmp_path, **change)[1]) == 4


def zero_the_numbers(path):
    path.write_bytes(path.read_bytes()[:-4000] + bytes(4000))


@pytest.mark.parametrize(
    ("name", "harm", "redone"),
    [
        ("artifacts/fit.safetensors", zero_the_numbers, ["fit"]),
        ("artifacts/fit.safetensors", os.unlink, ["fit"]),
        ("artifacts/fit.txt", lambda path: path.write_text("no gain"), ["fit"]),
        ("evidence/1.parquet", lambda path: shutil.copy(path.with_stem("2"), path), ["1"]),
        ("claims.json", lambda p: edit_json(p, lambda h: h["claims"][0].update(margin=9)), []),
        ("manifest.json", lambda path: edit_json(path, lambda h: h.update(notes=["ok"])), []),
        ("nnassay.sha256", os.unlink, ["fit", "0", "1", "2"]),
    ],
)
def test_a_changed_file_is_named_wherever_it_is_saved_and_is_made_again(
    tmp_path, name, harm, redone
):
    folder = tmp_path / "run"
    assert run(folder)[0].notes == []
    before = contents(folder)
    harm(folder / name)
    saved = load(folder).save(tmp_path / "saved")
    assert name in str(load(folder)) and name in load(saved).notes[0]
    assert json.loads((saved / "findings.json").read_text())["changed"] == [name]
    assert name in (saved / "report.html").read_text()
    assert run(folder)[1] == redone
    assert contents(folder) == before


def test_another_runs_files_are_not_trusted_with_their_own_checksums(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    expected = run(ours, hashes={"data": "a"})[0].findings
    run(theirs, gain=-1.0, hashes={"data": "b"})
    shutil.copytree(theirs, ours, dirs_exist_ok=True, ignore=lambda *_: ["manifest.json"])
    assert "manifest.json" in load(ours).notes[0]
    assert run(ours, hashes={"data": "a"})[0].findings == expected


def test_a_stray_file_of_rows_is_refused_before_any_job_and_kept(tmp_path):
    run(tmp_path)
    shutil.copy(tmp_path / "evidence/1.parquet", tmp_path / "evidence/1 copy.parquet")
    before = contents(tmp_path)
    for change in ({}, {"probes": PROBES}):
        with pytest.raises(nnassay.InputError, match=r"1 copy\.parquet is no job"):
            run(tmp_path, **change)
    assert contents(tmp_path) == before


def test_a_torn_last_line_costs_no_job(tmp_path):
    run(tmp_path)
    with (tmp_path / "nnassay.sha256").open("a") as lines:
        lines.write("0" * 64 + "  evidence/1.parquet")
    assert run(tmp_path)[1] == []


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="It needs sha256sum.")
def test_sha256sum_agrees_with_the_checksums(tmp_path):
    run(tmp_path)
    said = subprocess.check_output(["sha256sum", "-c", "nnassay.sha256"], cwd=tmp_path, text=True)
    checked = {line.removesuffix(": OK") for line in said.splitlines()}
    assert checked == contents(tmp_path).keys() - {".lock", "nnassay.sha256"}


def test_a_quick_result_replaces_the_earlier_one_but_for_a_table_that_was_edited(tmp_path):
    for gain, table in ((1.0, "faults"), (-1.0, "other")):
        made = run(None, gain)[0]
        manifest = Manifest(
            assay="quick", config={}, hashes={}, notes=[table], probes={"f": [gain]}
        )
        Runner(tmp_path).saved(Result(manifest, [], made.evidence, with_table(table)))
        if table == "faults":
            (tmp_path / "tables/faults.tex").write_text("mine now")
    left = {path.name for path in tmp_path.glob("tables/[!f]*")} | {"faults.tex"}
    assert {path.name for path in tmp_path.glob("tables/*")} - left == {
        "findings.csv",
        "findings.tex",
    }
    assert (tmp_path / "tables/faults.tex").read_text() == "mine now"
    assert load(tmp_path).notes == ["other"] and load(tmp_path).evidence["value"].min() == -1


def test_paths_and_modes_are_as_in_any_tool(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o027)
    try:
        run("~/run")
        run("12:30/run")
    finally:
        os.umask(umask)
    assert {path.name for path in tmp_path.iterdir()} == {"run", "12:30"}
    assert load("~/run").findings == load("12:30/run").findings
    files = (path for path in tmp_path.glob("run/**/*") if path.is_file())
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o640}


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_mount_without_locks_still_keeps_a_second_writer_out(tmp_path, monkeypatch, number):
    def no_locks(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", no_locks)
    with RunFolder(tmp_path).locked(), pytest.raises(nnassay.InputError, match="Another process"):
        nnassay.compare(ROWS, out=tmp_path)
    assert nnassay.compare(ROWS, out=tmp_path).findings == nnassay.load(tmp_path).findings


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOSYS])
def test_a_mount_without_fsync_or_modes_can_be_written(tmp_path, monkeypatch, number):
    def unsupported(*_, **__):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("os.fsync", unsupported)
    monkeypatch.setattr("os.chmod", unsupported)
    assert run(tmp_path)[0].findings == load(tmp_path).findings


def test_a_url_is_not_taken_for_a_folder_here(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.to_csv("rows.csv", index=False)
    status, _, said = command("compare", "rows.csv", "--out", "s3://bucket/run")
    assert status == 2 and "is a URL" in said and len(list(tmp_path.iterdir())) == 1


def test_an_unfinished_run_takes_the_details_of_the_code_that_finishes_it(tmp_path):
    run(tmp_path, details={"prompt": "old"})
    RunFolder(tmp_path).mark_unfinished()
    run(tmp_path, details={"prompt": "new"})
    assert RunFolder(tmp_path).manifest().details == {"prompt": "new"}


def test_other_words_or_another_scale_for_an_estimate_change_no_claim():
    def claims(scale="linear", margin=0.0, **words):
        about = {"arm": "ours", "metric": "score"}
        condition = Claim(name="part", kind="threshold", margin=margin, **about, **words)
        return [Claim(name="size", kind="estimate", scale=scale, conditions=[condition], **about)]

    assert not list(_changed_claims(claims(), claims("log-mean", refutation="it falls")))
    assert list(_changed_claims(claims(), claims(margin=1)))
