"""Any form of function, input and output; what comes back; the command; bad input."""

import copy
import gc
import json
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nnassay

PASSES, DIFFERS = ["supported", "supported"], ["refuted", "inconclusive"]
X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))


def verdicts(*pair):
    return [each.verdict for each in nnassay.check_match(*pair).findings]


def reason(*pair):
    return nnassay.check_match(*pair).findings[0].reason


@dataclass
class Parts:
    values: object
    rest: object = None


def nested(scale):
    def run(x):
        inner = Parts([x.cos().numpy(), (x * scale).norm().item()], object())
        return {"a": (x.sin(), x.argmax(1), None), "b": inner, "c": "text", "d": torch.fft.fft(x)}

    return run


def test_nested_outputs_are_matched_by_path_and_the_wrong_one_is_named():
    result = nnassay.check_match(nested(2), lambda x: dict(reversed(nested(2)(x).items())), X)
    assert [each.verdict for each in result.findings] == PASSES
    assert "output['b']['rest'] (a object)" in result.notes[0]
    assert "in output['b']['values'][1], they are 0.0005 apart" in reason(
        nested(2), nested(2.001), X
    )
    assert verdicts(lambda x: {"y": x + 1, "z": -x}, lambda x: (x + 1, -x), {"x": X}) == PASSES
    assert verdicts(lambda x: x.argmax(1), lambda x: x.argmin(1), X) == DIFFERS
    assert "[8, 16] in the reference, and [16, 8]" in reason(torch.sin, torch.t, X)


def test_gradients_by_any_route():
    def by_autograd(fn):
        return lambda x: torch.autograd.grad(fn(x).sum(), x)[0]

    x = X.bfloat16().requires_grad_()
    assert verdicts(by_autograd(torch.sin), torch.cos, x) == PASSES
    assert verdicts(torch.func.grad(lambda x: x.sin().sum()), torch.cos, x) == PASSES
    assert verdicts(by_autograd(F.gelu), by_autograd(nn.GELU("tanh")), x) == DIFFERS
    assert x.grad is None


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.BatchNorm1d(16), nn.Linear(16, 4)
        self.steps, self.history = 0, []

    def forward(self, x):
        self.steps += 1
        self.history.append(x)
        return F.dropout(self.layer(self.norm(x.mul_(self.steps + len(self.history)))))


@pytest.mark.parametrize("scale", [1, 1.5])
def test_everything_comes_back_as_it_was(scale):
    model, x = Counting(), X.clone()
    other, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    model.layer.weight.grad = kept = torch.ones(4, 16)
    total, mean, array = torch.zeros(()), torch.zeros(16), np.zeros(4, np.float32)
    own, free = torch.Generator().manual_seed(1), torch.ones(4, requires_grad=True)
    shared = torch.from_numpy(array)

    def side(net, scale):
        def run(x):
            F.batch_norm(x, mean, torch.ones(16), training=True)
            y = net(x) * free + total.add_(1) + torch.rand(4, generator=own) + shared
            array[0] += 1
            y.sum().backward()
            return y.sum() * scale + random.random() + np.random.rand()

        return run

    states = torch.get_rng_state(), own.get_state(), random.getstate(), np.random.get_state()[1]
    assert verdicts(side(model, 1), side(other, scale), x) == (PASSES if scale == 1 else DIFFERS)
    for net in (model, other):
        torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
        assert (net.steps, net.history, net.layer.bias.grad) == (0, [], None) and net.training
    assert model.layer.weight.grad is kept and kept.eq(1).all() and free.grad is None
    assert x.equal(X) and not (total.any() or mean.any() or array.any())
    assert torch.get_rng_state().equal(states[0]) and own.get_state().equal(states[1])
    assert random.getstate() == states[2] and (np.random.get_state()[1] == states[3]).all()


def test_inputs_keep_their_strides_and_a_cache_among_them_is_not_changed():
    def assumes_contiguous(x, cache):
        cache.values = torch.cat([cache.values, x])
        return x.as_strided(x.shape, (8, 1)) * len(cache.values)

    cache = Parts(X[:1, :8])
    assert verdicts(lambda x, _: 9 * x, assumes_contiguous, (X[:, :8], cache)) == DIFFERS
    assert verdicts(lambda x, _: 9 * x, assumes_contiguous, (X[:, :8].clone(), cache)) == PASSES
    assert len(cache.values) == 1


def test_a_kernel_that_writes_into_a_tensor_behind_its_back():
    def in_place(shift):
        def run(x):
            y = 2 * x
            np.exp(y.numpy() + np.float32(shift), out=y.numpy())
            return y + 1

        return run

    assert verdicts(lambda x: (2 * x).exp() + 1, in_place(0), X) == PASSES
    assert verdicts(lambda x: (2 * x).exp() + 1, in_place(1e-4), X) == DIFFERS


def miscompiling(graph, _):
    for node in graph.graph.nodes:
        if node.target is F.gelu:
            node.kwargs = {"approximate": "tanh"}
    graph.recompile()
    return graph.forward


def test_compiled_code_is_what_is_checked_and_is_never_called_exact():
    def fn(x):
        return F.gelu(x @ x.T / 4)

    for dtype in (torch.float32, torch.bfloat16):
        result = nnassay.check_match(fn, torch.compile(fn, backend="eager"), X.to(dtype))
        assert [each.verdict for each in result.findings] == PASSES
        assert "up to" in result.findings[0].reason and "exactly" not in str(result)
        torch.compiler.reset()
        assert verdicts(fn, torch.compile(fn, backend=miscompiling), X.to(dtype)) == DIFFERS
        torch.compiler.reset()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_inference_mode_torchscript_and_a_fast_path():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    fast = torch.inference_mode()(copy.deepcopy(layer).eval())
    assert verdicts(layer, fast, X[None]) == PASSES
    net = nn.Sequential(nn.Linear(16, 8), nn.GELU(), nn.Linear(8, 8)).bfloat16()
    assert "exactly" in reason(net, torch.inference_mode()(net), X.bfloat16())
    assert verdicts(net, torch.jit.script(net), X.bfloat16()) == PASSES
    with torch.inference_mode():
        assert verdicts(nn.GELU(), nn.GELU("tanh"), X.bfloat16()) == DIFFERS


def test_a_side_that_cannot_be_watched_is_judged_by_its_outputs():
    def shy(shift):
        def run(x):
            assert not torch._C._len_torch_dispatch_stack()
            return (x + shift).sin()

        return run

    result = nnassay.check_match(torch.sin, shy(0), X)
    assert [each.verdict for each in result.findings] == PASSES
    assert "Only the outputs of the candidate are seen" in result.notes[0]
    assert verdicts(torch.sin, shy(1e-3), X) == DIFFERS


@pytest.mark.parametrize(
    ("reference", "candidate", "why"),
    [
        (F.dropout, lambda x: F.dropout(x.T.contiguous()).T, "different random"),
        (torch.sin, lambda x: x.sin() + 1e-3 * np.random.default_rng().random(), "does not repeat"),
        (lambda x: (-1 - x * x).log(), lambda x: (-2 - x * x).log(), "NaN throughout"),
        (lambda x: (8, (x - 9).log()), lambda x: (8, (x - 9).sqrt()), "number in output[1],"),
        (lambda x: (0 * x).log(), lambda x: -1 / (0 * x).abs(), "finite number in output,"),
    ],
)
def test_what_cannot_be_settled_is_inconclusive_and_says_why(reference, candidate, why):
    findings = nnassay.check_match(reference, candidate, X).findings
    assert {each.verdict for each in findings} == {"inconclusive"} and why in findings[0].reason


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        ("sin", "The candidate is a str"),
        (lambda x: x @ x, "The candidate raised RuntimeError"),
        (lambda x: None, "no numbers in it"),
        (lambda x: (x, x), "returns 1 tensor and the candidate 2"),
        (lambda x: x.to("meta"), "output is on the meta device"),
        (nn.LazyLinear(2), "call it once first"),
    ],
)
def test_bad_input_is_named(candidate, message):
    with pytest.raises(nnassay.InputError, match=message):
        nnassay.check_match(torch.sin, candidate, X)


def test_the_assertion_helper():
    nnassay.assert_match(torch.sigmoid, lambda x: 1 / (1 + (-x).exp()), X.bfloat16())
    with pytest.raises(AssertionError, match=r"(?s)refuted: same-maths.*gelu"):
        nnassay.assert_match(nn.GELU(), nn.GELU("tanh"), X.bfloat16())
    with pytest.raises(AssertionError, match="refuted: as-accurate"):
        nnassay.assert_match(torch.sin, lambda x: x.half().float().sin(), X)
    with pytest.raises(nnassay.InputError, match="no setting 'atol'"):
        nnassay.assert_match(torch.sin, torch.sin, X, atol=1)


def test_an_output_that_is_not_compared_is_named():
    def side(x):
        return 2 * x, torch.distributions.Normal(x, 1.0)

    assert "leaves out output[1] (a Normal)" in reason(side, side, X)
    with pytest.warns(UserWarning, match=r"Not compared.*output\[1\]") as caught:
        nnassay.assert_match(side, side, X)
    assert caught[0].filename == __file__


def test_outputs_in_rare_dtypes():
    def float8(scale):
        return lambda x: (scale * x).to(torch.float8_e4m3fn)

    assert verdicts(float8(1), float8(1), X) == PASSES
    assert verdicts(float8(1), float8(2), X) == DIFFERS
    assert verdicts(torch.clone, lambda x: x.numpy().astype(np.longdouble), X) == PASSES
    ids = torch.arange(50)
    assert verdicts(torch.clone, lambda x: x.numpy().astype(np.uint32), ids) == PASSES


@pytest.mark.parametrize("steps_before", [0, 1])
def test_optimizers_and_schedulers_come_back(steps_before):
    layer = nn.Linear(16, 4)
    held = [torch.optim.Adam([each]) for each in layer.parameters()]
    scheduler = torch.optim.lr_scheduler.ExponentialLR(held[0], 0.5)

    def step(x):
        layer.zero_grad()
        layer(x).square().sum().backward()
        for each in held:
            each.step()
        scheduler.step()
        return layer.weight

    def state():
        rate = held[0].param_groups[0]["lr"]
        return [x.state_dict()["state"] for x in held], rate, scheduler.last_epoch, layer.bias.data

    for _ in range(steps_before):
        step(X)
    before = copy.deepcopy(state())
    assert verdicts(step, step, X) == PASSES
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_a_check_leaves_no_tensor_alive():
    def tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    layer = nn.Linear(16, 4)
    before = tensors()
    nnassay.check_match(layer, lambda x: 2 * layer(x), X)
    assert tensors() == before


FACTORIES = """
import torch

def typed(dtype):
    return torch.nn.GELU(), lambda x: torch.nn.functional.gelu(x, approximate="tanh"), (
        torch.randn(50, dtype=dtype),
    )

def plain():
    layer = torch.nn.Linear(8, 8)
    return layer, lambda x: x @ layer.weight.T + layer.bias, (torch.randn(8, 8),)

def short():
    return torch.sin, (torch.ones(1),)
"""


@pytest.mark.usefixtures("figures")
def test_the_command(command, tmp_path):
    (tmp_path / "mine.py").write_text(FACTORIES)

    def run(name, *flags):
        words = ["--require", "same-maths", "--out", tmp_path / name, *flags]
        return command("match", f"{tmp_path}/mine.py:{name}", *words)

    status, shown, _ = run("typed", "--dtype", "float16")
    assert status == 1 and "mine.py:5" in shown
    assert "mine.py:5" in (tmp_path / "typed/tables/faults.csv").read_text()
    assert (tmp_path / "typed/figures/gaps.pdf").exists()
    assert nnassay.load(tmp_path / "typed").findings[0].reason in shown
    assert run("plain", "--dtype", "bfloat16")[0] == 0
    manifest = json.loads((tmp_path / "plain/manifest.json").read_text())
    assert manifest["details"]["dtypes"] == ["bfloat16"]
    for flags, message in (
        ((), "must return (reference, candidate, inputs)"),
        (("--model", "gpt2"), "either FILE.py:FACTORY, or --model"),
        (("--tokens", "8"), "go with --model"),
    ):
        status, _, error = run("short", *flags)
        assert status == 2 and message in error


def test_a_device_with_no_float64_is_refused(monkeypatch):
    monkeypatch.setattr("nnassay.numerics._state.float64_device", lambda _: torch.device("meta"))
    with pytest.raises(nnassay.InputError, match="has no float64"):
        nnassay.check_match(torch.sin, torch.sin, X)
    with pytest.raises(nnassay.InputError, match="has no float64"):
        nnassay.check_gradients(torch.sin, X)


def test_one_changed_entry_of_a_large_weight_comes_back():
    layer = nn.Linear(16, 512).bfloat16()
    before = layer.weight.detach().clone()

    def writing(x):
        layer.weight.data[-1, -1] += 1
        return layer(x)

    assert verdicts(layer, writing, X.bfloat16()) == DIFFERS and layer.weight.equal(before)
