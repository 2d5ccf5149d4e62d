"""Users' names stay text in every assay's report, figures, LaTeX and CSV."""

import csv
import html
import shutil
import subprocess
from collections import OrderedDict
from pathlib import Path

import forecasts
import numpy as np
import pandas as pd
import planted_grafts
import pytest
import tables
import torch
from matplotlib.figure import Figure
from matplotlib.text import Text
from torch import nn

import nnassay

NAMES = ["=<script>", r"_$\input^$"]


def compare(folder):
    arms = zip(NAMES, ("treatment", "baseline"), ([3, 4, 6], [0, 1, 1]), strict=True)
    labels = {"stratum": NAMES[0], "metric": NAMES[1]}
    return nnassay.compare(tables.table(*(tables.arm(*arm, **labels) for arm in arms)))


def calibration(folder):
    gaps = np.random.default_rng(0).random((4, 3))
    rows = pd.DataFrame(gaps, columns=[f"{name}_gap" for name in ("empirical", *NAMES)])
    return nnassay.calibration(rows.assign(depth=1, width=2, init_seed=range(4)))


def gradients(folder):
    model = nn.Sequential(OrderedDict((name, nn.Linear(2, 2)) for name in NAMES))
    return nnassay.check_gradients(model, (torch.ones(1, 2),), progress=False)


def audit(folder):
    class Exact(nnassay.Rule):
        def credit(self, step):
            return step.backprop()

    data = forecasts.gaussian(60, 4, 1, torch.float32)[0], torch.arange(60) % 2
    sizes = {"depth": 1, "width": 4, "epochs": 1, "seeds": 1, "draws": 19}
    return nnassay.audit([Exact(name=name) for name in NAMES], data, progress=False, **sizes)


def audit_of_a_model(folder):
    layers = zip([*NAMES, "head"], (nn.Linear(4, n) for n in (4, 4, 2)), strict=True)
    model = nn.Sequential(OrderedDict(layers))
    data = forecasts.gaussian(60, 4, 1, torch.float32)[0], torch.arange(60) % 2
    given = {"blocks": NAMES, "credit": lambda states, _: states, "frozen": 0.3, "progress": False}
    return nnassay.audit(model, data, step=2, earlier=nnassay.audit(model, data, **given), **given)


def reliance(folder):
    def metric(model, batch):
        return (model(batch)[:, 0] != 0).float(), (NAMES * 2)[: len(batch)]

    strata = dict.fromkeys(NAMES, torch.ones(4, 2))
    return nnassay.reliance(nn.Sequential(nn.Linear(2, 2)), strata, metric, "0", progress=False)


def graft_activations(folder):
    models = [
        nn.Sequential(OrderedDict(zip(["first", name, "third", "head"], model, strict=True)))
        for name, model in zip(NAMES, (planted_grafts.donor(), planted_grafts.recipient()))  # noqa: B905
    ]
    return planted_grafts.graft(*models, site=tuple(NAMES))


def graft(folder):
    """A toy model's words are fixed, so the names go into a stored run's answers and replies."""
    shutil.unpack_archive(Path(__file__).parents[1] / "runs/format-1-graft.tar.xz", folder)
    for path in folder.glob("evidence/*-test-*"):
        rows = pd.read_parquet(path, dtype_backend="pyarrow")
        rows["said"] = rows["said"].where(rows["said"].isna(), NAMES[0])
        rows["expected"] = rows["expected"].where(rows["expected"].isna(), NAMES[1])
        rows.to_parquet(path)
    return nnassay.load(folder)


@pytest.fixture
def labels(monkeypatch):
    """Every text of every figure, taken in place of rendering it."""
    found = []
    monkeypatch.setattr(
        Figure, "savefig", lambda canvas, *_, **__: found.extend(canvas.findobj(Text))
    )
    return found


@pytest.mark.parametrize(
    "make",
    [compare, calibration, gradients, audit, audit_of_a_model, reliance, graft_activations, graft],
)
def test_names_stay_text(make, labels, tmp_path, figures):
    folder = make(tmp_path / "given").save(tmp_path / "run")
    page = (folder / "report.html").read_text()
    assert "<script" not in page and all(html.escape(name) in page for name in NAMES)
    for path in folder.glob("tables/*.csv"):
        cells = [cell for row in csv.reader(path.read_text().splitlines()) for cell in row]
        assert not any(cell.startswith("=") for cell in cells), path.name
    latex = "\n".join(path.read_text() for path in folder.glob("tables/*.tex"))
    assert r"\input" not in latex and "<" not in latex
    assert not any(text.get_parse_math() for text in labels if "$" in text.get_text())
    if make in (compare, calibration, audit, reliance):
        drawn = "".join(text.get_text() for text in labels).replace("\n", "")
        assert all(name in drawn for name in NAMES)
    if shutil.which("pdflatex") and subprocess.call(["kpsewhich", "booktabs.sty"]) == 0:
        start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
        (tmp_path / "all.tex").write_text(start + latex + r"\end{document}")
        words = ["pdflatex", "-halt-on-error", "-draftmode", "all.tex"]
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, errors="replace")
        assert done.returncode == 0, done.stdout


@pytest.mark.usefixtures("figures")
def test_a_legend_keeps_a_label_that_starts_with_an_underscore(labels):
    from nnassay import report
    from nnassay.report._drawing import draw

    rows = pd.DataFrame({"label": NAMES, "group": "g", "x": 1, "estimate": 1, "low": 0, "high": 1})
    for panel in (report.Bars("", rows, "y"), report.Curves("", rows, ("x", "y"))):
        draw(report.Figure("f", "", [panel]), ["png"])
        (legend,) = labels[-1].figure.legends
        assert [text.get_text() for text in legend.get_texts()] == NAMES


def test_a_header_is_no_formula():
    from nnassay.report import Table, _tables

    assert _tables.csv(Table("t", "", pd.DataFrame({"=1+1": [-1]}))) == "'=1+1\n-1\n"
