"""What a recipe is written with. A `Plan` of jobs runs the arms of each `Case`.

Language models are in `nnassay.experiments.language`, since transformers takes seconds to load.
"""

from nnassay.experiments._case import Case, Scored, Setting, Strata, Trial, draws_of
from nnassay.experiments._fitted import STAGES, Replicate, add_replicates
from nnassay.experiments._nulls import randomized, with_permuted_labels
from nnassay.experiments._plan import CHOSEN, Plan, chosen_for, chosen_in
from nnassay.experiments._scoring import ModuleCase, default_metric, seed_torch
from nnassay.experiments._search import Round, Search, halving, run_search
from nnassay.experiments._splits import (
    Cut,
    Splits,
    check_disjoint,
    check_sizes,
    split_items,
    task_items,
)

__all__ = [
    "CHOSEN",
    "STAGES",
    "Case",
    "Cut",
    "ModuleCase",
    "Plan",
    "Replicate",
    "Round",
    "Scored",
    "Search",
    "Setting",
    "Splits",
    "Strata",
    "Trial",
    "add_replicates",
    "check_disjoint",
    "check_sizes",
    "chosen_for",
    "chosen_in",
    "default_metric",
    "draws_of",
    "halving",
    "randomized",
    "run_search",
    "seed_torch",
    "split_items",
    "task_items",
    "with_permuted_labels",
]
