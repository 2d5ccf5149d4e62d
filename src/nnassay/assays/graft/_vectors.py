"""The vector that each arm applies. To add a null: an arm, and a function in `SOURCES`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnassay._seeds import derive_seed
from nnassay.assays.graft import _design as arms
from nnassay.evidence import Arm
from nnassay.experiments.bank import LayerMaps
from nnassay.lm import Edit
from nnassay.maps import normal, random_rotation, with_norm_of
from nnassay.runs import Artifact


class Route(NamedTuple):
    """From a donor's layer to a recipient's, by a kind of map."""

    donor_layer: Any
    recipient_layer: int
    map: Any

    @classmethod
    def of(cls, setting: Mapping[str, Any]) -> "Route":
        return cls(*(setting[name] for name in cls._fields))

    def at(self, strength: float | None) -> dict[str, Any]:
        """The setting that adds the contrast at this strength or, for None, replaces the state."""
        mode = "replace" if strength is None else "add"
        return self._asdict() | {"strength": strength, "mode": mode}


class TaskVector(NamedTuple):
    """A state to put in place, and a contrast to add."""

    state: Tensor
    contrast: Tensor

    @classmethod
    def stored(cls, artifact: Artifact, prefix: str = "") -> "TaskVector":
        return cls(*(torch.from_numpy(artifact[f"{prefix}{part}"]) for part in cls._fields))

    def row(self, index: Any) -> "TaskVector":
        """Of one layer, or one draw."""
        return TaskVector(self.state[index], self.contrast[index])

    def edit(self, setting: Mapping[str, Any]) -> Edit:
        replaces = setting["strength"] is None
        vector = self.state if replaces else setting["strength"] * self.contrast
        return Edit(setting["recipient_layer"], vector.float(), replaces)


VectorSource = Callable[[Route], TaskVector]
"""Returns one draw's task vector for any route."""


class Mapped(NamedTuple):
    """The task's vector and the unrelated task's after a map, and the map's two means."""

    task: TaskVector
    unrelated: TaskVector
    source_mean: Tensor
    target_mean: Tensor


class MappedVectors:
    """The donor's vectors, as [layer, width], through any map. It keeps these and not the maps."""

    def __init__(self, maps: LayerMaps, task: TaskVector, unrelated: TaskVector) -> None:
        self.maps, self.task, self.unrelated = maps, task, unrelated
        self._known: dict[Route, Mapped] = {}

    def __call__(self, route: Route) -> Mapped:
        if route not in self._known:
            fitted = self.maps.fit(*route)
            parts = (*self.task.row(route.donor_layer), *self.unrelated.row(route.donor_layer))
            vectors = torch.stack(parts).double()
            vectors[::2] -= fitted.source_mean
            moved = fitted.linear(vectors)
            moved[::2] += fitted.target_mean
            means = fitted.source_mean, fitted.target_mean
            self._known[route] = Mapped(TaskVector(*moved[:2]), TaskVector(*moved[2:]), *means)
        return self._known[route]


@dataclass(frozen=True)
class Fitted:
    """What the fit stage gave a donor and a recipient.

    Attributes:
        bank: By maps fitted on the task-free rows.
        task_rows: By maps fitted on the task's own prompts.
        own: The recipient's vectors, as [layer, width].
    """

    bank: MappedVectors
    task_rows: MappedVectors
    own: TaskVector


def own_vector(own: TaskVector) -> VectorSource:
    return lambda route: own.row(route.donor_layer)


def sham_map(fitted: Fitted, seed: int) -> VectorSource:
    """A random rotation about the map's means, scaled to move the state as far as the map does."""
    bank = fitted.bank
    rotation = random_rotation(seed, bank.task.state.shape[1], fitted.own.state.shape[1])

    @cache
    def source(route: Route) -> TaskVector:
        real, (state, contrast) = bank(route), bank.task.row(route.donor_layer)
        turned = (state - real.source_mean).float() @ rotation
        return TaskVector(
            real.target_mean + with_norm_of(turned, real.task.state - real.target_mean),
            with_norm_of(contrast @ rotation, real.task.contrast),
        )

    return source


def shuffled_pairs(fitted: Fitted, seed: int) -> VectorSource:
    """The identity ignores its rows and would be the graft itself, so Procrustes stands in."""
    bank = fitted.bank

    @cache
    def shuffled(rows: int) -> MappedVectors:
        return MappedVectors(bank.maps.shuffled(seed, rows), bank.task, bank.unrelated)

    def source(route: Route) -> TaskVector:
        mapped = shuffled(len(bank.maps.recipient(route.recipient_layer).centred))
        return mapped(route._replace(map="procrustes") if route.map == "identity" else route).task

    return source


def random_vector(fitted: Fitted, seed: int) -> VectorSource:
    """A fresh direction for each layer and map, so that it has as many chances as the graft."""

    def source(route: Route) -> TaskVector:
        real = fitted.bank(route).task
        direction = normal(derive_seed(seed, *route), len(real.state))
        return TaskVector(*(with_norm_of(direction, each) for each in real))

    return source


def intercept_only(fitted: Fitted, seed: int) -> VectorSource:
    """What every fitted map gives for an average donor state: the recipient's mean on the bank."""

    def source(route: Route) -> TaskVector:
        mean = fitted.bank.maps.recipient(route.recipient_layer).mean
        own = fitted.own.row(route.recipient_layer)
        return TaskVector(mean, mean - (own.state - own.contrast))

    return source


SOURCES: dict[Arm, Callable[[Fitted, int], VectorSource]] = {
    arms.GRAFT: lambda fitted, _: lambda route: fitted.bank(route).task,
    arms.SHAM_MAP: sham_map,
    arms.SHUFFLED_PAIRS: shuffled_pairs,
    arms.RANDOM_VECTOR: random_vector,
    arms.UNRELATED_TASK: lambda fitted, _: lambda route: fitted.bank(route).unrelated,
    arms.INTERCEPT: intercept_only,
    arms.TASK_ROWS: lambda fitted, _: lambda route: fitted.task_rows(route).task,
}
"""For each searched arm that needs the donor: its vectors, from the fit and one draw's seed."""


def scrambled(arm: Arm, donor: Artifact, graft: Artifact, count: int, seed: int) -> VectorSource:
    """The graft's own map, fed the wrong donor state, drawn anew for each of `count` items."""
    vectors, rng = TaskVector.stored(donor), np.random.default_rng(seed)
    layer = graft.facts["donor_layer"]
    if arm == arms.SHUFFLED_QUERY:
        queries = torch.from_numpy(donor["queries"])[layer]
        states = queries[rng.integers(len(queries), size=count)]
        contrasts = states - (vectors.state[layer] - vectors.contrast[layer])
    else:
        others = [each for each in range(len(vectors.state)) if each != layer]
        states, contrasts = vectors.row(torch.from_numpy(rng.choice(others, size=count)))
    weight, source_mean, target_mean = (
        torch.from_numpy(graft[f"map_{name}"]) for name in ("weight", "source_mean", "target_mean")
    )
    mapped = TaskVector((states - source_mean) @ weight + target_mean, contrasts @ weight)
    return lambda _: mapped
