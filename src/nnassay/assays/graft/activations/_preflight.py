"""Tries the networks and reads the items before any long work: what is refused, and what runs."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from nnassay._errors import InputError, first_line
from nnassay._seeds import digest
from nnassay.assays.graft.activations import _design as arms
from nnassay.assays.graft.activations._design import Applicable
from nnassay.assays.graft.activations._grafts import ablated, misfit, shuffled, skipping
from nnassay.assays.graft.activations._pair import Pair, check_positions
from nnassay.data.items import Batch, Items
from nnassay.evidence import Arm
from nnassay.maps import normal, with_norm_of
from nnassay.models import (
    TappedPass,
    check_labels,
    count_classes,
    distillation_loss,
    label_loss,
    logits_in,
    not_classes,
    watched,
)
from nnassay.sites import Site, capture

_SAMPLE = 8
_PROBE_ITEMS, _PROBE_OUTPUTS = 32, 64


def applicable_arms(pair: Pair) -> Applicable:
    """Raises `InputError` if the primary graft, or an option that was asked for, cannot run."""
    _check_data(pair)
    preflight = _Preflight(pair)
    preflight.check_site_matters()
    preflight.check_options()
    faults = {arm: preflight.fault(arm) for arm in _wanted(pair)}
    if faults[arms.PRIMARY]:
        raise InputError(f"No map can be fitted, as {faults[arms.PRIMARY]}.")
    treatments = [arm for arm in arms.TREATMENTS if arm in faults and not faults[arm]]
    others = {path: tap for path, tap in pair.donor.taps.items() if tap != pair.donor.tap}
    layers = tuple(path for path, tap in others.items() if tap.shape == pair.donor.tap.shape)
    left_out = {arm.name: fault for arm, fault in faults.items() if fault}
    if not pair.unrelated:
        left_out["unrelated donor"] = "none was given"
    if not layers:
        left_out["shuffled-layer"] = "donor_layers names no other layer of the site's shape"
    for path, tap in pair.recipient.taps.items():
        if apart := [name for name, own in pair.donor.taps.items() if not own.pairs_with(tap)]:
            left_out[f"the sweep from {', '.join(apart)} into {path}"] = "their positions differ"
    running = [
        arms.BASELINE,
        arms.DONOR,
        *(arm for arm, fault in faults.items() if not fault),
        *map(arms.from_layer, layers),
        *map(arms.from_unrelated, treatments if pair.unrelated else ()),
    ]
    return Applicable(tuple(running), left_out, layers, _rank(pair), preflight.obstacle())


def _wanted(pair: Pair) -> Iterator[Arm]:
    treatments = [arm for arm in arms.TREATMENTS if arm.name in pair.config.treatments]
    yield from treatments
    yield from (null for each in treatments for null in arms.RANDOM_NULLS.get(each, ()))
    if arms.ADAPTER in treatments:
        yield from (arms.ADAPTER_LABELS, arms.ADAPTER_DISTILLED, arms.PROBE)
    if pair.config.skip:
        yield arms.SKIPPING


def _rank(pair: Pair) -> int:
    widest = min(pair.donor.tap.width, pair.recipient.tap.width)
    if (pair.config.rank or 0) > widest:
        raise InputError(f"The rank cannot be {pair.config.rank}. The narrower state has {widest}.")
    return pair.config.rank or max(1, widest // 4)


def _check_data(pair: Pair) -> None:
    for donor in pair.donors:
        check_positions(donor, donor.tap.shape, pair.recipient.tap.shape)
    if pair.unrelated and pair.unrelated.tap.width != pair.donor.tap.width:
        raise InputError(
            f"The unrelated donor has {pair.unrelated.tap.width} features at the site, and the "
            f"donor {pair.donor.tap.width}. Give one of the donor's architecture."
        )
    for stratum, _, items in pair.strata.parts():
        for network in (*pair.donors, pair.recipient):
            network.tried(items[:_SAMPLE].batch().inputs, [network.tap.site], items.name)
        batch = items[:_SAMPLE].batch()
        for network in (pair.donor, pair.recipient) if stratum != "task-free" else ():
            output = network.output(batch.inputs)
            if pair.metric.function is None and not not_classes(logits_in(output), batch.labels):
                check_labels(batch.labels, count_classes(output, batch.labels), batch.names)
            pair.metric(output, batch.labels, len(batch.names))


class _Preflight:
    """One small batch through both networks."""

    def __init__(self, pair: Pair) -> None:
        self.pair, self.batch = pair, pair.strata.target.fit[:_SAMPLE].batch()
        self.plain = TappedPass(pair.recipient, pair.recipient.tap, self.batch.inputs, fast=False)
        own = self.plain.state
        self.moved = own + with_norm_of(normal(0, *own.shape).to(own), own.abs() + 1e-3)

    def check_site_matters(self) -> None:
        # An output of hard labels may need a state far out before it moves.
        outputs = (self.plain.under(self.moved * scale) for scale in (1, -30))
        if not any(_distance(output, self.plain.output) for output in outputs):
            raise InputError(
                f"Noise at '{self.pair.recipient.tap.site.path}' leaves the recipient's output as "
                "it was, so no graft there could show. Choose a site that the output depends on."
            )

    def check_options(self) -> None:
        pair, inputs, config = self.pair, self.batch.inputs, self.pair.config
        for path in config.skip:
            if not self._is_above(path):
                raise InputError(
                    f"The recipient's '{path}' does not come after the site, so skipping it would "
                    "say nothing of the graft. Name modules above the site."
                )
        if config.skip:
            try:
                skipping(pair.recipient, config.skip, inputs, self.moved)
            except InputError as error:
                raise InputError(f"The recipient cannot skip {config.skip}. {error}") from None
        if config.ablate is not None:
            _, intact = pair.donor.read(inputs, [pair.donor.tap])
            with ablated(pair):
                _, lesioned = pair.donor.read(inputs, [pair.donor.tap])
            if _distance(intact, lesioned) == 0:
                raise InputError(
                    f"Ablating '{config.ablate}' leaves the donor's state at the site as it was, "
                    "so there is nothing to rescue. Ablate a module below the site."
                )

    def _is_above(self, path: str) -> bool:
        entry = Site(path, side="input")
        seen = []
        for state in (self.plain.state, self.moved):
            with capture(self.pair.recipient.model, [entry]) as held:
                self.plain.under(state)
            seen.append(held[entry])
        return _distance(*seen) > 0

    def obstacle(self) -> str | None:
        """Says why the part below the site cannot be replayed, if so."""
        if not self.pair.config.fast:
            return "fast=False"
        recipient = self.pair.recipient
        try:
            replay = TappedPass(recipient, recipient.tap, self.batch.inputs, fast=True)
            # A second graft shows whether the first left anything behind.
            states = (self.moved, self.plain.state)
            same = all(_distance(replay.under(s), self.plain.under(s)) == 0 for s in states)
        except Exception as error:
            return f"replaying its lower part failed ({first_line(error)})"
        return None if same else "replaying its lower part changed its output"

    def fault(self, arm: Arm) -> str | None:
        """Says why the arm cannot run, if so."""
        pair = self.pair
        widths = pair.donor.tap.width, pair.recipient.tap.width
        if arm == arms.IDENTITY:
            return (
                None if len(set(widths)) == 1 else "the widths differ ({} and {})".format(*widths)
            )
        if arm in arms.MAPS:
            return self._too_few_rows(arms.MAPS[arm][1], max(widths))
        if arm in arms.WEIGHTS:
            misfits = (misfit(arm, d, pair.recipient, pair.config) for d in pair.donors)
            return next(filter(None, misfits), None)
        if arm == arms.SHUFFLED_TOKENS:
            return self._no_order()
        if arm in (arms.ADAPTER_LABELS, arms.ADAPTER_DISTILLED):
            return self._no_loss(arm)
        return self._no_probe() if arm == arms.PROBE else None

    def _too_few_rows(self, fitted_on: str, width: int) -> str | None:
        strata = self.pair.strata
        groups = [strata.task_free or strata.control.fit]
        if fitted_on == "task":
            groups = list(strata.fitting(only_seen=True).values())
        rows = sum(self._count_rows(items, width) for items in groups)
        if rows > width:
            return None
        return (
            f"there are {rows} {fitted_on} rows to fit on, and a map between states of width "
            f"{width} needs more than that many. Give more items"
            f"{', or unlabelled inputs as task_free' if fitted_on == 'task-free' else ''}"
        )

    def _count_rows(self, items: Items, enough: int) -> int:
        """Counts no further than it must."""
        recipient, rows = self.pair.recipient, 0
        if prod(recipient.tap.shape[:-1]) == 1:
            return len(items)
        for batch in items.batches(_SAMPLE):
            rows += int(batch.real(recipient.states(batch.inputs, [recipient.tap])[0]).sum())
            if rows > enough:
                break
        return rows

    def _no_order(self) -> str | None:
        tap, own = self.pair.recipient.tap, self.plain.state
        if own.ndim != 3 or tap.axes[1] != 2 or own.shape[1] == 1:
            return "the state is not a sequence of tokens"
        # The recipient's own states may be alike at every position, where it lacks the skill.
        moved = self.plain.under(self.moved)
        mixed = self.plain.under(shuffled(self.moved, self.batch.real(own), 0))
        rounding = max(10 * torch.finfo(self.pair.recipient.dtype).eps, 1e-4)
        if _distance(mixed, moved) <= rounding * _distance(moved, self.plain.output):
            return "the recipient ignores the order of tokens above the site"
        return None

    def _no_loss(self, arm: Arm) -> str | None:
        labels, taught = self.batch.labels, self.pair.donor.output(self.batch.inputs)
        with torch.enable_grad():
            state = self.moved.clone().requires_grad_()
            try:
                output = self.plain.under(state)
                if arm == arms.ADAPTER_LABELS:
                    loss = label_loss(output, labels)
                else:
                    loss = distillation_loss(output, taught, labels)
                if loss is None:
                    return "the recipient's output has no standard loss against what it would learn"
                torch.autograd.grad(loss, state)
            except RuntimeError as error:
                return f"no gradient reaches the site ({first_line(error)})"
        return None

    def _no_probe(self) -> str | None:
        if self.pair.metric.function is not None:
            return "a probe gives bare logits, which only the default metric is sure to take"
        if self.batch.labels.shape[1:] not in ((), self.plain.state.shape[1:-1]):
            return "the labels are neither one for each item nor one for each position"
        return None


def _distance(first: Any, second: Any) -> float:
    """The largest difference between two outputs' tensors."""
    tensors = ([t for t in tree_leaves(each) if isinstance(t, Tensor)] for each in (first, second))
    gaps = [a * 1.0 - b * 1.0 for a, b in zip(*tensors, strict=True)]
    return max((float(gap.nan_to_num(0).abs().max()) for gap in gaps if gap.numel()), default=1.0)


def scan(pair: Pair) -> tuple[dict[str, str], list[str]]:
    """The hash of each stratum, and notes on it.

    Raises:
        InputError: A label cannot be scored.
    """
    classes = _fewest_classes(pair)
    hashes: dict[str, str] = {}
    tested: Counter[int] = Counter()
    repeated = 0
    for stratum, split, items in sorted(pair.strata.parts(), key=lambda part: part[1] != "test"):
        for batch in items.batches(pair.config.batch_size):
            hashes[f"{stratum} data"] = digest(hashes.get(f"{stratum} data"), batch.digest)
            if classes and stratum != "task-free":
                check_labels(batch.labels, classes, batch.names)
            if split == "test" and stratum in ("target", "control"):
                tested.update(_fingerprints(batch))
            elif split == "fit":
                repeated += sum(tested.pop(each, 0) for each in _fingerprints(batch))
    leak = (
        f"{repeated} test items have the same inputs as an item that was fitted on, which may "
        "flatter the maps and adapters."
    )
    return hashes, [leak] if repeated else []


def _fewest_classes(pair: Pair) -> int | None:
    """None under a metric of the user's, whose labels may be anything."""
    if pair.metric.function is not None:
        return None
    batch = pair.strata.target.fit[:1].batch()
    networks = (pair.donor, pair.recipient)
    return min(count_classes(each.output(batch.inputs), batch.labels) for each in networks)


def _fingerprints(batch: Batch) -> Iterator[int]:
    count = len(batch.names)
    parts = [
        part.cpu().reshape(count, -1).contiguous().view(torch.uint8).numpy()
        for part in tree_leaves(batch.inputs)
        if isinstance(part, Tensor) and part.shape[:1] == (count,)
    ]
    return (hash(tuple(line.tobytes() for line in lines)) for lines in zip(*parts, strict=True))


def probes(pair: Pair) -> dict[str, list[float | None]]:
    """Each network's outputs and scores on items from across both strata, for a resume to check."""
    found: dict[str, list[float | None]] = {}
    for items in pair.strata.fitting().values():
        for batch in items.spread(_PROBE_ITEMS).batches(pair.config.batch_size):
            for network in (*pair.donors, pair.recipient):
                own = found.setdefault(f"the {network.role}", [])
                with watched(network.model) as sketches:
                    output, (state,) = network.read(batch.inputs, [network.tap])
                    # A graft takes the recipient where its own states never go.
                    with network.holding(network.tap, state.roll(1, -1)):
                        network.output(batch.inputs)
                for each in (state.flatten(1).mean(dim=1), *sketches):
                    own += each[:: max(1, len(each) // _PROBE_OUTPUTS)].tolist()
                if network is not pair.unrelated:
                    scores = pair.metric(output, batch.labels, len(batch.names))
                    found.setdefault(f"the metric, on the {network.role}", []).extend(scores)
    return found
