"""Intervals and tests, each chosen to fit the design that the rows have."""

from nnassay.stats._design import DRAW, ITEM, Floats, Labels, Sample, UnpairedError
from nnassay.stats._estimate import TAIL, Estimate, WorstCase, holm, plural
from nnassay.stats._means import difference, mean, share_of_gain, stratified
from nnassay.stats._missing import complete_cases, filled, with_gaps
from nnassay.stats._power import POWER, PowerAnalysis
from nnassay.stats.agreement import Clusters, Statistic

__all__ = [
    "DRAW",
    "ITEM",
    "POWER",
    "TAIL",
    "Clusters",
    "Estimate",
    "Floats",
    "Labels",
    "PowerAnalysis",
    "Sample",
    "Statistic",
    "UnpairedError",
    "WorstCase",
    "complete_cases",
    "difference",
    "filled",
    "holm",
    "mean",
    "plural",
    "share_of_gain",
    "stratified",
    "with_gaps",
]
