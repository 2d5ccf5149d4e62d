"""The test stage: every arm on the test split, batch by batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from nnassay._seeds import derive_seed
from nnassay.assays.graft.activations import _arms as arms
from nnassay.assays.graft.activations import _grafts, _training, _weights
from nnassay.assays.graft.activations._arms import Design
from nnassay.assays.graft.activations._fit import Fitted
from nnassay.assays.graft.activations._network import Network
from nnassay.assays.graft.activations._pair import DONOR, Pair
from nnassay.assays.graft.activations._reading import Reading
from nnassay.evidence import Arm
from nnassay.runs import Job, Needs, Output
from nnassay.sites import Site, capture, edit

Trial = tuple[Arm, int | None, Callable[[Reading], Any]]
"""An arm, its draw if it is random, and its output for a batch."""


def test(pair: Pair, design: Design, job: Job, needs: Needs) -> Output:
    only_seen = job.params["only_seen"]
    running = design.refitted if only_seen else design.arms
    strata = pair.strata.seen_test if only_seen else pair.strata.split("test")
    assert strata is not None
    trials = list(_Trials(pair, design, running, needs, job.seed))
    rows = []
    for stratum, items in strata.items():
        for batch in items.batches(pair.config.batch_size):
            reading = Reading(pair, design, batch, design.layers)
            shared = job.params["columns"] | {"split": "test", "stratum": stratum}
            for arm, draw, output in trials:
                rows += pair.rows(arm, output(reading), batch, draw=draw, **shared)
    return Output(rows)


def skipping(network: Network, paths: Sequence[str], inputs: Any, state: Tensor) -> Any:
    """The output with this state at the site, and each of these modules passing its input on."""
    with ExitStack() as stack:
        stack.enter_context(network.holding(network.tap, state))
        entries = [Site(path, side="input") for path in paths]
        seen = stack.enter_context(capture(network.model, entries))
        for entry in entries:
            stack.enter_context(edit(network.model, {entry.path: lambda _, at=entry: seen[at]}))
        return network.output(inputs)


class _Trials:
    """All that is tested, with each random null drawn before the first batch."""

    def __init__(
        self, pair: Pair, design: Design, running: Sequence[Arm], needs: Needs, seed: int
    ) -> None:
        self.pair, self.design, self.running = pair, design, running
        self.needs, self.seed = needs, seed
        self.fitted = {each.role: Fitted.of(needs["fit"], each.role, pair) for each in pair.donors}

    def __iter__(self) -> Iterator[Trial]:
        yield arms.BASELINE, None, lambda reading: reading.replay.output
        yield arms.DONOR, None, lambda reading: reading.taught
        for treatment in arms.TREATMENTS:
            named = (treatment, arms.from_unrelated(treatment))
            for arm, donor in zip(named, self.pair.donors, strict=False):
                if arm in self.running:
                    yield arm, None, self._treated(arm, treatment, donor)
        for arm, null in _grafts.NULLS.items():
            for draw in range(self.pair.config.draws) if arm in self.running else ():
                seed = derive_seed(self.seed, arm.name, draw)
                step = null(self.fitted[DONOR], self.design.rank, seed)
                yield arm, draw, partial(self._grafted, step, DONOR)
        for path in self.design.layers:
            if arms.from_layer(path) in self.running:
                yield arms.from_layer(path), None, partial(self._from_layer, path)
        for arm in (arms.ADAPTER_LABELS, arms.ADAPTER_DISTILLED):
            if arm in self.running:
                yield arm, None, self._adapted(arm, strength=1)
        if arms.PROBE in self.running:
            probe = self._trained(arms.PROBE)
            yield arms.PROBE, None, lambda r: probe(r.states[DONOR], r.real, r.batch.labels)
        if arms.SKIPPING in self.running:
            yield arms.SKIPPING, None, self._skipping

    def _treated(self, arm: Arm, treatment: Arm, donor: Network) -> Callable[[Reading], Any]:
        pair = self.pair
        if treatment in arms.WEIGHTS:
            weights = _weights.borrowed(treatment, donor, pair.recipient, pair.config)
            return lambda reading: pair.recipient.output(reading.batch.inputs, weights)
        if treatment == arms.ADAPTER:
            return self._adapted(arm, pair.config.strength)
        step = _grafts.treatment(treatment, self.fitted[donor.role], self.design.rank)
        return partial(self._grafted, step, donor.role)

    def _trained(self, arm: Arm) -> Callable[..., Tensor]:
        return _training.trained(arm, self.pair, self.fitted[DONOR], self.needs["train"])

    def _adapted(self, arm: Arm, strength: float) -> Callable[[Reading], Any]:
        adapter = self._trained(arm)
        return lambda reading: reading.after(adapter(reading.replay.state), strength)

    def _grafted(self, step: _grafts.Step, role: str, reading: Reading) -> Any:
        met = reading.meeting(self.fitted[role], reading.states[role])
        return reading.after(step(met), self.pair.config.strength)

    def _from_layer(self, path: str, reading: Reading) -> Any:
        step = self.fitted[DONOR].mapped(reading.layers[path]) - reading.replay.state
        return reading.after(step, self.pair.config.strength)

    def _skipping(self, reading: Reading) -> Any:
        config, mapped = self.pair.config, self.fitted[DONOR].mapped(reading.states[DONOR])
        state = reading.replay.state.lerp(mapped, config.strength)
        return skipping(self.pair.recipient, config.skip, reading.batch.inputs, state)
