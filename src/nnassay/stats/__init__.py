"""Intervals and tests, each chosen to fit the design that the rows have."""

from nnassay.stats._absent import Completed, completed, selection_bias
from nnassay.stats._design import CLUSTER, DRAW, ITEM, Floats, Labels, Sample, UnpairedError
from nnassay.stats._estimate import TAIL, Estimate, WorstCase, holm, plural
from nnassay.stats._means import difference, mean, share_of_gain, stratified
from nnassay.stats._missing import Pair, complete_cases, filled, with_gaps
from nnassay.stats._power import POWER, PowerAnalysis
from nnassay.stats.agreement import Clusters, Statistic

__all__ = [
    "CLUSTER",
    "DRAW",
    "ITEM",
    "POWER",
    "TAIL",
    "Clusters",
    "Completed",
    "Estimate",
    "Floats",
    "Labels",
    "Pair",
    "PowerAnalysis",
    "Sample",
    "Statistic",
    "UnpairedError",
    "WorstCase",
    "complete_cases",
    "completed",
    "difference",
    "filled",
    "holm",
    "mean",
    "plural",
    "selection_bias",
    "share_of_gain",
    "stratified",
    "with_gaps",
]
