"""Trains the adapters and the probe side by side, on the same batches from the same start."""

from collections.abc import Iterator, Mapping
from itertools import cycle

import torch
from torch import Tensor, nn

from nnassay._errors import InputError
from nnassay.assays.graft.activations import _arms as arms
from nnassay.assays.graft.activations._arms import Design
from nnassay.assays.graft.activations._fit import Fitted
from nnassay.assays.graft.activations._learners import Adapter, Probe
from nnassay.assays.graft.activations._pair import DONOR, UNRELATED, Pair
from nnassay.assays.graft.activations._reading import Reading
from nnassay.assays.graft.activations._scoring import count_classes, distillation_loss, label_loss
from nnassay.evidence import Arm
from nnassay.runs import Artifact, Job, Needs, Output

_PEAK_RATE = 0.02
_HELD_BYTES = 256 * 2**20

_UNRELATED_ADAPTER = arms.from_unrelated(arms.ADAPTER)
LEARNERS = (*arms.TRAINED, _UNRELATED_ADAPTER)


def train(pair: Pair, design: Design, job: Job, needs: Needs) -> Output:
    fitted = {donor.role: Fitted.of(needs["fit"], donor.role, pair) for donor in pair.donors}
    running = design.refitted if job.params["only_seen"] else design.arms
    learners = {}
    for arm in (each for each in LEARNERS if each in running):
        torch.default_generator.manual_seed(job.seed)
        learners[arm] = _untrained(arm, pair, fitted[DONOR])
    parameters = [each for learner in learners.values() for each in learner.parameters()]
    optimizer = torch.optim.Adam(parameters, _PEAK_RATE, fused=True)
    steps = pair.config.adapter_steps
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: _share_of_peak(step, steps)
    )
    for reading in _readings(pair, design, only_seen=job.params["only_seen"]):
        optimizer.zero_grad()
        for arm, learner in learners.items():
            with torch.enable_grad():
                # Naming the inputs keeps gradients out of the user's parameters.
                _loss(arm, learner, reading, fitted).backward(inputs=list(learner.parameters()))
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


def _readings(pair: Pair, design: Design, *, only_seen: bool) -> Iterator[Reading]:
    """A batch for each step, from the strata in turn. Each is read once, as far as room allows."""
    config = pair.config
    turns = cycle(
        cycle(list(items[: config.adapter_items].parts(config.batch_size)))
        for items in pair.strata.fitting(only_seen=only_seen).values()
    )
    held: dict[int, Reading] = {}
    room = _HELD_BYTES
    for _ in range(config.adapter_steps):
        part = next(next(turns))
        reading = held.get(id(part)) or Reading(pair, design, part.batch())
        if id(part) not in held and (size := reading.size) <= room:
            held[id(part)], room = reading, room - size
        yield reading


def _loss(arm: Arm, learner: nn.Module, reading: Reading, fitted: Mapping[str, Fitted]) -> Tensor:
    own, labels = reading.replay.state, reading.batch.labels
    if arm == arms.PROBE:
        loss = label_loss(learner(reading.states[DONOR], reading.real, labels), labels)
    elif arm == arms.ADAPTER_LABELS:
        loss = label_loss(reading.after(learner(own), 1), labels)
    elif arm == arms.ADAPTER_DISTILLED:
        loss = distillation_loss(reading.after(learner(own), 1), reading.taught, labels)
    else:
        role = UNRELATED if arm == _UNRELATED_ADAPTER else DONOR
        error = learner(own) - (fitted[role].mapped(reading.states[role]) - own)
        loss = (error[reading.real] / learner.get_buffer("spread")).square().mean()
    if loss is None:
        raise InputError(
            f"{arm.name} cannot learn from the batch of '{reading.batch.names[0]}', which has a "
            "label outside the output's classes. Correct it, or leave adapter out of treatments."
        )
    return loss
