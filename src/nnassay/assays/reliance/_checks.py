"""Checks of the switch: that it changes the logits, and that it changes them back."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from nnassay._errors import InputError
from nnassay.assays.reliance import _arms as arms
from nnassay.assays.reliance._outputs import differ, watched
from nnassay.assays.reliance._restore import evaluating
from nnassay.assays.reliance._subject import Subject

_TRIAL_ITEMS = 3


def trial(subject: Subject) -> dict[str, str]:
    """Runs each arm on a few items, so that a faulty switch or metric stops the run at once.

    Returns:
        For each arm, a figure that sums up its outputs. Code cannot be hashed in full, so this is
        what tells a changed switch from the one that a folder was started with.
    """
    stratum, batch = next(_first_items(subject))
    start = _observed(subject, arms.ON.name, stratum, batch)
    behaviour = {}
    for arm, condition in subject.conditions.items():
        seen = start if arm == arms.ON.name else _observed(subject, arm, stratum, batch)
        behaviour[arm] = f"{sum(float(each.abs().mean()) for each in seen):.3g}"
        if condition.mode and differ(start, _observed(subject, arms.ON.name, stratum, batch)):
            raise InputError(
                f"The model gives other outputs after the {condition.mode.name} than before it. "
                "Make it undo its change on the way out; or if the model samples with a generator "
                "other than torch's own, seed that in the metric."
            )
    return behaviour


def head_names(subject: Subject) -> dict[str, list[str]]:
    """The heads that each stratum has."""
    with evaluating(subject.conditions[arms.ON.name].model):
        return {name: list(subject.head_scores(name, few)) for name, few in _first_items(subject)}


def is_idle(subject: Subject) -> bool:
    """Whether the switch changes no logit and no score on any item. It stops at the first."""
    every_batch = (
        (name, batch)
        for name, stratum in subject.strata.items()
        for batch in subject.batches(range(len(stratum)))
    )
    return not any(
        differ(*(_observed(subject, arm.name, name, batch) for arm in (arms.ON, arms.OFF)))
        for name, batch in chain(_first_items(subject), every_batch)
    )


def _first_items(subject: Subject) -> Iterator[tuple[str, range]]:
    most = min(_TRIAL_ITEMS, subject.config.batch_size)
    return ((name, range(len(stratum))[:most]) for name, stratum in subject.strata.items())


def _observed(subject: Subject, arm: str, stratum: str, batch: range) -> list[Tensor]:
    """The scores count too, since a metric may call a method other than `forward`."""
    model = subject.conditions[arm].model
    with evaluating(model), watched(model) as sketches:
        scores = subject.scores(arm, stratum, batch)
    return [*sketches, torch.tensor(scores.values)]
