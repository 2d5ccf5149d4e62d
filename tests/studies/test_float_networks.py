"""The constructions meet their targets in stock torch, and the evaluator equals a plain loop."""

import numpy as np
import pytest
import torch

from nnassay import FloatNetwork, InputError

ACTIVATIONS = ("relu", "elu", "gelu", "swish", "sigmoid", "tanh")
every_kind = pytest.mark.parametrize(
    "kind",
    [{"activation": a, "dtype": d} for a in ACTIVATIONS for d in ("float32", "float64")],
    ids=lambda kind: "-".join(kind.values()),
)


def targets(kind, rows, count):
    rng = np.random.default_rng(7)
    return (rng.choice([-1, 1], (rows, count)) * 10 ** rng.uniform(-3, 3, (rows, count))).astype(
        kind["dtype"]
    )


def host(kind):
    rng, widths = np.random.default_rng(0), [1, *[5] * 8, 1]
    layers = [
        (rng.normal(size=(widths[i + 1], widths[i])), rng.random(widths[i + 1])) for i in range(9)
    ]
    return FloatNetwork(layers, **kind)


def in_torch(network, x, y):
    x = torch.tensor(x[:, None], requires_grad=True)
    values = network.to_torch()(x)
    values.backward(torch.tensor(y[:, None]))
    return values.detach().numpy()[:, 0], x.grad.numpy()[:, 0]


@every_kind
@pytest.mark.parametrize("zero", [False, True], ids=["theorem-3.1", "lemma-3.5"])
def test_any_values_and_gradients(kind, zero):
    v, g, y = targets(kind, 3, 9)
    x = np.array([-2, -0.5, 0, 0.1, 1, 1, 1, 2.5, 3], kind["dtype"])
    x[4:7] += np.finfo(x.dtype).eps * np.arange(3)
    v[0] = g[1] = g[2] = y[2] = 0
    v *= not zero
    network = FloatNetwork.through(x, v, g, upstream=y, **kind)
    assert len(network.layers) == 9
    np.testing.assert_array_equal(in_torch(network, x, y), (v, g))


@every_kind
def test_lemma_3_4_keeps_the_values_and_silences_the_gradient(kind):
    x, (y,) = np.linspace(-1, 1, 9), targets(kind, 1, 9)
    values, gradients = host(kind).evaluate(x, y)
    assert gradients.any()
    np.testing.assert_array_equal(host(kind).silenced(x).evaluate(x, y), (values, 0 * x))


@every_kind
def test_theorem_3_2_gives_each_band_its_gradient(kind):
    (g,) = targets(kind, 1, 24)
    network = FloatNetwork.banded(g, lowest=-5, bound=3, **kind)
    y = -np.outer([1.0000002, 1.37, 2], 2.0 ** np.arange(-5, 19)).ravel().astype(g.dtype)
    x = np.linspace(-3, 3, len(y), dtype=g.dtype)
    np.testing.assert_array_equal(in_torch(network, x, y), (0 * x, -np.tile(g, 3)))


def test_the_evaluator_equals_a_loop_over_scalars():
    network, zero = host({"activation": "relu"}), np.float32(0)

    def dot(weights, values):
        total = zero
        for weight, value in zip(weights, values, strict=True):
            total += weight * value
        return total

    states, sums = [np.float32(0.3)], []
    for weights, biases in network.layers:
        sums.append([dot(row, states) + bias for row, bias in zip(weights, biases, strict=True)])
        states = [max(z, zero) for z in sums[-1]]
    signals = [np.float32(1.7)]
    for (weights, _), before in zip(network.layers[::-1], [*sums[-2::-1], [1]], strict=True):
        signals = [
            dot(column, signals) * (z > 0) for column, z in zip(weights.T, before, strict=True)
        ]
    assert signals[0] != 0
    np.testing.assert_array_equal(network.evaluate(0.3, 1.7), (sums[-1], signals))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_and_slope_is_torchs(activation):
    network, x = host({"activation": activation, "dtype": "float64"}), np.linspace(-1, 1, 7)
    np.testing.assert_allclose(network.evaluate(x), in_torch(network, x, x * 0 + 1), 1e-9, 1e-12)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: FloatNetwork.through([1, 1 + 1e-9], 1, 1), "all different in float32"),
        (lambda: FloatNetwork.through([1, 2], [1, 2, 3], 1), "values has 3 numbers"),
        (lambda: FloatNetwork.through([1], 1, 1, upstream=0), "always gives 0"),
        (lambda: FloatNetwork.through([1], 1e-20, 1e20), "too large for relu"),
        (lambda: FloatNetwork.through([0, 1e-40], 1, 1), "beyond the range"),
        (lambda: FloatNetwork.through([1], float("nan"), 1), "all finite"),
        (lambda: FloatNetwork.through([1], 1, 1, dtype=torch.float16), "float32 or float64"),
        (lambda: FloatNetwork.banded([1] * 25), "at most 24 bands"),
        (lambda: FloatNetwork([([[1, 2]], [0])]), "do not chain"),
    ],
)
def test_what_cannot_be_built_is_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_flush_to_zero_is_detected():
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor has no such mode")
    try:
        with pytest.raises(InputError, match="flush subnormal"):
            FloatNetwork.banded([1, 2])
    finally:
        torch.set_flush_denormal(False)
