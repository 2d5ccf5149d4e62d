"""The manual's Python examples run as they are written."""

import re
from pathlib import Path

import tables
import tiny

DOCS = Path(__file__).parents[1] / "docs"


def run_examples(page, **names):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.S)
    for example in examples:
        exec(example, names)
    return names


def test_sites():
    assert "0" in run_examples("sites.md")["seen"]


def test_verdicts():
    rows = tables.two_arms((tables.rate(40, 50), tables.rate(10, 50)), ("item",))
    assert run_examples("verdicts.md", rows=rows)["result"].findings[0].verdict == "supported"


def test_graft(toy, toy_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    artifact, twin = toy_run / "artifacts/1-past-graft.safetensors", tiny.rotated(toy[0])[0]
    run_examples(
        "graft.md", donor=toy, recipient=toy, artifact=artifact, model=twin, tokenizer=toy[1]
    )
    assert "bake -> baked" in capsys.readouterr().out


def test_floating_point(capsys):
    run_examples("study-floating-point.md")
    assert capsys.readouterr().out == "[10.0, 20.0, 30.0] [-1.0, 0.0, 500.0]\n"


def test_gradients(capsys):
    run_examples("gradients.md")
    assert "NaN through a mask" in capsys.readouterr().out
