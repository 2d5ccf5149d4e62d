"""Intervals and tests, each chosen to fit the design that the rows have."""

from nnassay.stats._clusters import Clusters, Floats, Statistic
from nnassay.stats._design import DRAW, ITEM, Labels, Sample, UnpairedError
from nnassay.stats._estimate import TAIL, Estimate
from nnassay.stats._holm import holm
from nnassay.stats._means import difference, mean
from nnassay.stats._share import share_of_gain

__all__ = [
    "DRAW",
    "ITEM",
    "TAIL",
    "Clusters",
    "Estimate",
    "Floats",
    "Labels",
    "Sample",
    "Statistic",
    "UnpairedError",
    "difference",
    "holm",
    "mean",
    "share_of_gain",
]
