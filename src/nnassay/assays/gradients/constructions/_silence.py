"""Lemma 3.4: the same values, and a gradient of exactly zero.

Two identical live lanes have the output weights +C and -C. They come first in the output's sum,
where they cancel before anything is added. They come last in the input gradient's sum, where the
first absorbs all that the host sent back and the second takes it away.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag

from nnassay.assays.gradients.constructions._evaluator import trace
from nnassay.assays.gradients.constructions._units import Array, Layer, Unit, power_above


def silenced(unit: Unit, host: Sequence[Layer], x: Array) -> list[Layer]:
    """C is 2^(p+16), or more if the host is too steep at these points for that to absorb it."""
    # The lanes stay close enough to their live point that their slope is near 1.
    entry = np.full((2, 1), 0.25 / power_above(float(np.abs(x).max()) or 1)), np.full(2, unit.z0)
    link = unit.link(np.eye(2) / unit.d0)
    lane = [entry, *[link] * (len(host) - 2), (np.eye(1, 2) / unit.d0, np.zeros(1))]
    own, hosts = (_slopes(unit, each, x) for each in (lane, host))
    needed = power_above(2.0 ** (unit.p + 3) * float((hosts / own).max()))
    c = max(2.0 ** (unit.p + 16), needed)
    layers = [
        (np.vstack([host[0][0], entry[0]]), np.hstack([host[0][1], entry[1]])),
        *((block_diag(w, link[0]), np.hstack([b, link[1]])) for w, b in host[1:-1]),
        (np.hstack([host[-1][0], [[c / unit.d0, -c / unit.d0]]]), host[-1][1]),
    ]
    layers[-2] = np.roll(layers[-2][0], 2, axis=0), np.roll(layers[-2][1], 2)
    layers[-1] = np.roll(layers[-1][0], 2, axis=1), layers[-1][1]
    return layers


def _slopes(unit: Unit, layers: Sequence[Layer], x: Array) -> Array:
    own = [(unit.rounded(w), unit.rounded(b)) for w, b in layers]
    return np.abs(trace(own, unit, x, np.ones_like(x)).signals[0].astype(np.float64))
