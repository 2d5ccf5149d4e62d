"""Runs each construction in the evaluator, in torch, in exact arithmetic and past the checker."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

import nnassay
from nnassay._seeds import derive_seed
from nnassay.evidence import Arm
from nnassay.runs import Dispatcher, Job, Manifest, Needs, Output, Result, Runner, Stage, slug
from nnassay.studies.floating_point._claims import (
    BANDED,
    CHAIN_RULE,
    CHECKER,
    CONSTRUCTIONS,
    EVALUATOR,
    EXACT,
    MET,
    MISSED,
    PASSED,
    SCHEMA,
    SILENCED,
    TORCH,
    ZERO,
    StudyConfig,
    claims_for,
)
from nnassay.studies.floating_point._evaluator import (
    Array,
    Unit,
    refuse_flush_to_zero,
    trace,
    without_rounding,
)
from nnassay.studies.floating_point._page import layout
from nnassay.studies.floating_point.network import FloatNetwork

Rows = Iterator[dict[str, Any]]

# The controls are slow, so they run on a network of this many points, at two of them.
_CONTROL_POINTS = 4
DOMAINS = ("grid", "random", "adjacent floats")
_HOST = (1, *[8] * 8, 1)


def run_study(config: StudyConfig, runner: Runner) -> Result:
    """One job for each construction, format and activation."""
    refuse_flush_to_zero()
    jobs = [
        Job(
            key=slug(f"{construction}-{form}-{activation}"),
            title=f"{construction}, {activation} in {form}",
            params={"construction": construction, "format": form, "activation": activation},
            seed=derive_seed(config.seed, construction, form, activation),
            do=_measure,
        )
        for construction in CONSTRUCTIONS
        for form, activation in config.cells
    ]
    return runner.run(
        [Stage("construct", jobs)],
        Dispatcher(config),
        manifest=Manifest(assay="floating-point", config=config.model_dump(), hashes={}),
        claims=claims_for(config),
        schema=SCHEMA,
        layout=layout,
    )


def _measure(config: StudyConfig, job: Job, needs: Needs) -> Output:
    construction, form, activation = job.params.values()
    rng = np.random.default_rng(job.seed)
    banded = construction == BANDED
    count = config.bands if banded else config.points
    rows: list[dict[str, Any]] = []
    for domain in ["random"] if banded else DOMAINS:
        for seed in range(config.seeds):
            case = _case_of(construction, form, activation, domain, count, rng)
            rows += [row | {"stratum": domain, "seed": seed} for row in _misses(case)]
    small = _case_of(construction, form, activation, "random", _CONTROL_POINTS, rng)
    rows += _controls(small, checked=construction != SILENCED)
    if banded:
        rows += _against_upstream(case)
    elif construction == SILENCED:
        rows += [*_chains(small, form), *_range(small, form)]
    return Output([row | dict(job.params) for row in rows])


@dataclass(frozen=True)
class Case:
    """A network, and the value and gradient that it should have at each x and upstream y."""

    network: FloatNetwork
    activation: str
    x: Array
    y: Array
    values: Array
    gradients: Array


def _case_of(
    construction: str, form: str, activation: str, domain: str, count: int, rng: np.random.Generator
) -> Case:
    """`count` is that of the points, or for Theorem 3.2 of the bands."""
    kind: dict[str, Any] = {"activation": activation, "dtype": form}
    x = _points(domain, count, form, rng)
    values, gradients, y = (_within_a_thousand(count, form, rng) for _ in range(3))
    if construction == BANDED:
        lowest = -(count // 2)
        network = FloatNetwork.banded(gradients, lowest=lowest, **kind)
        edges = (2.0 ** (lowest + np.arange(count + 1))).astype(form)
        inside = (edges[:-1] * rng.uniform(1.01, 1.99, count)).astype(form)
        y = np.hstack([inside, np.nextafter(edges[:-1], edges[1:]), edges[1:]])
        y, x = np.hstack([y, -y]), rng.uniform(-1, 1, 6 * count).astype(form)
        return Case(network, activation, x, y, 0 * x, np.sign(y) * np.tile(gradients, 6))
    if construction == SILENCED:
        layers = [
            (rng.normal(size=(after, before)) * (2 / before) ** 0.5, rng.normal(0.2, 0.2, after))
            for before, after in pairwise(_HOST)
        ]
        host = FloatNetwork(layers, **kind)
        return Case(host.silenced(x), activation, x, y, host.evaluate(x)[0], 0 * x)
    values = 0 * values if construction == ZERO else values
    network = FloatNetwork.through(x, values, gradients, upstream=y, **kind)
    return Case(network, activation, x, y, values, gradients)


def _points(domain: str, count: int, form: str, rng: np.random.Generator) -> Array:
    if domain == "grid":
        return np.linspace(-1, 1, count, dtype=form)
    if domain == "random":
        return (rng.choice(2 * 10**6, count, replace=False) / 10**6 - 1).astype(form)
    return (rng.uniform(1, 1.5, 1).astype(form) + np.finfo(form).eps * np.arange(count)).astype(
        form
    )


def _within_a_thousand(count: int, form: str, rng: np.random.Generator) -> Array:
    return (rng.choice([-1, 1], count) * 10 ** rng.uniform(-3, 3, count)).astype(form)


def _row(arm: Arm, metric: str, value: Any, **columns: Any) -> dict[str, Any]:
    return arm.columns | {"metric": metric, "value": float(value), **columns}


def _misses(case: Case) -> Rows:
    x = torch.tensor(case.x[:, None], requires_grad=True)
    values = case.network.to_torch()(x)
    values.backward(torch.tensor(case.y[:, None]))
    assert x.grad is not None
    stock = values.detach().numpy()[:, 0], x.grad.numpy()[:, 0]
    for arm, found in (
        (EVALUATOR, case.network.evaluate(case.x, case.y)),
        (TORCH, stock),
    ):
        missed = (found[0] != case.values) | (found[1] != case.gradients)
        for i, each in enumerate(missed):
            note = "a value or a gradient is missed" if each else "each target is met bit for bit"
            yield _row(arm, MISSED, each, item=str(i), note=note)


def _controls(case: Case, *, checked: bool) -> Rows:
    stock = case.network.to_torch()
    for i in range(2):
        x, y = float(case.x[i]), float(case.y[i])
        with np.errstate(over="ignore"):
            found = without_rounding(case.network.layers, case.activation, x, y)
            exact: Array = np.array(found, case.x.dtype)
        met = exact[0] == case.values[i] and exact[1] == case.gradients[i]
        note = f"with no rounding, the same weights {'meet a' if met else 'miss each'} target tried"
        yield _row(EXACT, MET, met, item=str(i), x=x, y=y, note=note)
        if checked:
            point = torch.tensor(case.x[i : i + 1])
            (finding,) = nnassay.check_gradients(lambda x, y=y: stock(x) * y, (point,)).findings
            passed = finding.verdict == "supported"
            note = f"the checker calls {'one' if passed else 'none'} of these gradients correct"
            yield _row(CHECKER, PASSED, passed, stratum=finding.verdict, note=note)


def _chains(case: Case, form: str) -> Rows:
    """The running totals of the output's sum and of the input gradient's, at the first point."""
    layers = case.network.layers
    ran = trace(layers, Unit.of(case.activation, form), case.x[:1], np.ones(1, form))
    chains = {
        "forward": np.append(ran.states[-2][0] * layers[-1][0][0], layers[-1][1]),
        "backward": ran.signals[1][0] * layers[0][0][:, 0],
    }
    for direction, terms in chains.items():
        for i, total in enumerate(np.cumsum(terms)):
            yield _row(EVALUATOR, "running total", total, stratum=direction, x=i + 1.0)


def _range(case: Case, form: str) -> Rows:
    """Tries every power of two as |y|, at each point and with both signs."""
    limits = np.finfo(form)
    powers = np.arange(limits.minexp - limits.nmant, limits.maxexp)
    y, x = np.meshgrid(2.0**powers, case.x)
    leaks = np.zeros(len(powers), dtype=bool)
    for sign in (1, -1):
        leaks |= (case.network.evaluate(x, sign * y)[1] != 0).reshape(y.shape).any(axis=0)
    found = {"overflow": limits.maxexp, "largest suppressed": powers[~leaks].max()}
    if leaks.any():
        found["smallest leaking"] = powers[leaks].min()
    for name, power in found.items():
        yield _row(EVALUATOR, "log2 of |y|", power, stratum=name)


def _against_upstream(case: Case) -> Rows:
    y = np.sort(case.y[case.y > 0]).astype(np.float64)
    sizes = np.abs(case.network.evaluate(np.full(len(y), 0.5), y)[1]).astype(np.float64)
    # In exact arithmetic a gradient is proportional to y, so one point fixes the line.
    line = y * (sizes / y)[len(y) // 2]
    for arm, values in ((EVALUATOR, sizes), (CHAIN_RULE, line)):
        for at, value in zip(y, values, strict=True):
            yield _row(arm, "|gradient|", value, y=at)
    yield _row(EVALUATOR, "orders of magnitude", np.ptp(np.log10(sizes / y)))
