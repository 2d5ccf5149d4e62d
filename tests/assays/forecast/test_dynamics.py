"""The operator, the training and the predictors, each against autograd and dense algebra."""

import forecasts as plain
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from nnassay.assays.forecast import _predictors
from nnassay.assays.forecast._predictors import PREDICT, Observed, Rollout, horizons
from nnassay.training import Feedback, MlpState, read_mlp

RULES = [None, "fa", "dfa"]


def loss(residual):
    return float(residual.square().sum() / (2 * len(residual)))


def case(rule, sizes=(5, 12, 9, 3), activation=nn.Tanh, bias=True, n=7):
    model, (x, y) = plain.network(sizes, activation, bias), plain.gaussian(n, sizes[0], sizes[-1])
    mlp = read_mlp(model, x)[0]
    return model, x, y, MlpState(mlp, x, y, rule and Feedback.drawn(rule, mlp, 0))


@settings(max_examples=25)
@given(
    st.sampled_from(RULES),
    st.lists(st.integers(1, 9), min_size=3, max_size=6),
    st.sampled_from([nn.ReLU, nn.Tanh, nn.GELU, nn.Softplus, nn.Identity]),
    st.booleans(),
)
def test_the_operator_is_the_product_of_explicit_jacobians(rule, sizes, activation, bias):
    model, x, y, state = case(rule, sizes, activation, bias)
    expected = plain.jacobian_product(model, plain.weights(model), x, state.feedback)
    assert (_predictors.matrix(state) - expected).abs().max() < 1e-12
    assert (_predictors.apply(state, y).flatten() - expected @ y.flatten()).abs().max() < 1e-12


def test_the_top_eigenvalue():
    state = case(None)[3]
    top = torch.linalg.eigvalsh(_predictors.matrix(state))[-1]
    assert _predictors.top_eigenvalue(state) == pytest.approx(float(top), rel=1e-8)


@pytest.mark.parametrize("rule", RULES)
def test_the_error_of_one_step_shrinks_as_the_rate_squared(rule):
    state = case(rule)[3]

    def error(rate):
        seen = Observed(state, rate, 0, 1)
        _, forecast = seen.rolled(seen.kernel, state.residual, 1)
        return (forecast - state.after(state.residual, rate).residual).norm()

    for rate in (1e-2, 1e-3, 1e-4):
        assert error(rate) / error(rate / 10) == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize("entries", [0, 2**24], ids=["applied", "formed"])
@pytest.mark.parametrize("rule", RULES)
def test_each_predictor_is_its_formula(rule, entries, monkeypatch):
    monkeypatch.setattr(_predictors, "_MOST_ENTRIES", entries)
    monkeypatch.setattr(_predictors, "_MOST_HELD", entries + 100)
    (model, x, y, state), rate, s, steps = case(rule), 0.03, 4, 16
    path, r = [plain.weights(model)], []
    for _ in range(s + 1):
        r.append((plain.outputs(model, path[-1], x) - y).flatten())
        path.append(plain.updated(model, path[-1], x, r[-1].view_as(y), rate, state.feedback))
    k = {t: plain.jacobian_product(model, path[t], x, state.feedback) for t in (0, s // 2, s)}

    def rollout(kernel, start, count=steps - s):
        rolled = [start]
        for _ in range(count):
            rolled.append(rolled[-1] - rate / len(x) * kernel(rolled[-1]) @ rolled[-1])
        return rolled

    frozen, half = rollout(lambda _: k[s], r[s]), (steps - s) // 2
    far = plain.updated(model, path[s], x, sum(frozen[:half]).view_as(y), rate, state.feedback)
    k_far = plain.jacobian_product(model, far, x, state.feedback)
    back, on = r[s // 2] - r[s], frozen[half] - r[s]
    expected = {
        "fixed_gap": rollout(lambda _: k[0], r[0], steps)[s:],
        "retangent_gap": frozen,
        "velocity_gap": rollout(
            lambda v: k[s] + (r[s] - v) @ back / (back @ back) * (k[s] - k[s // 2]), r[s]
        ),
        "lookahead_gap": rollout(
            lambda v: k[s] + (v - r[s]) @ on / (on @ on) * (k_far - k[s]), r[s]
        ),
    }
    seen = Observed(state, rate, s, steps)
    assert seen.losses == pytest.approx([loss(v.view_as(y)) for v in r], rel=1e-12)
    for name, residuals in expected.items():
        found = PREDICT[name](seen)
        assert found.losses == pytest.approx([loss(v.view_as(y)) for v in residuals], rel=1e-10)
        assert (found.stable, found.fell_back) == (steps - s, False)


def test_a_rollout_that_turns_upward_falls_back(monkeypatch):
    seen = Observed(case("fa")[3], 0.03, 4, 8)
    monkeypatch.setattr(seen, "losses_toward", lambda *_: np.array([4, 3, 2, 5, np.nan]))
    velocity, lookahead = _predictors.velocity(seen), _predictors.lookahead(seen)
    assert velocity.fell_back and (velocity.losses == _predictors.retangent(seen).losses).all()
    assert (lookahead.losses.tolist(), *lookahead[1:]) == ([4, 3, 2, 2, 2], 2, True)


def test_the_horizon_ends_at_an_upturn_or_at_a_large_correction():
    flat = Rollout(np.ones(6), 5)
    bp = dict.fromkeys(PREDICT, flat)
    assert set(horizons(bp, bp).values()) == {5}
    own = horizons(bp | {"fixed_gap": flat._replace(stable=1)}, bp)
    assert (own["fixed_gap"], own["lookahead_gap"]) == (1, 5)
    assert set(horizons(bp, bp | {"retangent_gap": flat._replace(stable=3)}).values()) == {3}
    apart = Rollout(np.array([1, 1.1, 1.19, 1.21, 1, 1]), 5)
    assert set(horizons(bp | {"retangent_gap": apart}, bp).values()) == {2}
