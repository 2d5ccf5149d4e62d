"""Judges how well one arm's values predict another's, row by row."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from nnassay import stats
from nnassay.stats import agreement
from nnassay.verdicts import _single
from nnassay.verdicts._claim import Claim, Finding, Verdict, with_interval
from nnassay.verdicts._wording import finding_for

_STATISTICS = {
    "mae": (agreement.mae, "mean absolute error"),
    "relative-mae": (agreement.relative_mae, "relative mean absolute error"),
    "correlation": (agreement.correlation, "correlation"),
    "within-correlation": (agreement.within_correlation, "correlation within cells"),
}
_BLOW_UP = 20
"""An error this many times the upper quartile is of a kind that a sample may miss altogether."""


class Paired(dict[str, stats.Floats]):
    """Each arm's values side by side, in clusters (the first unit) within cells (the strata)."""

    def __init__(self, rows: pd.DataFrame, units: Sequence[str]) -> None:
        keys = list(dict.fromkeys(["stratum", *units, stats.DRAW]))
        wide = rows.pivot(index=keys, columns="arm", values="value")
        super().__init__({arm: column.to_numpy(dtype=float) for arm, column in wide.items()})
        cells, self._names = wide.index.get_level_values(0).factorize()
        labels = wide.index.get_level_values(1).factorize()[0]
        self.clusters = stats.Clusters(cells, labels, units[0])

    @property
    def lone_cell(self) -> str | None:
        """A cell whose noise cannot be known, as it has one cluster."""
        return next(iter(self._names[self.clusters.sizes < 2]), None)


class AgreementCase:
    """A claim with an `agreement`, on its way to a finding."""

    def __init__(self, claim: Claim, paired: Paired) -> None:
        assert claim.agreement is not None
        self.claim, self._asked, self._paired = claim, claim.agreement, paired
        self._fault = self._unusable_rows() or self._undefined()

    @property
    def p_value(self) -> float:
        if self._fault or self.claim.kind == "estimate":
            return 1.0
        return _single.threshold_p(self.claim, self._jackknife)

    def finding(self, adjusted_p: float, family_size: int) -> Finding:
        claim = self.claim
        if self._fault:
            verdict = None if claim.kind == "estimate" else Verdict.INVALID
            return finding_for(claim, verdict, f"{self._subject} is undefined, as {self._fault}")
        if claim.kind == "threshold":
            worded = claim.model_copy(update={"subject": self._subject})
            found = _single.threshold(worded, self._jackknife, adjusted_p, family_size)
        else:
            found = self._estimate()
        return replace(found, reason=found.reason + self._warning())

    @property
    def _subject(self) -> str:
        if self._asked.statistic == "mae-ratio":
            return f"the error of '{self.claim.arm}' over that of '{self.claim.baselines[0]}'"
        return f"the {_STATISTICS[self._asked.statistic][1]} of '{self.claim.arm}'"

    @cached_property
    def _statistic(self) -> stats.Statistic:
        predicted, truth = self._paired[self.claim.arm], self._paired[self._asked.truth]
        if self._asked.statistic == "mae-ratio":
            return agreement.mae_ratio(predicted, truth, self._paired[self.claim.baselines[0]])
        return _STATISTICS[self._asked.statistic][0](predicted, truth)

    @cached_property
    def _jackknife(self) -> stats.Estimate:
        estimate = self._paired.clusters.jackknife(self._statistic)
        if (cell := self._paired.lone_cell) is not None:
            why = f"no interval, as the cell '{cell}' has one {estimate.unit} and needs two"
            return replace(estimate, method=why)
        return estimate

    def _estimate(self) -> Finding:
        value, (low, high, method) = self._paired.clusters.value(self._statistic), self._interval()
        reason = f"{self._subject} is {with_interval(value, low, high)}"
        found = finding_for(self.claim, None, f"{reason}, with {method}" if low is None else reason)
        n = len(self._paired.clusters)
        return replace(found, estimate=value, low=low, high=high, n=n, method=method)

    def _interval(self) -> tuple[float | None, float | None, str]:
        clusters, resamples = self._paired.clusters, self._asked.resamples
        if resamples and self._paired.lone_cell is None:
            low, high, defined = clusters.bootstrap(self._statistic, resamples, self._asked.seed)
            if high - low > 1e-12 * abs(high):
                method = f"percentile bootstrap over {clusters.unit}s within cells"
                some = f", from the {defined} of {resamples} resamples in which it is defined"
                return low, high, method + some if defined < resamples else method
            return None, None, "no interval, as the resamples give the same value"
        ends = self._jackknife.interval
        if ends[0] is None:
            return None, None, self._jackknife.method
        unscaled = self._statistic.unscaled
        return unscaled(ends[0]), unscaled(ends[1]), self._jackknife.method

    def _unusable_rows(self) -> str | None:
        for arm in self.claim.arms:
            if arm not in self._paired:
                return f"the evidence has no {self.claim.metric} rows of '{arm}'"
            if lost := int((~np.isfinite(self._paired[arm])).sum()):
                return f"'{arm}' has no finite value in {lost} of {len(self._paired[arm])} rows"
        return None

    def _undefined(self) -> str | None:
        statistic, truth = self._asked.statistic, self._asked.truth
        if statistic == "relative-mae":
            return self._mean_near_zero()
        if math.isfinite(self._paired.clusters.value(self._statistic)):
            return None
        if statistic == "mae-ratio":
            return f"'{self.claim.baselines[0]}' has no error"
        # A column correlates with itself unless it is the constant one.
        itself = _STATISTICS[statistic][0](self._paired[truth], self._paired[truth])
        constant = truth if math.isnan(self._paired.clusters.value(itself)) else self.claim.arm
        return (
            f"'{constant}' is constant{'' if statistic == 'correlation' else ' within each cell'}"
        )

    def _mean_near_zero(self) -> str | None:
        """Says so if the mean is lost in its own noise, or among values of both signs."""
        truth = self._paired[self._asked.truth]
        noise = self._paired.clusters.jackknife(agreement.mean(truth)).variance_at
        floor = max(2 * math.sqrt(noise(0)) if noise else 0, 0.01 * np.abs(truth).mean())
        if abs(truth.mean()) > floor:
            return None
        return f"the mean of '{self._asked.truth}' ({truth.mean():z.3g}) is too near zero"

    def _warning(self) -> str:
        for arm in (self.claim.arm, *self.claim.baselines):
            errors = np.abs(self._paired[arm] - self._paired[self._asked.truth])
            usual = np.quantile(errors, 0.75, method="lower")
            if usual and (count := int((errors > _BLOW_UP * usual).sum())):
                return (
                    f" Beware: '{arm}' blows up in {count} of {len(errors)} rows, with an error "
                    f"over {_BLOW_UP} times its upper quartile, and no interval holds then."
                )
        return ""
