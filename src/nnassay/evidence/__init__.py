"""The row table that every assay writes and every claim is judged on."""

from nnassay.evidence._arms import MIN_DRAWS, Arm, DerivedNull, Role
from nnassay.evidence._table import schema, to_table

__all__ = ["MIN_DRAWS", "Arm", "DerivedNull", "Role", "schema", "to_table"]
