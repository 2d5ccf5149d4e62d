"""Planted faults are found, located and explained; healthy gradients are left in peace."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gradient_cases import BF16, F16, F64, FURTHER, KNOWN, VARIATIONS, at, custom, one_among
from random_networks import healthy
from torch import nn
from torch.utils.checkpoint import checkpoint

import nnassay

CASES = KNOWN | FURTHER | VARIATIONS


def verdicts(fn, inputs, **options):
    return {str(each.verdict) for each in nnassay.check_gradients(fn, inputs, **options).findings}


def normal(*shape, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype),)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function, dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 16), Calling(function), nn.Linear(16, 3)).to(dtype)


@pytest.mark.parametrize("name", CASES)
def test_a_fault_is_refuted_with_its_operation_cause_and_true_value(name):
    case = CASES[name]
    result = nnassay.check_gradients(case.fn, case.inputs)
    (finding,), (row,) = result.findings, result.evidence.itertuples()
    assert (finding.claim, finding.verdict, row.cause) == (
        "gradient-correct",
        "refuted",
        case.cause,
    )
    assert case.operation in row.operation
    assert row.operation in finding.reason and "remedy" in finding.reason
    if case.true is not None:
        assert row.true == pytest.approx(case.true, rel=0.01, abs=0)


def test_the_users_line_is_named():
    case = KNOWN["eigh"]
    source = nnassay.check_gradients(case.fn, case.inputs).evidence["source"][0]
    assert source.startswith("gradient_cases.py:") and "torch.linalg.eigh((a + a.T) / 2)" in source


@pytest.mark.parametrize(
    ("function", "dtype", "cause"),
    [
        (custom(torch.sin, lambda x: 1.01 * x.cos()), torch.float32, "wrong backward"),
        (custom(torch.sin, lambda x: 1.1 * x.cos()), BF16, "wrong backward"),
        (lambda x: x / x.norm(dim=1, keepdim=True).detach(), torch.float32, "detached path"),
        (lambda x: torch.where(x > 0, x.sqrt(), x), F16, "NaN through a mask"),
    ],
)
def test_in_a_model_only_the_tensors_before_the_fault_are_refuted(function, dtype, cause):
    rows = nnassay.check_gradients(around(function, dtype), normal(8, 16, dtype=dtype)).evidence
    wrong = rows[rows["value"] > 1]
    assert list(wrong["tensor"]) == ["inputs[0]", "0.weight", "0.bias"]
    assert set(wrong["cause"]) == {cause} and (rows["value"][3:] < 1).all()


def test_a_fault_of_autocast_alone():
    layer = nn.Linear(1, 1)
    nn.init.constant_(layer.weight, 7), nn.init.zeros_(layer.bias)
    model = nn.Sequential(layer, nn.Sigmoid())
    assert verdicts(model, at([1])) == {"supported"}
    result = nnassay.check_gradients(model, at([1]), autocast=BF16)
    assert set(result.evidence["cause"]) == {"saturation"}
    assert set(result.evidence["source"]) == {"module 1"}
    with torch.autocast("cpu", BF16):
        assert verdicts(model, at([1])) == {"refuted"}


@pytest.mark.parametrize("dtype", [F64, torch.float32, BF16, F16], ids=str)
@pytest.mark.slow
def test_random_healthy_networks_are_supported(dtype):
    assert {seed for seed in range(40) if verdicts(*healthy(seed, dtype)) != {"supported"}} == set()


def in_place(x):
    y = x * 1
    y[0] = 3 * y[0]
    y[1:].mul_(2)
    return y.relu_().sum()


def gradient_penalty(x):
    (gradient,) = torch.autograd.grad((x @ x.T).tanh().sum(), x, create_graph=True)
    return gradient.square().mean()


def through_numpy(function):
    return lambda x: torch.from_numpy(function(x.detach().numpy()))


HEALTHY = {
    "guarded-where": (lambda x: torch.where(x > 0, torch.where(x > 0, x, 1).sqrt(), x), at(-2, 4)),
    "custom": (custom(torch.sin, torch.cos), normal(5)),
    "custom-in-numpy": (custom(through_numpy(np.sin), through_numpy(np.cos)), normal(5)),
    "casts": (lambda x: x.float().sin().to(x.dtype), normal(5, dtype=BF16)),
    "square-at-0": (torch.square, at(0)),
    "cube-at-0": (lambda x: x**3, at(0)),
    "true-zero": (lambda x: x.softmax(0).sum(), normal(7)),
    "true-zero-float64": (lambda x: x.softmax(0).sum(), normal(7, dtype=F64)),
    "true-zero-fused": (lambda x: F.batch_norm(x, None, None, training=True).sum(), normal(8, 3)),
    "at-a-minimum": (lambda x: (F.normalize(x, dim=0).norm() - 1) ** 2, normal(9)),
    "harmless-detach": (lambda x: (x - x.max().detach()).softmax(0), normal(6)),
    "chance-cancellation": (
        lambda x: (0.3 * x - x.flip(0)).square().sum(),
        normal(500, dtype=BF16),
    ),
    "slope-crosses-zero": (F.gelu, normal(2000, dtype=BF16)),
    "wide-range": (torch.log, at(1e-30, 1e30)),
    "large-offset": (lambda x: x + 1e6, at(1)),
    "complex": (lambda x: torch.fft.fft(x).conj() * 2, normal(16)),
    "in-place": (in_place, normal(5)),
    "double-backward": (gradient_penalty, normal(3, 2)),
    "checkpoint": (lambda x: checkpoint(F.dropout, x.sin(), use_reentrant=False), normal(30)),
    "noise": (lambda x: x * torch.normal(x.detach() * 0, 1) + torch.randn_like(x), normal(30)),
    "sparse": (nn.Embedding(10, 4, sparse=True), (torch.tensor([1, 2, 2]),)),
    "padding-row": (nn.Embedding(3, 4, padding_idx=0), (torch.tensor([0, 2, 2]),)),
    "infinite-mask": (lambda x, mask: (x + mask).softmax(0), normal(3) + at(0, -math.inf, 0)),
    "solve": (lambda a: torch.linalg.solve(a @ a.T + torch.eye(4), a[0]), normal(4, 4)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_function_is_supported(name):
    assert verdicts(*HEALTHY[name]) == {"supported"}


@pytest.mark.parametrize(
    ("fn", "inputs", "why"),
    [
        (torch.relu, at(0, 1), "not differentiable"),
        (torch.abs, at(0), "not differentiable"),
        (torch.sqrt, at(0), "not differentiable"),
        (lambda x: 2 * x, at(math.nan), "value is NaN"),
        (lambda x: (x + 1e8) - 1e8, at(1), "rounding erases"),
        (lambda x: x.expm1().sum(), (one_among(-50)[0].repeat(200),), "beyond the reference"),
        (lambda x: torch.distributions.Gamma(x, 1).rsample(), at(2), "cannot confirm"),
        (lambda x: (x + x.new_tensor([0, 0, -math.inf])).log_softmax(0), normal(3), "infinite"),
    ],
)
def test_what_cannot_be_settled_is_inconclusive_and_says_why(fn, inputs, why):
    (finding,) = nnassay.check_gradients(fn, inputs).findings
    assert finding.verdict == "inconclusive" and why in finding.reason


def test_flips_in_a_half_precision_network_are_only_noted():
    result = nnassay.check_gradients(
        around(lambda x: (x - 0.7).relu(), BF16), normal(512, 16, dtype=BF16)
    )
    assert {each.verdict for each in result.findings} == {"supported"}
    assert "Rounding decided" in result.notes[0]


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, None), (BF16, None), (torch.float32, BF16)]
)
def test_a_language_model_with_dropout(dtype, autocast):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2)
    )
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    ids = torch.randint(50, (1, 12))
    inputs = {"input_ids": ids, "labels": ids}
    assert verdicts(model.to(dtype), inputs, autocast=autocast) == {"supported"}
    assert len(calls) == 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_on_a_gpu(dtype):
    for seed in range(20):
        model, inputs = healthy(seed, dtype)
        assert verdicts(model.cuda(), tuple(each.cuda() for each in inputs)) == {"supported"}
    assert verdicts(torch.sigmoid, (at(20, dtype=dtype)[0].cuda(),)) == {"refuted"}
