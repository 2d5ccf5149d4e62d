"""Runs each construction in the evaluator, in torch, in exact arithmetic and past the checker."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nnassay.assays.gradients import check_gradients
from nnassay.assays.gradients.constructions._evaluator import trace
from nnassay.assays.gradients.constructions._units import Array, Unit
from nnassay.evidence import Arm
from nnassay.runs import Job, Needs, Output
from nnassay.sites import SharesCores
from nnassay.studies.floating_point import _claims as words
from nnassay.studies.floating_point._cases import DOMAINS, Case, case_of
from nnassay.studies.floating_point._config import StudyConfig
from nnassay.studies.floating_point._exact import evaluated

Rows = Iterator[dict[str, Any]]

# The controls are slow, so they run on a network of this many points, at two of them.
_CONTROL_POINTS = 4


@dataclass(frozen=True)
class Measure(SharesCores):
    config: StudyConfig

    def __call__(self, job: Job, needs: Needs) -> Output:
        construction, form, activation = job.params.values()
        rng = np.random.default_rng(job.seed)
        banded = construction == words.BANDED
        count = self.config.bands if banded else self.config.points
        rows: list[dict[str, Any]] = []
        for domain in ["random"] if banded else DOMAINS:
            for seed in range(self.config.seeds):
                case = case_of(construction, form, activation, domain, count, rng)
                rows += [row | {"stratum": domain, "seed": seed} for row in _misses(case)]
        small = case_of(construction, form, activation, "random", _CONTROL_POINTS, rng)
        rows += _controls(small, checked=construction != words.SILENCED)
        if banded:
            rows += _against_upstream(case)
        elif construction == words.SILENCED:
            rows += [*_chains(small, form), *_range(small, form)]
        return Output([row | dict(job.params) for row in rows])


def _row(arm: Arm, metric: str, value: Any, **columns: Any) -> dict[str, Any]:
    return arm.columns | {"metric": metric, "value": float(value), **columns}


def _misses(case: Case) -> Rows:
    x = torch.tensor(case.x[:, None], requires_grad=True)
    values = case.network.to_torch()(x)
    values.backward(torch.tensor(case.y[:, None]))
    assert x.grad is not None
    stock = values.detach().numpy()[:, 0], x.grad.numpy()[:, 0]
    for arm, found in (
        (words.EVALUATOR, case.network.evaluate(case.x, case.y)),
        (words.TORCH, stock),
    ):
        missed = (found[0] != case.values) | (found[1] != case.gradients)
        for i, each in enumerate(missed):
            note = "a value or a gradient is missed" if each else "each target is met bit for bit"
            yield _row(arm, words.MISSED, each, item=str(i), note=note)


def _controls(case: Case, *, checked: bool) -> Rows:
    stock = case.network.to_torch()
    for i in range(2):
        x, y = float(case.x[i]), float(case.y[i])
        with np.errstate(over="ignore"):
            exact: Array = np.array(evaluated(case.network, case.activation, x, y), case.x.dtype)
        met = exact[0] == case.values[i] and exact[1] == case.gradients[i]
        note = f"with no rounding, the same weights {'meet a' if met else 'miss each'} target tried"
        yield _row(words.EXACT, words.MET, met, item=str(i), x=x, y=y, note=note)
        if checked:
            point = torch.tensor(case.x[i : i + 1])
            (finding,) = check_gradients(lambda x, y=y: stock(x) * y, (point,)).findings
            passed = finding.verdict == "supported"
            note = f"the checker calls {'one' if passed else 'none'} of these gradients correct"
            yield _row(words.CHECKER, words.PASSED, passed, stratum=finding.verdict, note=note)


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
            yield _row(words.EVALUATOR, "running total", total, stratum=direction, x=i + 1.0)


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
        yield _row(words.EVALUATOR, "log2 of |y|", power, stratum=name)


def _against_upstream(case: Case) -> Rows:
    y = np.sort(case.y[case.y > 0]).astype(np.float64)
    sizes = np.abs(case.network.evaluate(np.full(len(y), 0.5), y)[1]).astype(np.float64)
    # In exact arithmetic a gradient is proportional to y, so one point fixes the line.
    line = y * (sizes / y)[len(y) // 2]
    for arm, values in ((words.EVALUATOR, sizes), (words.CHAIN_RULE, line)):
        for at, value in zip(y, values, strict=True):
            yield _row(arm, "|gradient|", value, y=at)
    yield _row(words.EVALUATOR, "orders of magnitude", np.ptp(np.log10(sizes / y)))
