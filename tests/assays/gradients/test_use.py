"""The API and the command as a user meets them, bad input included."""

import copy
import gc
import json
import random

import pytest
import torch
from gradient_cases import FURTHER, KNOWN, VARIATIONS
from torch import nn

import nnassay

FACTORIES = """
import torch
from beside import SLOPE

def saturating():
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, SLOPE)
    return lambda x: layer(x).sigmoid(), (torch.ones(1),)

def raising():
    raise KeyError("no data")

def shapeless():
    return torch.sin
"""


@pytest.fixture
def factories(tmp_path):
    (tmp_path / "beside.py").write_text("SLOPE = 7")
    (tmp_path / "mine.py").write_text(FACTORIES)
    return tmp_path / "mine.py"


class Stateful(nn.Module):
    def __init__(self, fail_at=None):
        super().__init__()
        self.table, self.norm = nn.Embedding(4, 4, max_norm=0.5), nn.BatchNorm1d(4)
        self.cell, self.frozen = nn.LSTM(4, 4), nn.Linear(4, 1).requires_grad_(False)
        self.calls, self.fail_at = 0, fail_at

    def forward(self, x):
        self.calls += 1
        self.last = self.cell(self.norm(x.mul_(2) + self.table(torch.arange(4))))[0]
        if self.calls == self.fail_at:
            raise KeyboardInterrupt
        return self.frozen(nn.functional.dropout(self.last))


@pytest.mark.parametrize("fail_at", [None, 1, 2, 5])
@pytest.mark.parametrize("closed_over", [False, True])
def test_everything_comes_back_as_it_was(fail_at, closed_over):
    torch.manual_seed(0)
    model, x = Stateful(fail_at), torch.randn(4, 4)
    model.norm.weight.grad = gradient = torch.ones(4)
    before, given, parameters = (
        copy.deepcopy(model.state_dict()),
        x.clone(),
        list(model.parameters()),
    )
    state = torch.get_rng_state()
    try:
        nnassay.check_gradients((lambda x: model(x)) if closed_over else model, (x,))
    except KeyboardInterrupt:
        assert fail_at
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert [each.grad for each in parameters if each.grad is not None] == [gradient]
    assert gradient.eq(1).all() and x.equal(given) and not x.requires_grad
    assert torch.get_rng_state().equal(state) and not hasattr(model, "last")
    assert torch.backends.mkldnn.enabled and model(x).dtype is torch.float32


def test_tensors_are_found_and_named_wherever_they_are():
    layer, scale = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    layer.bias.requires_grad_(False)
    inputs = {"batch": {"x": torch.ones(2), "n": torch.tensor(2)}, "power": 2}
    with torch.no_grad():
        result = nnassay.check_gradients(
            lambda batch, power: (layer(batch["x"]) * scale) ** power, inputs
        )
    names = [finding.where["tensor"] for finding in result.findings]
    assert names == ["inputs['batch']['x']", "weight", "captured[0]"]


@pytest.mark.parametrize(
    ("fn", "inputs", "message"),
    [
        (lambda n: n * 2.0, (torch.arange(3),), "no floating-point tensor to check"),
        (lambda x: x.sum().item(), (torch.ones(3),), "returned a float"),
        (lambda x: x @ x.new_ones(5), (torch.ones(3),), "The function raised RuntimeError"),
        (lambda x: x.exp().add_(1), (torch.ones(3),), "backward pass raised"),
        (nn.LazyLinear(2), (torch.ones(3),), "call it once first"),
        ("sin", (torch.ones(3),), "Give a function or a module"),
    ],
)
def test_bad_input_is_named(fn, inputs, message):
    with pytest.raises(nnassay.InputError, match=message):
        nnassay.check_gradients(fn, inputs)


def test_a_function_that_is_not_repeatable():
    state = random.getstate()
    (finding,) = nnassay.check_gradients(lambda x: x * random.random(), torch.ones(2)).findings
    assert finding.verdict == "inconclusive" and "not repeatable" in finding.reason
    assert random.getstate() == state


def test_an_operation_with_no_float64_form():
    library = torch.library.Library("narrow", "DEF")
    library.define("double(Tensor x) -> Tensor")
    library.impl("double", lambda x: x @ (2 * torch.eye(2)), "CPU")
    torch.library.register_autograd("narrow::double", lambda _, gradient: 2 * gradient, lib=library)
    (finding,) = nnassay.check_gradients(torch.ops.narrow.double, torch.ones(2)).findings
    assert finding.verdict == "inconclusive" and "double cannot be run in float64" in finding.reason


def test_the_assertion_helper():
    nnassay.assert_gradients(torch.sin, (torch.ones(2),))
    with pytest.raises(AssertionError, match=r"(?s)1 of 1 .*expm1.*saturation"):
        nnassay.assert_gradients(torch.expm1, (torch.tensor(-20.0),), allow_inconclusive=True)
    with pytest.raises(AssertionError, match="not differentiable"):
        nnassay.assert_gradients(torch.relu, (torch.zeros(1),))
    nnassay.assert_gradients(torch.relu, (torch.zeros(1),), allow_inconclusive=True)


@pytest.mark.usefixtures("figures")
def test_the_command(command, factories, tmp_path):
    words = "gradients", f"{factories}:saturating", "--require", "gradient-correct", "--out"
    assert command(*words, tmp_path / "wide")[0] == 0
    status, shown, _ = command(*words, tmp_path / "narrow", "--dtype", "bfloat16")
    assert status == 1 and "mine.py:8" in shown and "saturation" in shown
    stored = json.loads((tmp_path / "narrow/findings.json").read_text())["findings"]
    assert [each["reason"] for each in stored] == [
        each.reason for each in nnassay.load(tmp_path / "narrow").findings
    ]
    assert (tmp_path / "narrow/figures/errors.pdf").exists()
    status, _, error = command(*words, tmp_path / "narrow")
    assert status == 2 and "dtype" in error


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("", "does not name a factory"),
        ("c:saturating", "There is no file"),
        (":absent", "It defines saturating, raising, shapeless"),
        (":raising", "raised KeyError: 'no data'"),
        (":shapeless", "must return (fn, inputs)"),
    ],
)
def test_a_bad_factory(command, factories, tmp_path, suffix, message):
    status, _, error = command("gradients", f"{factories}{suffix}", "--out", tmp_path / "run")
    assert status == 2 and message in error and not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["expm1", "detach", "prod", "hook"])
def test_tracing_a_fault_leaves_no_tensor_alive(name):
    def tensors():
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    case = (KNOWN | FURTHER | VARIATIONS)[name]
    nnassay.check_gradients(case.fn, case.inputs)
    gc.collect()
    gc.disable()
    try:
        before = tensors()
        nnassay.check_gradients(case.fn, case.inputs)
        assert tensors() == before
    finally:
        gc.enable()


def test_a_mended_functions_folder_keeps_no_table_of_faults(tmp_path):
    for mended, fn in enumerate((lambda x: x * x.detach(), lambda x: x * x)):
        nnassay.check_gradients(fn, torch.tensor([3.0, 2]), out=tmp_path)
        assert (tmp_path / "tables/faults.csv").exists() != mended
        assert ("x.detach()" in (tmp_path / "report.html").read_text(encoding="utf-8")) != mended
