import re
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/audit.md"


def test_the_examples_run(capsys):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.S):
        exec(example, names)
    assert "supported: scale-stable (model Net)" in capsys.readouterr().out
    assert {finding.where["rule"] for finding in names["result"].findings} == {
        "bp",
        "sign-of-error",
    }
