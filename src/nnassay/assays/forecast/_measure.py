"""The two jobs of one initialization: to forecast each feedback draw's gap, and to measure it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from torch import Tensor

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.assays.forecast._claims import (
    BASELINE,
    LOOKAHEAD,
    PREDICTORS,
    RETANGENT,
    TRUTH,
    cell_name,
)
from nnassay.assays.forecast._config import ForecastConfig
from nnassay.assays.forecast._predictors import (
    PREDICT,
    Losses,
    Observed,
    Rollout,
    horizons,
    top_eigenvalue,
)
from nnassay.evidence import Arm
from nnassay.runs import Job, Needs, Output
from nnassay.training import Feedback, Mlp, MlpState, plain_mlp, squared_losses

Row = dict[str, Any]

_DIVERGED = 1000
"""A loss this many times the first one has diverged, even if dead units bring it back."""

_CURVE_POINTS = 16


@dataclass(frozen=True)
class Networks:
    """The examples as the first layer takes them, and a network for each cell and initialization.

    Attributes:
        own: The user's networks, one for each initialization. Without them, networks are drawn.
    """

    config: ForecastConfig
    x: Tensor
    y: Tensor
    own: Sequence[Mlp] = ()

    @property
    def cells(self) -> list[tuple[int, int]]:
        return list(product(self.config.depths, self.config.widths))

    def mlp(self, depth: int, width: int, init: int) -> Mlp:
        if self.own:
            return self.own[init]
        config, sizes = self.config, [self.x.shape[1], *[width] * depth, self.y.shape[1]]
        seed = derive_seed(config.seed, "weights", depth, width, init)
        return plain_mlp(sizes, config.activation, config.bias, seed, like=self.x)


def forecast_job(networks: Networks, job: Job, needs: Needs) -> Output:
    start = Initialization(networks, **job.params)
    rate = start.rate()
    return Output(list(start.forecast(rate)), facts={"rate": rate})


def measure_job(networks: Networks, job: Job, needs: Needs) -> Output:
    start = Initialization(networks, **job.params)
    return Output(list(start.measure(needs["forecast"].facts["rate"])))


@dataclass(frozen=True)
class Initialization:
    """The first weights, which backprop and every feedback draw of the rule start from."""

    networks: Networks
    depth: int
    width: int
    init: int

    def rate(self) -> float:
        """The given rate, or η = relative_rate · n / λmax(K_BP,0)."""
        config = self.networks.config
        if config.rate is not None:
            return config.rate
        if not (top := top_eigenvalue(self._bp())) > 0:
            raise InputError(
                f"At {cell_name(self.depth, self.width)}, initialization {self.init} has no finite "
                "gradient other than zero, so no rate suits it. Check the scale of the inputs and "
                "weights, or use a wider network."
            )
        return config.relative_rate * len(self.networks.x) / top

    def forecast(self, rate: float) -> Iterator[Row]:
        """Rows that depend on no step after s."""
        arms = [
            arm for arm in PREDICTORS if arm.name.removesuffix("_gap") in self._config.predictors
        ]
        bp_seen, bp = self._rolled_out(self._bp(), rate, arms)
        for draw, start in self._draws():
            seen, rule = self._rolled_out(start, rate, arms)
            fault = self._divergence(seen, bp_seen, rate)
            yield self._row(draw, LOOKAHEAD, "diverged", bool(fault), note=fault)
            yield self._row(draw, LOOKAHEAD, "rate", rate)
            if fault:
                yield from (
                    self._row(draw, arm, "gap", None, note=fault) for arm in (*arms, BASELINE)
                )
                continue
            yield self._row(draw, BASELINE, "gap", seen[-1] - bp_seen[-1])
            held = horizons(rule, bp)
            for arm in arms:
                yield from self._predicted(draw, arm, rule[arm.name], bp[arm.name], held[arm.name])
            ahead = rule[LOOKAHEAD.name].losses - bp[LOOKAHEAD.name].losses
            yield from self._curve(draw, LOOKAHEAD, np.append(seen - bp_seen, ahead[1:]))

    def measure(self, rate: float) -> Iterator[Row]:
        """Rows from training to the last step."""

        def trained(start: MlpState) -> Losses:
            return squared_losses(each.residual for each in start.descent(rate, self._config.steps))

        bp = trained(self._bp())
        for draw, start in self._draws():
            rule = trained(start)
            fault = self._divergence(rule, bp, rate)
            yield self._row(draw, TRUTH, "diverged", bool(fault), note=fault)
            yield self._row(draw, TRUTH, "gap", None if fault else rule[-1] - bp[-1], note=fault)
            if not fault:
                yield from self._curve(draw, TRUTH, rule - bp)

    @property
    def _config(self) -> ForecastConfig:
        return self.networks.config

    def _bp(self) -> MlpState:
        networks = self.networks
        return MlpState(networks.mlp(self.depth, self.width, self.init), networks.x, networks.y)

    def _draws(self) -> Iterator[tuple[int, MlpState]]:
        """Draws are numbered through, since no two initializations share one."""
        config, networks = self._config, self.networks
        mlp = networks.mlp(self.depth, self.width, self.init)
        for draw in range(config.draws):
            seed = derive_seed(config.seed, "feedback", self.depth, self.width, self.init, draw)
            start = MlpState(mlp, networks.x, networks.y, Feedback.drawn(config.rule, mlp, seed))
            yield self.init * config.draws + draw, start

    def _rolled_out(
        self, start: MlpState, rate: float, arms: list[Arm]
    ) -> tuple[Losses, dict[str, Rollout]]:
        seen = Observed(start, rate, self._config.observed, self._config.steps)
        return seen.losses, {arm.name: PREDICT[arm.name](seen) for arm in {*arms, RETANGENT}}

    def _predicted(
        self, draw: int, arm: Arm, rule: Rollout, bp: Rollout, held: int
    ) -> Iterator[Row]:
        steps, horizon = self._config.steps, self._config.observed + held
        gap = float(rule.losses[-1]) - float(bp.losses[-1])
        lost = None if math.isfinite(gap) else f"the rollout of {arm.name} overflowed"
        yield self._row(draw, arm, "gap", None if lost else gap, note=lost)
        yield self._row(draw, arm, "fallback", rule.fell_back or bp.fell_back)
        why = (
            f"step {steps} lies past the forecast's horizon, step {horizon}. Raise --observed, "
            "lower --steps, or train to the end with --measure"
        )
        yield self._row(
            draw, arm, "past-horizon", steps - horizon, note=why if horizon < steps else None
        )

    def _curve(self, draw: int, arm: Arm, gaps: Losses) -> Iterator[Row]:
        spaced = np.linspace(1, self._config.steps, _CURVE_POINTS).round().astype(int).tolist()
        for step in sorted({*spaced, self._config.observed}):
            yield self._row(draw, arm, "curve", gaps[step], step=step)

    def _divergence(self, rule: Losses, bp: Losses, rate: float) -> str | None:
        if not np.isfinite(bp[0]):
            return "the loss is not finite before any step; check the inputs' scale and the dtype"
        for name, losses in (("backprop", bp), (self._config.rule.upper(), rule)):
            if not (bounded := np.isfinite(losses) & (losses <= _DIVERGED * losses[0])).all():
                return (
                    f"{name} diverged by step {bounded.argmin()} at the rate {rate:.3g}; lower it"
                )
        return None

    def _row(self, draw: int, arm: Arm, metric: str, value: float | None, **more: Any) -> Row:
        return arm.columns | {
            "split": "test",
            "stratum": cell_name(self.depth, self.width),
            "depth": self.depth,
            "width": self.width,
            "seed": self.init,
            "draw": draw,
            "metric": metric,
            "value": None if value is None else float(value),
            **more,
        }
