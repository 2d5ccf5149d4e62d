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
