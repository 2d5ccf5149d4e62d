"""The command or the call that a report shows gives the run's findings again."""

import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import forecasts
import numpy as np
import pandas as pd
import planted_grafts
import planted_memory
import pytest
import tables
import torch
from torch import nn

import nnassay
from nnassay.studies.verdicts._designs import DESIGNS
from nnassay.training import RULES

ROWS = tables.two_arms(([1, 2, 4], [0, 0, 1]), ("seed",))
ONE_DESIGN = f"tables = 3\ndesigns = ['{next(iter(DESIGNS))}']"
X = forecasts.gaussian(60, 4, 1, torch.float32)[0]
DATA = X, (X[:, 0] > 0).long()


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def shown(page):
    return html.unescape(re.search(r"<pre>(.*)</pre>", page, re.DOTALL)[1])


@pytest.fixture
def again(command):
    """Gives a folder's command to a real shell, and runs the words that the shell makes of it."""
    if not shutil.which("sh"):
        pytest.skip("There is no POSIX shell.")

    def run(folder):
        script = "nnassay() { printf '%s\\0' \"$@\"; }\n"
        script += shown((Path(folder) / "report.html").read_text())
        words = subprocess.check_output(["sh", "-ec", script], text=True).split("\0")[:-1]
        assert not Path(words[-1]).exists()
        assert command(*words)[0] == 0
        return Path(words[-1])

    return run


def same(name, *folders):
    return len({(Path(folder) / name).read_bytes() for folder in folders}) == 1


def test_a_command_carries_its_settings_file_and_any_file_name(command, again):
    name = "it's $HOME; `é` <b>.npz"
    np.savez(name, x=X.numpy(), y=DATA[1].numpy())
    Path("mine.toml").write_text(
        "widths = [4, 6]\nrelative-rate = 1e-1\nbias = true\nrule = 'dfa'\nsteps = 99\nworkers = 1"
    )
    flags = ["--steps=6", "--observed", 4, "--inits", 2, "--draws", 1, "--no-bias", "--measure"]
    assert command("forecast", "--data", name, "--config", "mine.toml", *flags, "--out=a")[0] == 0
    Path("mine.toml").unlink()
    fresh = again("a")
    assert all(same(each, "a", fresh) for each in ("findings.json", "manifest.json", "report.html"))


def test_a_template_keeps_its_line_breaks(command, again, monkeypatch):
    words = [
        "--donor",
        "d",
        "--recipient",
        "r",
        "--task",
        "morph",
        "--template",
        r"{input}\n{output}\t",
    ]
    seen = []

    def graft(*_, out, template, **__):
        seen.append(template)
        return nnassay.compare(ROWS, out=out)

    monkeypatch.setattr("nnassay.assays.graft.graft", graft)
    assert command("graft", *words, "--out", "a")[0] == 0
    again("a")
    assert seen == ["{input}\n{output}\t"] * 2


def test_folder_workers_and_the_order_of_flags_leave_no_trace(command):
    Path("t.toml").write_text(ONE_DESIGN)
    study = ["study", "verdicts", "--config", "t.toml"]
    assert command(*study, "--seed", 3, "--size", "smoke", "--out", "a")[0] == 0
    other = ["--workers", 1, "--size=smoke", "--executor", "local", "--seed=3"]
    for out in ("a", "b"):
        assert command(*study, "--out", out, *other)[0] == 0
    assert same("manifest.json", "a", "b") and same("report.html", "a", "b")


def test_a_quick_run_is_made_again_and_shows_the_command_that_made_it(command):
    for name in ("first.csv", "second.csv"):
        ROWS.to_csv(name)
        assert command("compare", name, "--lower-is-better", "--out", "a")[0] == 0
    for page in (Path("a/report.html").read_text(), nnassay.load("a")._repr_html_()):
        assert shown(page).startswith("nnassay compare second.csv --lower-is-better")


def test_a_run_that_the_users_file_makes_is_not_the_commands(command, again):
    Path("own.py").write_text(
        "import torch, nnassay\n"
        "def make():\n"
        "    nnassay.check_gradients(torch.sin, (torch.ones(1),), out='inner')\n"
        "    return torch.sigmoid, (torch.tensor([7.0]),)\n"
    )
    assert command("gradients", "own.py:make", "--dtype", "bfloat16", "--out", "a")[0] == 0
    assert "check_gradients(" in shown(Path("inner/report.html").read_text())
    assert same("findings.json", "a", again("a"))


def test_a_study_with_no_recorded_command_gets_one_from_its_settings(command, again):
    Path("t.toml").write_text(ONE_DESIGN)
    assert command("study", "verdicts", "--config", "t.toml", "--seed", 5, "--out", "a")[0] == 0
    manifest = json.loads(Path("a/manifest.json").read_text())
    del manifest["command"]
    Path("a/manifest.json").write_text(json.dumps(manifest))
    assert command("report", "a")[0] == 0
    assert nnassay.load(again("a")).findings == nnassay.load("a").findings


def compare():
    return nnassay.compare(ROWS, 0.5, lower_is_better=True), {"rows": ROWS}


def calibration():
    gaps = np.random.default_rng(0).random((6, 3))
    rows = pd.DataFrame(gaps, columns=["empirical_gap", "a_gap", "b_gap"])
    rows = rows.assign(depth=1, width=2, init_seed=range(6))
    options = {"interval": "bootstrap", "bootstrap_samples": 100, "baseline": "b_gap"}
    return nnassay.calibration(rows, **options), {"rows": rows}


def gradients():
    given = {"fn": nn.Linear(4, 2), "inputs": (X,)}
    return nnassay.check_gradients(**given, autocast=torch.bfloat16, seed=2), given


def forecast():
    given = {"data": DATA, "model": forecasts.network([4, 5, 2], dtype=torch.float32)}
    settings = {"rate": 0.01, "observed": 4, "steps": 6, "inits": 1, "examples": 20, "seed": 1}
    return nnassay.forecast(**given, **settings), given


def audit_of_rules():
    sizes = {"depth": 1, "width": 4, "epochs": 1, "seeds": 1, "probe": 4, "max_growth": 2}
    return nnassay.audit("dfa-raw", DATA, penalties=0.5, **sizes), {"data": DATA, "test": None}


def audit_of_a_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    given = {"model": model, "data": DATA, "credit": lambda states, _: [-each for each in states]}
    given["earlier"] = nnassay.audit(model, DATA, blocks=["0", "1"])
    return nnassay.audit(**given, blocks=["0", "1"], frozen=0.3, step=7, examples=40), given


def reliance():
    given = {
        "model": planted_memory.WithMemory(0.3, 0.6, 0.9),
        "strata": planted_memory.STRATA,
        "switch": "memory",
        "oracle": planted_memory.oracle,
        "no_injection": planted_memory.votes(0.5),
    }
    return nnassay.reliance(**given, margin=0.25), given


def graft_activations():
    given = {"donor": planted_grafts.donor(), "recipient": planted_grafts.recipient()}
    given |= {"target": planted_grafts.stratum(1), "control": planted_grafts.stratum(0)}
    site = nnassay.Site("2", side="input"), "1"
    return nnassay.graft_activations(**given, site=site, treatments=(), strength=0.5), given


@pytest.mark.parametrize(
    "make",
    [
        *(compare, calibration, gradients, forecast),
        *(audit_of_rules, audit_of_a_model, reliance, graft_activations),
    ],
)
def test_a_call_gives_the_same_findings_and_each_claim_is_explained(make):
    result, given = make()
    names = {f"your_{name}": each for name, each in given.items()}
    exec(shown(result._repr_html_()), names)
    assert names["result"].findings == result.findings
    assert {finding.claim for finding in result.findings} <= set(result._page.claims)


def test_a_grafts_call_is_the_same_run(toy_run, toy_files, tmp_path):
    """A folder refuses any other run, so resuming it shows that the call is the same."""
    names = {f"your_{role}": str(toy_files / role) for role in ("donor", "recipient")}
    names["your_task"] = toy_files / "past.csv"
    shutil.copytree(toy_run, "a")
    exec(shown((toy_run / "report.html").read_text()).removesuffix(")") + "out='a')", names)
    assert names["result"].findings == nnassay.load(toy_run).findings


def test_an_audits_call_knows_every_built_in_rule():
    from nnassay.assays.audit._page import _OUR_RULES

    assert {name.removesuffix("-raw") for name in RULES} == set(_OUR_RULES)
