"""The audit of rules: the trainer against a plain loop, resuming, divergence and the command."""

import copy
import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

import nnassay
from nnassay._seeds import derive_seed
from nnassay.data import data_set_of
from nnassay.training import RULES, Batches, Recipe, Training
from nnassay.training._batches import cropped_and_flipped

EXAMPLE = Path(__file__).parents[3] / "examples/new_rule.py"
TINY = {"seeds": 1, "depth": 1, "width": 8, "epochs": 3, "batch_size": 16, "probe": 4}
X = torch.randn(60, 2, 4, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0, 0, 0] > 0).long()


def audit(rules, data=(X, Y), **options):
    return nnassay.audit(rules, data, progress=False, **TINY | options)


def training(rule, frozen=False, architecture="mlp", batch_size=16):
    recipe = Recipe(architecture, depth=1, width=8, epochs=3, rate=1e-2, weight_decay=0.01)
    batches = Batches(data_set_of((X.numpy(), Y.numpy())).with_test(), batch_size, "cpu", "float64")
    return Training(RULES[rule](), batches, recipe, seed=5, frozen=frozen), batches


def test_training_by_bp_is_the_usual_loop():
    ours, batches = training("bp")
    plain = copy.deepcopy(ours.network)
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-2, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3 * batches.steps_an_epoch)
    for epoch in range(3):
        ours.epoch(epoch)
        for x, y in batches.epoch(derive_seed(5, "batches", epoch)):
            optimizer.zero_grad()
            F.cross_entropy(plain(x), y).backward()
            optimizer.step()
            schedule.step()
    torch.testing.assert_close(ours.network.state_dict(), plain.state_dict())


@pytest.mark.parametrize("architecture", ["mlp", "vit", "resnet"])
@pytest.mark.parametrize("rule", [name for name in RULES if not name.endswith("-raw")])
def test_a_frozen_baseline_starts_alike_and_trains_all_but_its_blocks(rule, architecture):
    first = training("bp", architecture=architecture)[0].network
    for frozen in (False, True):
        own = training(rule, frozen, architecture=architecture, batch_size=64)[0]
        torch.testing.assert_close(own.network.state_dict(), first.state_dict())
        own.epoch(2)
        moved = [
            not torch.equal(*(nn.utils.parameters_to_vector(each.parameters()) for each in pair))
            for pair in zip(own.network, first, strict=True)
        ]
        assert moved == [True, not frozen, True]


@settings(max_examples=15)
@given(st.integers(2, 12), st.integers(2, 12), st.integers(1, 3), st.integers(0, 99))
def test_each_crop_is_a_window_of_its_own_padded_image(height, width, channels, seed):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randint(1, 256, (4, channels, height, width), generator=generator).byte()
    rim = -(-min(height, width) // 8)
    for at, crop in enumerate(cropped_and_flipped(images, generator)):
        padded, shifts = F.pad(images[at], (rim,) * 4), range(2 * rim + 1)
        windows = [padded[:, y : y + height, x : x + width] for y in shifts for x in shifts]
        assert any(torch.equal(crop.flip(-1) if at < 2 else crop, each) for each in windows)


def test_an_epoch_holds_each_example_once_and_standardized():
    x = np.stack([np.arange(50.0) + 1e9, np.full(50, 7.0)], axis=1)
    data = data_set_of((x, np.arange(50) % 2), (x, np.arange(50) % 2))
    batches = Batches(data, 16, "cpu", "float32")
    seen = torch.cat([inputs for inputs, _ in batches.epoch(0)])
    expected = (np.arange(50) - 24.5) / np.arange(50).std()
    assert seen[:, 0].sort().values.tolist() == pytest.approx(expected, abs=1e-6)
    assert not seen[:, 1].any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_stopped_run_loses_one_epoch_at_most(tmp_path, monkeypatch, dtype):
    options = {"augment": True, "dtype": dtype}
    unbroken, trained, epoch = audit("credit-bridge", **options), [], Training.epoch

    def stopping(self, number, penalty):
        if self.rule.name == "credit-bridge" and self._batches.steps_an_epoch > 1:
            trained.append(number)
            if trained == [0, 1, 2]:
                raise KeyboardInterrupt
        return epoch(self, number, penalty)

    monkeypatch.setattr(Training, "epoch", stopping)
    with pytest.raises(KeyboardInterrupt):
        audit("credit-bridge", out=tmp_path, **options)
    resumed = audit("credit-bridge", out=tmp_path, **options)
    assert trained == [0, 1, 2, 2, 0, 1, 2]
    pd.testing.assert_frame_equal(resumed.evidence, unbroken.evidence, check_exact=True)


def test_a_rule_gives_the_same_rows_in_any_company_and_leaves_the_generator_alone():
    before = torch.get_rng_state()
    loader = DataLoader(TensorDataset(X, Y), batch_size=9)
    rows = [
        result.evidence.query("subject == 'dfa'").reset_index(drop=True)
        for result in (audit("dfa"), audit(["fa", "DFA"], loader, penalties=[0.1, 0]))
    ]
    pd.testing.assert_frame_equal(*rows, check_exact=True)
    assert torch.equal(before, torch.get_rng_state())


class Exploding(nnassay.Rule):
    def credit(self, step):
        return [g / (step.progress < 0.4) for g in step.backprop()]


def test_divergence_is_a_finding(tmp_path):
    found = [f for f in audit(Exploding, out=tmp_path).findings if f.where["rule"] == "exploding"]
    assert found[0].verdict == "refuted" and "seed 0 was not finite in epoch 2" in found[0].reason
    assert all(f.verdict == "invalid" and "diverged" in f.reason for f in found[1:])


def test_the_users_network_is_trained_and_an_edited_rule_is_not_resumed(tmp_path):
    def network():
        blocks = nn.Sequential(nn.Linear(32, 6), nn.Tanh()), nn.Linear(6, 4)
        return nn.Sequential(nn.Flatten(), *blocks, nn.Linear(4, 2))

    class Mine(nnassay.Rule):
        def credit(self, step):
            return [2 * g for g in step.backprop()]

    result = audit(Mine(), architecture=network, test=(X[:9], Y[:9]), out=tmp_path)
    assert [f.verdict for f in result.findings if f.claim == "credit-aligned"] == ["supported"] * 3
    assert audit(Mine(), architecture=network, test=(X[:9], Y[:9]), out=tmp_path).findings
    Mine.credit = lambda self, step: [3 * g for g in step.backprop()]
    with pytest.raises(nnassay.InputError, match="the rule mine changed"):
        audit(Mine(), architecture=network, test=(X[:9], Y[:9]), out=tmp_path)
    with pytest.raises(nnassay.InputError, match="penalty needs blocks that keep"):
        audit("dfa", architecture=network, penalties=0.1)


class Forgetful(nnassay.Rule):
    def credit(self, step):
        self.traces = [state.mean(dim=0) for state in step.states]
        return step.backprop()


class Lazy(nnassay.Rule):
    def credit(self, step):
        if not hasattr(self, "matrix"):
            self.matrix = torch.randn(2, 8)
        return [step.error @ self.matrix] * 2


class Prepared(Lazy):
    def prepare(self, step):
        self.matrix = torch.randn(2, 8)


def test_a_matrix_made_on_the_first_call_is_the_one_that_is_measured():
    rows = audit([Lazy, Prepared]).evidence.query("metric == 'cosine'")
    assert rows.query("arm == 'lazy'")["value"].tolist() == (
        rows.query("arm == 'prepared'")["value"].tolist()
    )


class Broken(nnassay.Rule):
    def credit(self, step):
        return step.no_such_thing


class Unset(nnassay.Rule):
    def __init__(self):
        pass


class NothingToLearn(Prepared):
    def loss(self, step):
        return step.losses.mean()


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        ("dfx", {}, "no rule 'dfx'. Use bp, fa, dfa"),
        (Broken, {}, "rule broken raised AttributeError"),
        (nnassay.Rule, {}, "has no credit"),
        (Unset, {}, r"Call super\(\).__init__"),
        (Broken(name=5), {}, "has the name 5"),
        ([nn.Identity()], {}, "no rule of the type Identity"),
        (NothingToLearn, {}, "no parameters to descend it"),
        ([Broken(name="DFA"), "dfa"], {}, "Two rules have a name like"),
        ("dfa", {"data": (X.flatten(1), Y), "augment": True}, r"Give images as \(channels"),
        ("dfa", {"data": (torch.randn(60, 8, 8, 3), Y), "architecture": "vit"}, "Give images as"),
        (Forgetful, {}, "changes `traces` as it trains"),
        ("dfa", {"architecture": nn.Sequential()}, "Give a function that builds it"),
        ("dfa", {"width": 8192, "depth": 5}, "smaller network"),
        ("dfa", {"data": (X, 2 * Y)}, "no example of class 1"),
        ("dfa", {"data": (X, Y), "test": (X, Y + 1)}, "has the label 2"),
        ("dfa", {"blocks": ["0"]}, "`blocks` is for the audit of a trained model"),
        (["dfa", ("fa", {"width": 4})], {}, "differ in more than their penalties"),
        (("dfa", {"seeds": 2}), {}, "cannot have its own 'seeds'"),
        ("dfa", {"architecture": "cnn"}, "architecture cannot be 'cnn'"),
        ("dfa", {"architecture": nn.Identity}, r"Return nn.Sequential\(stem"),
        ("dfa", {"dtype": "float16"}, "use bfloat16"),
        ("dfa", {"penalties": -1}, "penalties cannot be -1"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(tmp_path, rule, options, message):
    with pytest.raises(nnassay.InputError, match=message):
        audit(rule, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("figures")
@pytest.mark.slow
def test_the_command_audits_a_rule_from_a_file(command, tmp_path):
    rules = ["--rule", "bp", "--rule", f"{EXAMPLE}:TargetProjection"]
    sizes = ["--depth", 2, "--width", 32, "--epochs", 2, "--seeds", 2, "--rate", 0.03]
    words = ["audit", "--data", "digits", *rules, *sizes, "--out", tmp_path]
    assert command(*words, "--require", "depth-useful")[0] == 1
    found = json.loads((tmp_path / "findings.json").read_text())["findings"]
    assert {each["where"]["rule"] for each in found} == {"bp", "target-projection"}
    of_bp = {each["claim"]: each["verdict"] for each in found if each["where"] == {"rule": "bp"}}
    assert of_bp["scale-stable"] == of_bp["reference-valid"] == "supported"
    assert {path.stem for path in tmp_path.glob("figures/*.pdf")} == {"audit", "layers", "history"}
    assert "seeds was 2 and is now 3" in command(*words, "--seeds", 3)[2]


def test_a_file_with_two_rules_runs_once(command, tmp_path):
    file = tmp_path / "rules.py"
    file.write_text("print('ran')\nclass First: pass\nclass Second: pass\n")
    rules = ["--rule", f"{file}:First", "--rule", f"{file}:Second"]
    status, printed, error = command("audit", "--data", "digits", *rules, "--out", tmp_path / "run")
    assert (status, printed) == (2, "ran\n") and "of the type First" in error


@pytest.mark.slow
def test_the_example_is_short_and_runs(capsys):
    assert len(EXAMPLE.read_text().splitlines()) < 30
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "depth-useful (rule target-projection)" in capsys.readouterr().out


def test_a_folder_is_not_resumed_after_a_closure_changed(tmp_path):
    knobs = {"late": 1, "helper": 1, "gain": 1}

    class Mine(nnassay.Rule):
        def prepare(self, step):
            self.scale = nn.Parameter(torch.ones(()))

        def credit(self, step):
            return [g * (knobs["late"] if step.progress > 0.6 else 1) for g in step.backprop()]

        def loss(self, step):
            return (self.scale + knobs["helper"]).square()

    class Gain(nn.Linear):
        def forward(self, state):
            return knobs["gain"] * super().forward(state)

    def network():
        return nn.Sequential(nn.Flatten(), Gain(32, 4), nn.Linear(4, 2))

    def again():
        return audit(Mine(), architecture=network, epochs=1, out=tmp_path).findings

    first = again()
    for knob, name in (("late", "rule mine"), ("helper", "rule mine"), ("gain", "architecture")):
        knobs[knob] = 2
        with pytest.raises(nnassay.InputError, match=f"behaviour of {name} changed"):
            again()
        knobs[knob] = 1
    assert again() == first


def test_a_change_that_shows_only_after_training_or_only_in_a_gradient_is_met(tmp_path):
    knobs = {"most": 100, "slope": 1}

    class Clipped(nnassay.Rule):
        def credit(self, step):
            # The blocks' weights start below 0.06.
            size = step.blocks[0].weight.detach().abs().max().clamp(max=knobs["most"])
            return [size * each for each in step.backprop()]

    class Surrogate(nn.Linear):
        def forward(self, x):
            weight = self.weight + (knobs["slope"] - 1) * (self.weight - self.weight.detach())
            return F.linear(x.flatten(1), weight)

    def network():
        block = nn.Linear(4, 4)
        nn.init.uniform_(block.weight, -0.05, 0.05)
        return nn.Sequential(Surrogate(32, 4), block, nn.Linear(4, 2))

    def again():
        return audit(Clipped(), architecture=network, rate=0.1, out=tmp_path).findings

    first = again()
    for knob, value, name in (("most", 0.06, "rule clipped"), ("slope", 2, "architecture")):
        kept, knobs[knob] = knobs[knob], value
        with pytest.raises(nnassay.InputError, match=f"behaviour of {name} changed"):
            again()
        knobs[knob] = kept
    assert again() == first


def test_a_rule_that_fails_late_in_training_is_named():
    class Late(nnassay.Rule):
        def credit(self, step):
            return step.missing if 0.4 < step.progress < 0.5 else step.backprop()

    with pytest.raises(nnassay.InputError, match=r"late or its network raised .* in epoch 2"):
        audit(Late)


def test_nan_logits_on_one_test_example_are_a_finding_wherever_it_lies():
    class Breaks(nn.Linear):
        def forward(self, state):
            return super().forward(state).where(state[:, :1] < 50, torch.nan)

    def network():
        return nn.Sequential(nn.Flatten(), nn.Identity(), Breaks(32, 2))

    test = X.clone()
    test[7] = 1000
    found = audit("bp", test=(test, Y), architecture=network, examples=4, epochs=1).findings
    assert found[0].verdict == "refuted" and "test example 7" in found[0].reason
    assert {each.verdict for each in found[1:]} == {"invalid"}


def test_a_baseline_that_diverged_is_not_an_easy_one_to_beat(monkeypatch):
    def epoch_that_stops_the_baseline(self, number, penalty):
        learns = next(self.network[1].parameters()).requires_grad
        return epoch(self, number, penalty) if learns else float("inf")

    epoch = Training.epoch
    monkeypatch.setattr(Training, "epoch", epoch_that_stops_the_baseline)
    assert audit("bp").findings[-1].verdict == "invalid"


def test_a_rule_may_have_its_own_network_and_the_page_repeats_the_call():
    rules = [("dfa", {"penalties": 0.1}), ("fa", {"architecture": "vit", "width": 4})]
    result = audit(rules, epochs=1)
    assert [tuple(f.where.values()) for f in result.findings if f.claim == "depth-useful"] == [
        ("bp", "mlp"),
        ("dfa", "0.1", "mlp"),
        ("bp", "vit"),
        ("fa", "vit"),
    ]
    names = {"your_data": (X, Y), "your_test": None}
    exec(result._page.rerun.code, names)
    assert names["result"].findings == result.findings


def test_a_device_without_float64_is_sent_none(monkeypatch):
    class NoDoubles(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            found = op(*args, **(kwargs or {}))
            assert not (getattr(found, "is_meta", False) and found.dtype == torch.float64), op
            return found

    data = data_set_of((X.double().numpy(), Y.numpy())).with_test()
    with pytest.raises(nnassay.InputError, match="has no float64"):
        Batches(data, 16, "mps", "float64")
    monkeypatch.setattr("nnassay.training._batches.float64_device", lambda _: "cpu")
    with NoDoubles():
        batches = Batches(data, 16, "meta", "float32", augment=True)
        for inputs, labels in (next(batches.epoch(0)), batches.test(torch.arange(3))):
            assert inputs.is_meta and labels.is_meta and inputs.dtype == torch.float32
