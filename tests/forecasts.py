"""Plain references for forecasts, and simulated tables whose true figures are known."""

from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from torch import nn

CELLS = ["depth", "width"]


def network(sizes, activation=nn.ReLU, bias=False, dtype=torch.float64, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = [nn.Linear(a, b, bias, dtype=dtype) for a, b in pairwise(sizes)]
    return nn.Sequential(*[each for layer in layers for each in (layer, activation())][:-1])


def gaussian(n, inputs, outputs, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    return tuple(torch.randn(n, k, generator=generator, dtype=dtype) for k in (inputs, outputs))


def outputs(model, parameters, x, feedback=None):
    """The model's outputs, wired with `detach` so that autograd gives the rule's gradient."""
    h, shortcuts = x, 0
    for at in range(0, len(model), 2):
        weight, bias = parameters[f"{at}.weight"], parameters.get(f"{at}.bias")
        z = nn.functional.linear(h.detach() if feedback else h, weight, bias)
        if feedback and at:
            back = (h - h.detach()) @ feedback.matrices[at // 2 - 1].T
            z, shortcuts = (z, shortcuts + back) if feedback.direct else (z + back, 0)
        h = model[at + 1](z) if at + 1 < len(model) else z
    return h + shortcuts


def weights(model):
    return {name: each.detach() for name, each in model.named_parameters()}


def jacobian_product(model, parameters, x, feedback=None):
    """J_BP·J_ruleᵀ, from explicit Jacobians."""

    def jacobian(rule):
        parts = torch.func.jacrev(lambda p: outputs(model, p, x, rule).flatten())(parameters)
        return [part.flatten(1) for part in parts.values()]

    true = jacobian(None)
    sent = jacobian(feedback) if feedback else true
    return sum(left @ right.T for left, right in zip(true, sent, strict=True))


def updated(model, parameters, x, error, rate, feedback=None):
    """The parameters after one update on this error, by autograd."""
    pull = torch.func.vjp(lambda p: outputs(model, p, x, feedback), parameters)[1]
    return {name: parameters[name] - rate / len(x) * g for name, g in pull(error)[0].items()}


def figures(table, column):
    """The four figures, by their definitions."""
    p, y = table[column], table["empirical_gap"]
    inner = [v - v.groupby([table[c] for c in CELLS]).transform("mean") for v in (p, y)]
    return {
        "mae": (p - y).abs().mean(),
        "relative-mae": (p - y).abs().mean() / y.mean(),
        "correlation": np.corrcoef(p, y)[0, 1],
        "within-correlation": np.corrcoef(*inner)[0, 1],
    }


def bootstrap_loop(table, columns, samples, seed):
    """Percentile ends of MAE, relative MAE and correlation: (2, columns, 3)."""
    rng, drawn = np.random.default_rng(seed), []
    cells = [
        [rows[["empirical_gap", *columns]].to_numpy() for _, rows in cell.groupby("init_seed")]
        for _, cell in table.groupby(CELLS)
    ]
    for _ in range(samples):
        picked = [cell[i] for cell in cells for i in rng.integers(len(cell), size=len(cell))]
        y, *predictions = np.concatenate(picked).T
        errors = [np.abs(p - y).mean() for p in predictions]
        correlations = [np.corrcoef(p, y)[0, 1] for p in predictions]
        drawn.append(np.transpose([errors, np.divide(errors, y.mean()), correlations]))
    return np.quantile(drawn, [0.025, 0.975], axis=0)


def simulated(rng, depths=(1, 2, 3), widths=(32, 64), inits=4, draws=8, ragged=False, tail=None):
    """Gaps and errors grow with depth, and each has a part that an initialization's draws share.

    Args:
        ragged: Whether initializations have 1 to `draws` draws.
        tail: The degrees of freedom of the errors' t distribution; by default they are normal.
    """
    cells = np.array([(d, w, i) for d in depths for w in widths for i in range(inits)])
    sizes = rng.integers(1, draws + 1, len(cells)) if ragged else draws
    cluster = np.repeat(np.arange(len(cells)), sizes)
    table = pd.DataFrame(cells[cluster], columns=[*CELLS, "init_seed"])

    def noise(tail=None):
        draw = (lambda n: rng.standard_t(tail, n)) if tail else (lambda n: rng.normal(size=n))
        return (draw(len(cells))[cluster] + 0.7 * draw(len(cluster))) * table["depth"] ** 0.5

    table["empirical_gap"] = 0.3 + 0.1 * table["depth"] + 0.05 * noise()
    table["good_gap"] = table["empirical_gap"] + 0.01 + 0.03 * noise(tail)
    table["baseline_gap"] = table["empirical_gap"] - 0.01 + 0.03 * noise(tail)
    return table
