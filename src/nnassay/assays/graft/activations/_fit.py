"""The fit stage: one streamed pass gives every map and the contrast, and then adapters train.

The contrast's directions are the eigenvectors of `C_target + δδᵀ - C_control`, where δ is the
donor's mean target state minus its mean control state. Along them, target states stray further
from the control's mean than control states do.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnassay._errors import InputError
from nnassay.assays.graft.activations import _design as arms
from nnassay.assays.graft.activations._design import Applicable
from nnassay.assays.graft.activations._pair import (
    DONOR,
    UNRELATED,
    Fitted,
    Pair,
    PairedStates,
    check_positions,
)
from nnassay.data.items import Items
from nnassay.evidence import Arm
from nnassay.maps import Streamed, fit_map
from nnassay.models import Tap, TappedModel, count_classes, distillation_loss, label_loss
from nnassay.runs import Artifact, Output

Link = tuple[TappedModel, Tap, Tap]
"""A donor, its tap, and the recipient's tap."""

_PEAK_RATE = 0.02
_HELD_BYTES = 256 * 2**20

_UNRELATED_ADAPTER = arms.from_unrelated(arms.ADAPTER)
LEARNERS = (*arms.TRAINED, _UNRELATED_ADAPTER)


def fit_maps(pair: Pair, applicable: Applicable, *, only_seen: bool) -> Output:
    links = [(donor, donor.tap, pair.recipient.tap) for donor in pair.donors]
    groups = pair.strata.fitting(only_seen=only_seen)
    if pair.strata.task_free:
        groups["task-free"] = pair.strata.task_free
    moments = {name: stream(pair, items, links) for name, items in groups.items()}
    arrays: dict[str, Any] = {}
    for i, donor in enumerate(pair.donors):
        found = _fitted(applicable, {name: each[i] for name, each in moments.items()})
        arrays |= {f"{donor.role}/{name}": each.numpy() for name, each in found.items()}
    return Output(arrays=arrays)


def stream(pair: Pair, items: Items, links: Sequence[Link]) -> list[Streamed]:
    """Each link's moments over the items. Each network runs once on each batch."""
    wanted: dict[TappedModel, dict[Tap, None]] = {pair.recipient: {}}
    for donor, source, target in links:
        wanted.setdefault(donor, {})[source] = wanted[pair.recipient][target] = None
    moments = [Streamed(source.width, target.width) for _, source, target in links]
    for batch in items.batches(pair.config.batch_size):
        states = {
            network: dict(zip(taps, network.states(batch.inputs, list(taps)), strict=True))
            for network, taps in wanted.items()
        }
        for (donor, source, target), so_far in zip(links, moments, strict=True):
            theirs, ours = states[donor][source], states[pair.recipient][target]
            check_positions(donor, theirs.shape[1:], ours.shape[1:])
            so_far.add(theirs[batch.real(theirs)], ours[batch.real(ours)])
    return moments


def map_arrays(name: str, kind: str, moments: Streamed) -> dict[str, Tensor]:
    fitted = fit_map(kind, moments)
    return {
        f"{name}/weight": fitted.weight,
        f"{name}/donor_mean": fitted.source_mean,
        f"{name}/recipient_mean": fitted.target_mean,
    }


def _fitted(applicable: Applicable, moments: dict[str, Streamed]) -> dict[str, Tensor]:
    target, control = moments["target"].source, moments["control"].source
    gap = target.mean - control.mean
    excess = target.covariance + gap.outer(gap) - control.covariance
    moments["target"].merge(moments["control"])
    rows = {"task": moments["target"], "task-free": moments.get("task-free", moments["control"])}
    arrays: dict[str, Tensor] = {}
    for arm in applicable.among(*arms.MAPS):
        kind, fitted_on = arms.MAPS[arm]
        arrays |= map_arrays(arm.name, kind, rows[fitted_on])
    weight = arrays[f"{arms.PRIMARY.name}/weight"]
    sides = {"donor": rows["task"].source, "recipient": rows["task"].target}
    return arrays | {
        f"{arms.STEERING.name}/vector": gap @ weight,
        f"{arms.SUBSPACE.name}/directions": torch.linalg.eigh(excess)[1].flip(1).T,
        **{f"{name}/mean": side.mean for name, side in sides.items()},
        **{f"{name}/spread": side.variance.sqrt() for name, side in sides.items()},
    }


def train_adapters(
    pair: Pair, applicable: Applicable, maps: Artifact, seed: int, *, only_seen: bool
) -> Output:
    """Trains the adapters and the probe side by side, on the same batches from the same start."""
    fitted = {donor.role: Fitted.of(maps, donor.role, pair) for donor in pair.donors}
    running = applicable.refitted if only_seen else applicable.arms
    learners = {}
    for arm in (each for each in LEARNERS if each in running):
        torch.default_generator.manual_seed(seed)
        learners[arm] = _untrained(arm, pair, fitted[DONOR])
    parameters = [each for learner in learners.values() for each in learner.parameters()]
    optimizer = torch.optim.Adam(parameters, _PEAK_RATE, fused=True)
    steps = pair.config.adapter_steps
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: _share_of_peak(step, steps)
    )
    for states in _training_batches(pair, applicable, only_seen=only_seen):
        optimizer.zero_grad()
        for arm, learner in learners.items():
            with torch.enable_grad():
                # Naming the inputs keeps gradients out of the user's parameters.
                _loss(arm, learner, states, fitted).backward(inputs=list(learner.parameters()))
        optimizer.step()
        schedule.step()
    return Output(
        arrays={
            f"{arm.name}/{name}": tensor.cpu().numpy()
            for arm, learner in learners.items()
            for name, tensor in learner.state_dict().items()
        }
    )


def trained(arm: Arm, pair: Pair, fitted: Fitted, artifact: Artifact) -> nn.Module:
    learner = _untrained(arm, pair, fitted)
    learner.load_state_dict(Fitted.of(artifact, arm.name, pair).arrays)
    return learner


def _untrained(arm: Arm, pair: Pair, fitted: Fitted) -> nn.Module:
    if arm != arms.PROBE:
        return Adapter(fitted, pair.config.adapter_width)
    batch = pair.strata.target.fit[:1].batch()
    return Probe(fitted, count_classes(pair.donor.output(batch.inputs), batch.labels))


def _share_of_peak(step: int, steps: int) -> float:
    """Up over the first tenth of the steps, and then down to zero."""
    return min(10 * (step + 1) / steps, 1 - step / steps)


def _training_batches(
    pair: Pair, applicable: Applicable, *, only_seen: bool
) -> Iterator[PairedStates]:
    """A batch for each step, from the strata in turn. Each is read once, as far as room allows."""
    config = pair.config
    turns = cycle(
        cycle(list(items[: config.adapter_items].parts(config.batch_size)))
        for items in pair.strata.fitting(only_seen=only_seen).values()
    )
    held: dict[int, PairedStates] = {}
    room = _HELD_BYTES
    for _ in range(config.adapter_steps):
        part = next(next(turns))
        states = held.get(id(part)) or PairedStates(
            pair, part.batch(), fast=not applicable.obstacle
        )
        if id(part) not in held and (size := states.size) <= room:
            held[id(part)], room = states, room - size
        yield states


def _loss(
    arm: Arm, learner: nn.Module, states: PairedStates, fitted: Mapping[str, Fitted]
) -> Tensor:
    own, labels = states.own, states.batch.labels
    if arm == arms.PROBE:
        loss = label_loss(learner(states.of[DONOR], states.real, labels), labels)
    elif arm == arms.ADAPTER_LABELS:
        loss = label_loss(states.after(learner(own), 1), labels)
    elif arm == arms.ADAPTER_DISTILLED:
        loss = distillation_loss(states.after(learner(own), 1), states.taught, labels)
    else:
        role = UNRELATED if arm == _UNRELATED_ADAPTER else DONOR
        error = learner(own) - (fitted[role].mapped(states.of[role]) - own)
        loss = (error[states.real] / learner.get_buffer("spread")).square().mean()
    if loss is None:
        raise InputError(
            f"{arm.name} cannot learn from the batch of '{states.batch.names[0]}', which has a "
            "label outside the output's classes. Correct it, or leave adapter out of treatments."
        )
    return loss


class _Standardised(nn.Module):
    """Reads states on the fit split's scale, so that one learning rate suits every network."""

    mean: Tensor
    spread: Tensor

    def __init__(self, fitted: Fitted, side: str) -> None:
        super().__init__()
        self.register_buffer("mean", fitted.part("mean", side).clone())
        self.register_buffer("spread", fitted.part("spread", side).clamp(min=1e-30))

    def standard(self, state: Tensor) -> Tensor:
        return (state - self.mean) / self.spread


class Adapter(_Standardised):
    """The step `spread · up(gelu(down((h - mean) / spread)))`, which starts at zero."""

    def __init__(self, fitted: Fitted, width: int) -> None:
        super().__init__(fitted, "recipient")
        self.down, self.up = nn.Linear(len(self.mean), width), nn.Linear(width, len(self.mean))
        for parameter in self.up.parameters():
            nn.init.zeros_(parameter)
        self.to(self.mean)

    def forward(self, state: Tensor) -> Tensor:
        return self.spread * self.up(functional.gelu(self.down(self.standard(state))))


class Probe(_Standardised):
    """Logits from the donor's state: at each position, or from their mean if an item has one."""

    def __init__(self, fitted: Fitted, classes: int) -> None:
        super().__init__(fitted, "donor")
        self.read = nn.Linear(len(self.mean), classes).to(self.mean)

    def forward(self, state: Tensor, real: Tensor, labels: Tensor) -> Tensor:
        if labels.shape != real.shape:
            weights = real.flatten(1)[..., None]
            state = (state.flatten(1, -2) * weights).sum(dim=1) / weights.sum(dim=1)
        return self.read(self.standard(state))
