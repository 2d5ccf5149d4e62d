"""The usual practice: the best of each family on test, and a percentile bootstrap."""

import numpy as np
from numpy.typing import NDArray

from nnassay.stats import TAIL, Floats
from nnassay.studies.verdicts._tables import Answers

_RESAMPLES = 1000


def bootstrap(
    rng: np.random.Generator, gains: Floats, truth: Floats | float, margin: float = 0.0
) -> Answers:
    """Resamples the units of (tables, units), and supports if the interval clears the margin."""
    units = gains.shape[1]
    means = [rng.choice(own, (_RESAMPLES, units)).mean(axis=1) for own in gains]
    low, high = np.quantile(means, [TAIL, 1 - TAIL], axis=1)
    return Answers(low > margin, (low <= truth) & (truth <= high))


def best(family: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Of (tables, members, units), the member with the highest mean: its place, and its values."""
    place = family.mean(axis=2).argmax(axis=1)
    return place, family[np.arange(len(family)), place]
