"""Each construction on seeded random targets."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from nnassay.assays.gradients.constructions import FloatNetwork
from nnassay.assays.gradients.constructions._units import Array
from nnassay.studies.floating_point._claims import BANDED, SILENCED, ZERO

DOMAINS = ("grid", "random", "adjacent floats")
_HOST = (1, *[8] * 8, 1)


@dataclass(frozen=True)
class Case:
    """A network, and the value and gradient that it should have at each x and upstream y."""

    network: FloatNetwork
    activation: str
    x: Array
    y: Array
    values: Array
    gradients: Array


def case_of(
    construction: str, form: str, activation: str, domain: str, count: int, rng: np.random.Generator
) -> Case:
    """`count` is that of the points, or for Theorem 3.2 of the bands."""
    kind: dict[str, Any] = {"activation": activation, "dtype": form}
    x = _points(domain, count, form, rng)
    values, gradients, y = (_within_a_thousand(count, form, rng) for _ in range(3))
    if construction == BANDED:
        lowest = -(count // 2)
        network = FloatNetwork.banded(gradients, lowest=lowest, **kind)
        edges = (2.0 ** (lowest + np.arange(count + 1))).astype(form)
        inside = (edges[:-1] * rng.uniform(1.01, 1.99, count)).astype(form)
        y = np.hstack([inside, np.nextafter(edges[:-1], edges[1:]), edges[1:]])
        y, x = np.hstack([y, -y]), rng.uniform(-1, 1, 6 * count).astype(form)
        return Case(network, activation, x, y, 0 * x, np.sign(y) * np.tile(gradients, 6))
    if construction == SILENCED:
        layers = [
            (rng.normal(size=(after, before)) * (2 / before) ** 0.5, rng.normal(0.2, 0.2, after))
            for before, after in pairwise(_HOST)
        ]
        host = FloatNetwork(layers, **kind)
        return Case(host.silenced(x), activation, x, y, host.evaluate(x)[0], 0 * x)
    values = 0 * values if construction == ZERO else values
    network = FloatNetwork.through(x, values, gradients, upstream=y, **kind)
    return Case(network, activation, x, y, values, gradients)


def _points(domain: str, count: int, form: str, rng: np.random.Generator) -> Array:
    if domain == "grid":
        return np.linspace(-1, 1, count, dtype=form)
    if domain == "random":
        return (rng.choice(2 * 10**6, count, replace=False) / 10**6 - 1).astype(form)
    return (rng.uniform(1, 1.5, 1).astype(form) + np.finfo(form).eps * np.arange(count)).astype(
        form
    )


def _within_a_thousand(count: int, form: str, rng: np.random.Generator) -> Array:
    return (rng.choice([-1, 1], count) * 10 ** rng.uniform(-3, 3, count)).astype(form)
