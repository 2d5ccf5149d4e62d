"""Every assay does its arithmetic on the device and in the dtype that it is asked for.

The device is a GPU, and its tests skip where there is none. To run them on a simulated one:

    SIMULATE_DEVICE=1 pytest tests/test_devices.py
"""

import os
from contextlib import nullcontext
from importlib import import_module
from types import SimpleNamespace

import pandas as pd
import peft
import planted_grafts
import planted_steering
import pytest
import tiny
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import nnassay
from nnassay.studies import STUDIES

if os.environ.get("SIMULATE_DEVICE"):
    from other_device import NAME as DEVICE
    from other_device import simulated
else:
    DEVICE, simulated = "cuda", nullcontext

needs_device = pytest.mark.skipif(
    DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a GPU"
)
FEW = {"max_test": 10, "progress": False}


class Products(TorchDispatchMode):
    """Records where, and in which dtype, matrices are multiplied."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        found = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ in ("mm", "addmm", "bmm"):
            self.seen.add((found.device.type, str(found.dtype).removeprefix("torch.")))
        return found


def graft(at, **where):
    folders = (str(at.toys / name) for name in ("donor", "recipient"))
    narrow = {"donor_layers": 1, "recipient_layers": 1, "strengths": 1, "maps": "procrustes"}
    task = at.toys / "past.csv"
    return nnassay.graft(*folders, task, shots=3, max_select=5, **narrow, **FEW, **where)


def graft_activations(at, **where):
    return nnassay.graft_activations(
        planted_grafts.donor(),
        planted_grafts.recipient(),
        site="1",
        target=planted_grafts.stratum(1, 60),
        control=planted_grafts.stratum(0, 60),
        adapter_steps=2,
        strengths=[1],
        **FEW,
        **where,
    )


def audit_of_rules(at, **where):
    small = {"seeds": 1, "depth": 1, "width": 8, "epochs": 1, "batch_size": 512, "examples": 40}
    return nnassay.audit("dfa", "digits", probe=8, progress=False, **small, **where)


def audit_of_model(at, **where):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)))
    return nnassay.audit(model, planted_grafts.stratum(0, 60), progress=False, **where)


def forecast(at, **where):
    small = {"examples": 20, "widths": [8], "inits": 2, "draws": 2, "observed": 2, "steps": 4}
    return nnassay.forecast("digits", measure=True, progress=False, **small, **where)


def reliance(at, **where):
    return nnassay.reliance(str(at.base), "morph", adapter=at.base / "lora", **FEW, **where)


def steer(at, **where):
    for part in planted_steering.model_and_tokenizer():
        part.save_pretrained(at.tmp / "steered")
    small = {"neutral": planted_steering.NEUTRAL, "neutral_tokens": 16, "max_new_tokens": 4}
    small |= {"layers": 1, "direction": "toward", "max_select": 2}
    return nnassay.steer(str(at.tmp / "steered"), planted_steering.moods(), **small, **FEW, **where)


def experiment(at, **where):
    def halve(trial):
        return {
            nnassay.Site(f"model.layers.{trial.setting['layer']}", positions=-1): lambda h: h / 2
        }

    arms, search = [nnassay.Arm("halved", "treatment", apply=halve)], {"layer": [0, 1]}
    return nnassay.experiment(
        str(at.base), "morph", arms, search=search, max_select=4, **FEW, **where
    )


def gradients(at, **where):
    flags = [f"--{name}={value}" for name, value in where.items()]
    out = at.tmp / where["device"]
    assert at.command("gradients", f"{__file__}:problem", "--out", out, *flags)[0] == 0
    return nnassay.load(out)


def problem():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh()), (torch.randn(3, 4),)


ASSAYS = [graft, graft_activations, audit_of_rules, audit_of_model, forecast, reliance, gradients]
ASSAYS += [steer, experiment]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A language model's folder, with an adapter's inside it."""
    home, model = tmp_path_factory.mktemp("base"), tiny.model("llama")
    model.save_pretrained(home)
    tiny.tokenizer().save_pretrained(home)
    config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(home / "lora")
    return home


@pytest.fixture
def at(toy_files, base, command, tmp_path):
    return SimpleNamespace(toys=toy_files, base=base, command=command, tmp=tmp_path)


def verdicts(result):
    return [(each.claim, each.verdict) for each in result.findings]


@pytest.mark.parametrize("assay", ASSAYS)
@pytest.mark.slow
def test_the_dtype_is_honoured(at, assay):
    with Products() as products:
        assay(at, device="cpu", dtype="bfloat16")
    assert ("cpu", "bfloat16") in products.seen


@needs_device
@pytest.mark.parametrize("assay", ASSAYS)
def test_the_device_is_honoured_and_changes_no_verdict(at, assay):
    if assay is gradients and DEVICE != "cuda":
        pytest.skip("the check reads storages, and a simulated tensor has none")
    with simulated(), Products() as products:
        result = assay(at, device=DEVICE)
    assert (DEVICE, "float32") in products.seen
    assert verdicts(result) == verdicts(assay(at, device="cpu"))


@needs_device
@pytest.mark.parametrize("name", ["graft-lm", "graft-toy", "audit", "forecast", "store"])
def test_a_study_honours_both(name, tmp_path):
    settings = {"device": DEVICE, "dtype": "float64"}
    with simulated(), Products() as products:
        import_module(STUDIES[name]).run("smoke", out=tmp_path, workers=1, settings=settings)
    assert (DEVICE, "float64") in products.seen


def leave_room(monkeypatch, size):
    """So little memory that `device_map` leaves a part of a tiny model on disk."""
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=size))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.mark.slow
def test_an_offloaded_model_gives_the_same_rows_and_hashes(at, monkeypatch):
    leave_room(monkeypatch, 820_000)
    offloaded = []

    def watch(module, inputs):
        offloaded.extend(each.is_meta for each in module.parameters(recurse=False))

    with nn.modules.module.register_module_forward_pre_hook(watch):
        spread = graft(at, device="auto")
    whole = graft(at, device="cpu")
    assert any(offloaded)
    assert spread._manifest.hashes == whole._manifest.hashes
    found, expected = (each.evidence.drop(columns="note") for each in (spread, whole))
    pd.testing.assert_frame_equal(found, expected, atol=1e-3)


def test_an_adapter_goes_on_a_model_that_fits_and_on_no_offloaded_one(at, monkeypatch):
    assert verdicts(reliance(at, device="auto"))
    leave_room(monkeypatch, 200_000)
    with pytest.raises(nnassay.InputError, match="cannot be put on offloaded weights"):
        reliance(at, device="auto")


def test_auto_is_only_for_language_models(at):
    with pytest.raises(nnassay.InputError, match="auto spreads a language model"):
        forecast(at, device="auto")
