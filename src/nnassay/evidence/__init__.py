"""The row table that every assay writes and every claim is judged on."""

from nnassay.evidence._arms import Arm, Role
from nnassay.evidence._table import schema, to_table

__all__ = ["Arm", "Role", "schema", "to_table"]
