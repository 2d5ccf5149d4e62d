"""The manual's examples, and the example program, run as they are written."""

import re
import runpy
from collections import OrderedDict
from pathlib import Path

import planted_grafts as planted
from torch import nn

ROOT = Path(__file__).parents[4]


def named(model):
    parts = {"embedding": model[0], "blocks": nn.Sequential(model[1]), "head": model[3]}
    return nn.Sequential(OrderedDict(parts))


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"donor": named(planted.donor()), "recipient": named(planted.recipient())}
    for channel, stratum in enumerate(("control", "target")):
        names[f"{stratum}_inputs"], names[f"{stratum}_labels"] = planted.stratum(channel, 120)
    page = (ROOT / "docs/graft-activations.md").read_text(encoding="utf-8")
    for example in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(example, names)
    assert names["logits"].argmax(-1).equal(names["target_labels"])
    assert planted.verdict(names["result"], "rescues") == "supported"


def test_the_image_example():
    path = ROOT / "examples/graft_images.py"
    assert len(path.read_text(encoding="utf-8").splitlines()) < 40
    result = runpy.run_path(str(path))["result"]
    target = planted.levels(result)
    assert target["recipient"] == 0 and min(target["donor"], target["adapter-labels"]) > 0.8
    assert planted.verdict(result, "transfers") == "refuted"
