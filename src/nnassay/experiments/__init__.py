"""The engine: fit on one split, search every arm alike on a second, and test once on a third.

`experiment` hands it to users, and a built-in assay is a recipe on `engine`. Those need torch. What
is here does not, so that claims and pages may use it.
"""

from nnassay.experiments._design import Design, ExperimentConfig
from nnassay.experiments._pareto import Pareto

__all__ = ["Design", "ExperimentConfig", "Pareto"]
