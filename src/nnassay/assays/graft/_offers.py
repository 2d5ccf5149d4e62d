"""The vectors that each searched arm offers. To add a null: an arm, and a function here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch

from nnassay._seeds import derive_seed
from nnassay.assays.graft import _arms as arms
from nnassay.assays.graft._bridge import Bridge
from nnassay.assays.graft._search import Offer, Setting, Vectors
from nnassay.maps._random import as_long, normal, random_rotation


@dataclass(frozen=True)
class Materials:
    """What the arms are made from.

    Attributes:
        bank: Maps fitted on the task-free rows.
        task_rows: Maps fitted on the task's own prompts.
        own: The recipient's vectors, as [layer, width].
    """

    bank: Bridge
    task_rows: Bridge
    own: Vectors


def own_vector(own: Vectors) -> Offer:
    return lambda s: Vectors(own.state[s.donor_layer], own.contrast[s.donor_layer])


def sham_map(materials: Materials, seed: int) -> Offer:
    """A random rotation about the map's means, scaled to move the state as far as the map does."""
    bank = materials.bank
    rotation = random_rotation(seed, bank.task.state.shape[1], materials.own.state.shape[1])

    @cache
    def at(setting: Setting) -> Vectors:
        real = bank.carry(setting)
        state, contrast = (each[setting.donor_layer] for each in bank.task)
        turned = (state - real.source_mean).float() @ rotation
        return Vectors(
            real.target_mean + as_long(turned, real.task.state - real.target_mean),
            as_long(contrast @ rotation, real.task.contrast),
        )

    return lambda setting: at(replace(setting, strength=None))


def shuffled_pairs(materials: Materials, seed: int) -> Offer:
    """The identity ignores its rows and would be the graft itself, so Procrustes stands in."""

    @cache
    def shuffled(rows: int) -> Bridge:
        generator = torch.Generator().manual_seed(seed)
        return materials.bank.shuffled(torch.randperm(rows, generator=generator))

    def offer(setting: Setting) -> Vectors:
        bridge = shuffled(len(materials.bank.recipient(setting.recipient_layer).centred))
        kind = "procrustes" if setting.map == "identity" else setting.map
        return bridge.carry(replace(setting, map=kind)).task

    return offer


def random_vector(materials: Materials, seed: int) -> Offer:
    """A fresh direction for each layer and map, so that it has as many chances as the graft."""

    def offer(setting: Setting) -> Vectors:
        real = materials.bank.carry(setting).task
        labels = seed, setting.donor_layer, setting.recipient_layer, setting.map
        direction = normal(derive_seed(*labels), len(real.state))
        return Vectors(*(as_long(direction, each) for each in real))

    return offer


def intercept_only(materials: Materials, seed: int) -> Offer:
    """What every fitted map gives for an average donor state: the recipient's mean on the bank."""

    def offer(setting: Setting) -> Vectors:
        layer, own = setting.recipient_layer, materials.own
        mean = materials.bank.recipient(layer).mean
        return Vectors(mean, mean - (own.state[layer] - own.contrast[layer]))

    return offer


OFFERS: dict[str, Callable[[Materials, int], Offer]] = {
    arms.OWN_VECTOR.name: lambda materials, _: own_vector(materials.own),
    arms.GRAFT.name: lambda materials, _: lambda s: materials.bank.carry(s).task,
    arms.SHAM_MAP.name: sham_map,
    arms.SHUFFLED_PAIRS.name: shuffled_pairs,
    arms.RANDOM_VECTOR.name: random_vector,
    arms.UNRELATED_TASK.name: lambda materials, _: lambda s: materials.bank.carry(s).unrelated,
    arms.INTERCEPT.name: intercept_only,
    arms.TASK_ROWS.name: lambda materials, _: lambda s: materials.task_rows.carry(s).task,
}
