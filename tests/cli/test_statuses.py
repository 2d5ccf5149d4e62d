"""Status 1 means that a required claim is not supported, and nothing else does."""

import errno
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tables
import torch
import typer

import nnassay
from nnassay._errors import InputError
from nnassay.cli._verdicts import conclude

ROWS = tables.two_arms(([1, 2, 4], [0, 0, 1]), ("seed",))


def blamed(error):
    blame = InputError("The model raised an error.")
    blame.__cause__ = error
    return blame


def refused_by_the_allocator():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    return caught.value


def raising(error):
    """Code that seems to lie in no file, and so is not the user's."""
    return eval("lambda *_, **__: (_ for _ in ()).throw(error)", {"error": error})


@pytest.mark.parametrize(
    ("make", "status", "message"),
    [
        (lambda: torch.OutOfMemoryError("CUDA out of memory."), 3, "Out of memory"),
        (lambda: RuntimeError("MPS backend out of memory (MPS allocated"), 3, "Out of memory"),
        (refused_by_the_allocator, 3, "Out of memory"),
        (lambda: blamed(torch.OutOfMemoryError("CUDA out of memory.")), 3, "Out of memory"),
        (lambda: OSError(errno.ENOSPC, "No space left on device"), 3, "The disk is full"),
        (lambda: PermissionError(13, "Permission denied", "a.csv"), 2, "a.csv: Permission denied"),
        (lambda: KeyError("x"), 4, "KeyError: 'x'. The details are in"),
        (EOFError, 4, "EOFError"),
        (lambda: SystemExit(1), 4, "SystemExit"),
        (KeyboardInterrupt, 130, "Stopped."),
    ],
)
def test_any_error_is_one_message(command, monkeypatch, tmp_path, make, status, message):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("nnassay._catalog.rebuild", raising(make()))
    found, _, said = command("report", tmp_path)
    assert (found, said.count("\n")) == (status, 1) and message in said
    logs = [path.read_text() for path in tmp_path.iterdir()]
    assert ["Traceback" in each for each in logs] == ([True] if status == 4 else [])


def test_an_error_in_the_users_code_names_its_line_and_keeps_its_notes(command, monkeypatch):
    def mine(_):
        error = ZeroDivisionError("by zero")
        error.add_note("In the arm 'mine'.")
        raise error

    monkeypatch.setattr("nnassay._catalog.rebuild", mine)
    status, _, said = command("report", "run")
    assert status == 2 and f"{__file__}, line" in said and "by zero. In the arm 'mine'." in said


@pytest.mark.parametrize(
    "line",
    [
        *("out = 'a'", "workers = 'two'", "seed = 2020-01-01", "device = 3", "executor = 3"),
        *("ray_address = 6379", "ray_cpus = 'all'", pytest.param("a = " + "[" * 900, id="deep")),
    ],
)
def test_a_bad_settings_file_is_bad_input(command, tmp_path, line):
    (tmp_path / "bad.toml").write_text(line)
    flags = ["--config", tmp_path / "bad.toml", "--out", tmp_path / "run"]
    status, _, said = command("study", "verdicts", "--size", "smoke", *flags)
    assert (status, said.count("\n")) == (2, 1) and not (tmp_path / "run").exists()


def test_a_flag_in_the_settings_file_and_bytes_for_text_are_named(command, tmp_path):
    (tmp_path / "bad.toml").write_text("model = 'a'")
    words = ["steer", "--model", "m", "--task", "t", "--out", tmp_path / "run"]
    for flags, message in (
        (["--config", tmp_path / "bad.toml"], "Give it as --model"),
        (["--system", "caf\udce9"], "--system is not valid UTF-8"),
    ):
        status, _, said = command(*words, *flags)
        assert status == 2 and message in said


def test_a_required_claim_that_was_not_tested_is_not_supported(tmp_path, capsys):
    with pytest.raises(typer.Exit) as caught:
        conclude(nnassay.compare(ROWS), tmp_path, ["transfers"])
    assert caught.value.exit_code == 1 and "did not test" in capsys.readouterr().out


def test_a_label_that_the_terminal_cannot_show_is_escaped(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    conclude(nnassay.compare(ROWS.assign(arm=ROWS["arm"] + "é")), tmp_path, None)
    assert rb"ours\xe9" in sys.stdout.buffer.getvalue()


def test_a_tilde_that_the_shell_left_is_the_home_folder(command, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    ROWS.to_csv("rows.csv", index=False)
    status, said, _ = command("compare", "~/rows.csv", "--out=~/run")
    assert status == 0 and f"Report: {tmp_path / 'run/report.html'}" in said
    assert '"~/rows.csv"' in Path("run/manifest.json").read_text() and not Path("~").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="Its pipes fail in another way.")
def test_a_closed_pipe_and_an_ascii_terminal_are_no_verdict(tmp_path):
    ROWS.assign(arm=ROWS["arm"] + "é").to_csv(tmp_path / "rows.csv", index=False)
    words = [sys.executable, "-m", "nnassay", "compare", "rows.csv", "--out", "run"]
    outlet, inlet = os.pipe()
    os.close(outlet)
    with os.fdopen(inlet, "wb") as closed:
        plain = os.environ | {"PYTHONIOENCODING": "ascii"}
        done = subprocess.run(words, cwd=tmp_path, env=plain, stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")
