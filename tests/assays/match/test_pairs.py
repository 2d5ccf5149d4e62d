"""Correct pairs pass, faulty ones are refuted, and a fault is named where it was planted."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from match_pairs import (
    DTYPES,
    LESS_ACCURATE,
    OTHER_MATHS,
    PAIRS,
    SAME,
    adapted,
    built,
    noise,
    transformers,
)

import nnassay

EXPECTED = {
    SAME: ["supported", "supported"],
    OTHER_MATHS: ["refuted", "inconclusive"],
    LESS_ACCURATE: ["supported", "refuted"],
}
# These faults are smaller than half precision's rounding of a stored weight or a kernel's result.
HIDDEN = {"folded_with_other_epsilon", "custom_kernel_slightly_off"}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def fault(*pair):
    rows = nnassay.check_match(*pair).evidence
    (row,) = rows[rows["value"] > 1].itertuples()
    return row


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    return f"test_pairs.py:{first + next(i for i, line in enumerate(lines) if words in line)} "


@pytest.mark.parametrize("name", PAIRS)
def test_each_pair_gets_its_true_verdicts(name):
    # The dtypes take turns. benchmarks/match_rivals.py runs every pair in all three.
    for dtype in DTYPES if name in HIDDEN else [DTYPES[list(PAIRS).index(name) % 3]]:
        reference, candidate, inputs = built(name, dtype)
        result = nnassay.check_match(reference, candidate, inputs)
        assert [each.claim for each in result.findings] == ["same-maths", "as-accurate"]
        if name in HIDDEN and dtype is not torch.float32:
            assert "a smaller fault would be missed, so check in float32" in str(result)
            continue
        assert [each.verdict for each in result.findings] == EXPECTED[PAIRS[name][1]], result
        if PAIRS[name][1] == SAME:
            tolerances = result.evidence[["atol", "rtol"]].iloc[0].to_dict()
            torch.manual_seed(0)
            expected = copy.deepcopy(reference(*inputs))
            torch.manual_seed(0)
            torch.testing.assert_close(candidate(*inputs), expected, **tolerances)


def scale_output(module):
    module.register_forward_hook(lambda _, __, output: 1.05 * output)


@pytest.mark.parametrize(
    ("make", "depth", "dtype", "plant", "module"),
    [
        (transformers, 12, torch.bfloat16, lambda b: setattr(b.norm1, "eps", 1e-6), "norm1"),
        (transformers, 4, torch.float32, lambda b: b.mlp[0].bias.data[3:4].add_(0.01), "mlp.0"),
        (adapted, 4, torch.float32, lambda b: scale_output(b.mlp[2]), "mlp.2"),
    ],
)
def test_a_fault_in_one_block_of_many_is_named_by_its_module(make, depth, dtype, plant, module):
    model, other, inputs = make(dtype, depth=depth)
    for block in other.blocks:
        block.fused = True
    at = 2 * depth // 3
    plant(other.blocks[at])
    assert fault(model, other, inputs).source.startswith(f"module blocks.{at}.{module},")


def test_another_epsilon_is_named_when_it_moves_the_output_less_than_float32_does():
    model, other, inputs = transformers(torch.float32)
    for net in (model, other):
        net.embed.weight.mul_(10)
    other.blocks[1].norm2.eps = 1e-6
    row = fault(model, other, inputs)
    assert row.measured < 1e-7 and row.source.startswith("module blocks.1.norm2,")
    assert "one has 1e-06 and the other 1e-05" in row.note
    x = noise(torch.float32, 100)
    nnassay.assert_match(lambda x: x * 0.5**0.5, lambda x: x * 0.70710678, x)


def test_a_fault_is_named_through_another_batching():
    model, other, inputs = transformers(torch.float32, depth=4)
    other.blocks[2].mlp[1].approximate = "tanh"
    row = fault(
        model,
        lambda ids: torch.cat([other(F.pad(x, (0, 4)))[:, :-4] for x in ids[:, None]]),
        inputs,
    )
    assert row.operation == "gelu" and row.source.startswith("module blocks.2.mlp.1,")


def test_a_fault_in_a_function_is_named_by_its_line():
    def reference(x, w):
        return (F.layer_norm(x, (16,)) @ w / 4).softmax(-1)

    def candidate(x, w):
        centred = x - x.mean(-1, keepdim=True)
        h = centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        scores = h @ w
        scores = scores / 4.01
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return weights / weights.sum(-1, keepdim=True)

    row = fault(reference, candidate, (noise(torch.bfloat16, 8, 16), noise(torch.bfloat16, 16, 8)))
    assert row.operation == "div" and row.source.startswith(line_of(candidate, "4.01"))


def test_a_step_that_the_candidate_leaves_out_is_named_in_the_reference():
    def reference(x):
        h = x.tanh()
        return h * 1.5

    row = fault(reference, torch.tanh, noise(torch.float32, 50))
    assert row.reference_source.startswith(line_of(reference, "1.5"))


def test_the_gap_is_the_closed_forms():
    row = fault(torch.exp, lambda x: (x + 2**-20).exp(), noise(torch.bfloat16, 100))
    assert row.measured == pytest.approx(2**-20, rel=1e-5)


def test_lost_accuracy_is_named_by_its_line_and_cause():
    def candidate(x):
        h = 3 * x
        h = h.half().float()
        return h.sin()

    row = fault(lambda x: (3 * x).sin(), candidate, noise(torch.float32, 100))
    assert row.claim == "as-accurate" and row.source.startswith(line_of(candidate, "half"))
    assert "rounding to float16" in row.note
    assert "cancellation" in fault(*built("distances_by_expansion", torch.float32)).note


def test_a_table_stored_in_a_coarser_dtype_is_less_accurate():
    table = torch.arange(100.0).sin().bfloat16()
    row = fault(lambda x: x * torch.arange(100.0).sin(), lambda x: x * table, torch.randn(100))
    assert row.claim == "as-accurate" and "coarser dtype" in row.note


def test_a_fault_shows_beside_a_masks_fill_value():
    def masked(scale):
        return lambda x: x * scale + torch.full((9, 9), -1e9).triu(1)

    assert fault(masked(0.5), masked(0.501), torch.randn(9, 9)).claim == "same-maths"


def test_float64_pairs():
    x = torch.randn(40, 40, dtype=torch.float64)
    nnassay.assert_match(lambda x: x @ x @ x, lambda x: x @ (x @ x), x)
    assert fault(torch.sin, lambda x: x.sin() * (1 + 1e-8), x).claim == "same-maths"
    assert fault(torch.expm1, lambda x: x.exp() - 1, x / 1000).claim == "as-accurate"
    assert "own float64 run" in fault(lambda x: x.double().sin(), torch.sin, x.float()).note


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_scalar_that_cancels_by_chance_is_no_false_alarm(dtype):
    for _ in range(3):
        x = torch.randn(32, 32)
        x = (x - x.mean()).to(dtype)
        nnassay.assert_match(torch.sum, lambda x: x.sum(1).sum(), x)


def maths(*pair):
    return nnassay.check_match(*pair).findings[0]


@pytest.mark.parametrize("step", [torch.Tensor.long, torch.floor])
def test_a_sides_own_flips_excuse_no_fault(step):
    def bins(x):
        return step(x * 100)

    edges = torch.arange(100) / 100
    for wrong in (lambda x: 0 * bins(x), lambda x: bins(x) + 1, lambda x: bins(x) + (x > 0.85)):
        assert maths(bins, wrong, edges).verdict == "refuted"
    assert maths(bins, lambda x: (x.numpy() * 100).astype(int), edges).verdict != "refuted"


def test_a_sides_own_lost_digits_support_nothing():
    def biased(x):
        return (x * x).mean(-1) - x.mean(-1) ** 2

    x = torch.randn(32, 64) + 300
    found = maths(biased, lambda x: x.var(-1), x)
    assert found.verdict == "inconclusive" and "0.016 apart" in found.reason
    assert maths(biased, lambda x: x.var(-1, correction=0), x).verdict == "supported"


def test_one_table_built_in_two_ways_is_not_refuted():
    def rotating(rates, scale=1):
        angles = torch.arange(512)[:, None] * rates
        cos, sin = angles.cos(), angles.sin()
        return lambda x: x * cos + scale * x.flip(1) * sin

    steps, x = torch.arange(8) / 8, torch.randn(512, 8)
    reference, rates = rotating(1 / 10000**steps), (-steps * torch.tensor(1e4).log()).exp()
    found = maths(reference, rotating(rates), x)
    assert found.verdict == "inconclusive" and "table of 4,096 numbers" in found.reason
    assert maths(reference, rotating(rates, 1.0001), x).verdict == "refuted"
    assert maths(reference, rotating(1 / 10100**steps), x).verdict == "refuted"


def test_ties_are_not_refuted():
    def by_division(x):
        unit = x.abs().amax(-1, True) / 127
        return (x / unit).round() * unit

    def by_product(x, levels=127):
        top = x.abs().amax(-1, True)
        return (x * (levels / top)).round() * top / levels

    def by_sorting(x):
        return x.argsort(dim=-1, descending=True, stable=True)[:, :4]

    x = torch.randn(32, 64).bfloat16()
    x[:, 0] = x.abs().amax(-1) / 2
    for pair in (
        (by_division, by_product, x),
        (lambda x: x.topk(4).indices, by_sorting, x.round() + 0.5),
    ):
        found = maths(*pair)
        assert found.verdict == "inconclusive" and "values tie" in found.reason
    assert maths(by_division, lambda x: by_product(x, 128), x).verdict == "refuted"
