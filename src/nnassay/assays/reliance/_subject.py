"""What is measured: a model under each arm, on the same batches of the same strata."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from nnassay._errors import blamed_on
from nnassay._seeds import derive_seed
from nnassay.assays.reliance import _arms as arms
from nnassay.assays.reliance._claims import heads_arm
from nnassay.assays.reliance._config import RelianceConfig
from nnassay.assays.reliance._modes import Mode
from nnassay.assays.reliance._restore import evaluating
from nnassay.assays.reliance._scores import Scores, head_scores, scores_of
from nnassay.assays.reliance._strata import Stratum
from nnassay.sites import place_of

Function = Callable[[Any, Any], Any]
"""A metric or a heads function: from a model and a batch."""

_Found = TypeVar("_Found")


@dataclass(frozen=True)
class Condition:
    """How one arm is run."""

    model: nn.Module
    metric: Function
    mode: Mode | None = None


@dataclass(frozen=True)
class Subject:
    """All that a worker needs.

    Attributes:
        conditions: By the arm's name.
        metric: What the rows call the metric.
        about: What the manifest says of the inputs, as its `config`, `hashes`, `details` and
            `notes` have it.
    """

    conditions: Mapping[str, Condition]
    strata: Mapping[str, Stratum]
    metric: str
    config: RelianceConfig
    heads: Function | None = None
    about: Mapping[str, Any] = field(default_factory=dict)

    def batches(self, span: range) -> Iterator[range]:
        size = self.config.batch_size
        return (span[start : start + size] for start in range(0, len(span), size))

    def rows(self, arm: str, stratum: str, span: range) -> list[dict[str, Any]]:
        """One arm's evidence on some items. The model is as it was afterwards."""
        shared = arms.BY_NAME[arm].columns | {"split": "test", "stratum": stratum}
        has_heads = self.heads and arm == heads_arm(list(self.conditions))
        rows: list[dict[str, Any]] = []
        with evaluating(self.conditions[arm].model):
            for batch in self.batches(span):
                rows += _rows(shared, batch, self.metric, self.scores(arm, stratum, batch))
                for head, scores in self.head_scores(stratum, batch).items() if has_heads else ():
                    rows += _rows(shared | {"head": head}, batch, arms.HEAD_ACCURACY, scores)
        return rows

    def scores(self, arm: str, stratum: str, batch: range) -> Scores:
        return self._call("metric", self.conditions[arm].metric, scores_of, arm, stratum, batch)

    def head_scores(self, stratum: str, batch: range) -> dict[str, Scores]:
        if self.heads is None:
            return {}
        arm = heads_arm(list(self.conditions))
        return self._call("heads function", self.heads, head_scores, arm, stratum, batch)

    def _call(
        self,
        name: str,
        function: Function,
        read: Callable[[Any, int], _Found],
        arm: str,
        stratum: str,
        indices: range,
    ) -> _Found:
        condition, items = self.conditions[arm], self.strata[stratum]
        # The seed leaves the arm out, so that a metric that samples stays paired.
        seed = derive_seed(self.config.seed, stratum, indices.start)
        torch.manual_seed(seed)
        device, _ = place_of(condition.model)
        batch = items.batch(indices, device)

        def call() -> _Found:
            torch.manual_seed(seed)
            when = f"in the arm '{arm}', on items {indices[0]} to {indices[-1]} of the stratum"
            with blamed_on(f"The {name}", "Correct it, and run again.", when=f"{when} '{stratum}'"):
                return read(function(condition.model, batch), len(indices))

        mode = condition.mode
        if mode is None:
            return call()
        if mode.mismatched:
            others = self._partners[stratum][indices].tolist()
            return mode.run(condition.model, items.batch(others, device), call)
        return mode.run(condition.model, batch, call)

    @cached_property
    def _partners(self) -> dict[str, Any]:
        """For each item of each stratum, another: the next in a random cycle."""
        partners = {}
        for name, stratum in self.strata.items():
            rng = np.random.default_rng(derive_seed(self.config.seed, name, "sham"))
            order = rng.permutation(len(stratum))
            partners[name] = np.roll(order, 1)[order.argsort()]
        return partners


def _rows(
    shared: dict[str, Any], batch: range, metric: str, scores: Scores
) -> Iterator[dict[str, Any]]:
    for i, index in enumerate(batch):
        row = shared | {"item": str(index)} | {name: of[i] for name, of in scores.texts.items()}
        for name, values in ({metric: scores.values} | scores.others).items():
            yield row | {"metric": name, "value": values[i]}
