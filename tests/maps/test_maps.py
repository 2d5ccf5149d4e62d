import numpy as np
import pytest
import torch
from scipy import linalg

from nnassay.maps import KINDS, Paired, States, fit_map
from nnassay.maps._kinds import cca

WIDTHS = [(12, 8), (8, 12), (8, 8)]


def rows(source, target, count=200):
    rng = np.random.default_rng(source * target)
    x = rng.normal(size=(count, source)) * np.arange(1, source + 1) + 5
    return x, x @ rng.normal(size=(source, target)) + 4 * rng.normal(size=(count, target)) - 3


def paired(x, y, order=None):
    return Paired(States(torch.from_numpy(x)), States(torch.from_numpy(y)), order)


@pytest.mark.parametrize("widths", WIDTHS)
def test_ridge_solves_the_penalised_least_squares(widths):
    x, y = rows(*widths)
    xc, yc = x - x.mean(0), y - y.mean(0)
    penalty = np.sqrt(0.1 * (xc**2).sum() / widths[0]) * np.eye(widths[0])
    weight = linalg.lstsq(np.vstack([xc, penalty]), np.vstack([yc, np.zeros(widths)]))[0]
    found = fit_map("ridge", paired(x, y))(torch.from_numpy(x))
    np.testing.assert_allclose(found, xc @ weight + y.mean(0), atol=1e-8)


@pytest.mark.parametrize("widths", WIDTHS)
def test_procrustes_agrees_with_scipy(widths):
    x, y = (each - each.mean(0) for each in rows(*widths))
    padded = [np.pad(each, ((0, 0), (0, max(widths) - each.shape[1]))) for each in (x, y)]
    rotation, trace = linalg.orthogonal_procrustes(*padded)
    expected = rotation[: widths[0], : widths[1]] * trace / (x**2).sum()
    np.testing.assert_allclose(fit_map("procrustes", paired(x, y)).weight, expected, atol=1e-7)


def test_procrustes_recovers_a_planted_rotation_scale_and_shift():
    x, mixed = rows(8, 8)
    y = 3 * x @ np.linalg.qr(mixed[:8])[0] + 7
    np.testing.assert_allclose(
        fit_map("procrustes", paired(x, y))(torch.from_numpy(x)), y, atol=1e-8
    )


@pytest.mark.parametrize("widths", WIDTHS)
def test_cca_equates_the_variates_of_the_generalised_eigenproblem(widths):
    x, y = (each - each.mean(0) for each in rows(*widths))
    xx, yy, xy = x.T @ x, y.T @ y, x.T @ y
    squares, a = linalg.eigh(xy @ linalg.solve(yy, xy.T), xx)
    a, correlations = a[:, -4:], np.sqrt(squares[-4:])
    b = linalg.solve(yy, xy.T @ a) / correlations
    np.testing.assert_allclose(cca(paired(x, y), shrinkage=0).weight, a @ b.T @ yy, atol=1e-7)


@pytest.mark.parametrize("kind", ["ridge", "procrustes", "cca"])
def test_an_order_is_the_same_as_shuffling_the_rows(kind):
    x, y = rows(12, 8)
    order = torch.randperm(200, generator=torch.Generator().manual_seed(0))
    expected = fit_map(kind, paired(x, y[order])).weight
    np.testing.assert_allclose(fit_map(kind, paired(x, y, order)).weight, expected, atol=1e-8)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_few_rows_in_half_precision_give_a_finite_map(kind, dtype):
    x, y = (torch.from_numpy(each * 100).to(dtype) for each in rows(8, 8, count=3))
    assert fit_map(kind, Paired(States(x), States(y)))(x).isfinite().all()
    assert fit_map(kind, Paired(States(x * 0), States(y)))(x).isfinite().all()


def dense_weight(kind, x, y):
    """Each map by its formula, on matrices of the full width."""
    x, y = x - x.mean(0), y - y.mean(0)
    xx, yy = (z.T @ z + 0.1 * (z**2).sum() / z.shape[1] * np.eye(z.shape[1]) for z in (x, y))
    if kind == "ridge":
        return linalg.solve(xx, x.T @ y)
    left, right = (linalg.sqrtm(c).real if kind == "cca" else np.eye(len(c)) for c in (xx, yy))
    u, s, vt = linalg.svd(linalg.inv(left) @ x.T @ y @ linalg.inv(right), full_matrices=False)
    rank = min((s > 1e-6 * s[0]).sum(), len(s) // 2 if kind == "cca" else len(s))
    scale = 1 if kind == "cca" else s.sum() / (x**2).sum()
    return scale * linalg.inv(left) @ u[:, :rank] @ vt[:rank] @ right


@pytest.mark.parametrize("kind", ["ridge", "procrustes", "cca"])
@pytest.mark.parametrize("widths", [(40, 36), (40, 8), (8, 40), (20, 20)])
def test_fewer_rows_than_the_width_give_the_dense_map(kind, widths):
    x, y = rows(*widths, count=14)
    x[3] = x[4]
    order = torch.randperm(14, generator=torch.Generator().manual_seed(0))
    found = fit_map(kind, paired(x, y, order)).weight
    np.testing.assert_allclose(found, dense_weight(kind, x, y[order]), atol=1e-6)


def test_a_ridge_map_gives_the_same_whatever_it_carried_before_and_keeps_gradients():
    torch.manual_seed(0)
    x, y, vectors = torch.randn(30, 6), torch.randn(30, 5), torch.randn(3, 2, 6).double()
    used = fit_map("ridge", Paired(States(x), States(y)))
    for each in vectors[[0, 0, 1, 2, 0]]:
        assert used(each).equal(fit_map("ridge", Paired(States(x), States(y)))(each))
    assert used(vectors[0].clone().requires_grad_()).requires_grad
