import pytest

from nnassay.runs import Result


@pytest.mark.slow
def test_the_smoke_study_covers_every_rule_penalty_and_network(command, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(Result, "_write_report", lambda self, _: drawn.append(self))
    assert command("study", "audit", "--size", "smoke", "--out", tmp_path)[0] == 0
    cases = [f.where for f in drawn[0].findings if f.claim == "depth-useful"]
    assert len({where["rule"] for where in cases}) == 7
    assert {where.get("penalty") for where in cases} == {None, "0.0001", "0.01"}
    assert "invalid" not in {finding.verdict for finding in drawn[0].findings}
    figures = {figure.name: len(figure.panels) for figure in drawn[0]._page.figures}
    assert figures["audit-mlp"] == figures["audit-vit"] == figures["audit-resnet"] == 4
    assert figures["penalty-mlp"] == figures["layers-mlp"] == 3


@pytest.mark.parametrize(
    ("size", "line", "message"),
    [("full", "", 'data = "FOLDER"'), ("smoke", 'architecture = "vit"', "all three")],
)
def test_a_study_that_cannot_run_says_why(command, tmp_path, size, line, message):
    (tmp_path / "own.toml").write_text(line)
    words = ["--size", size, "--config", tmp_path / "own.toml", "--out", tmp_path / "run"]
    status, _, error = command("study", "audit", *words)
    assert status == 2 and message in error
