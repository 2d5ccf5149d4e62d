"""The columns and names of an audit's rows, and what the rows are about."""

from dataclasses import dataclass
from typing import Any

from nnassay.evidence import Arm, Role, schema

SCHEMA = schema(network=str, subject=str, group=int, layer=int, step=int, note=str)

RANDOM_FEEDBACK = Arm("random feedback", Role.NULL)
RANDOM_DIRECTION = Arm("random direction", Role.NULL)

Row = dict[str, Any]


@dataclass(frozen=True)
class Subject:
    """A model, or a rule on one network with one penalty. Its name is its arm's.

    Attributes:
        where: What its findings call it.
        twin: The arm with frozen blocks, or else that arm's accuracy as the user gave it.
        layers: The states at which its credit is tested.
    """

    name: str
    network: str
    where: dict[str, str]
    twin: str | float | None
    layers: tuple[int, ...]

    def stratum(self, layer: int | None = None) -> str:
        """Layers are strata, and so are never pooled."""
        return self.network if layer is None else f"{self.network}, layer {layer}"

    def labelled(self, rows: list[Row], *, frozen: bool = False, **columns: Any) -> list[Row]:
        """The rows with the columns that say whose they are, where they do not say so yet."""
        arm = Arm(str(self.twin), Role.BASELINE) if frozen else Arm(self.name, Role.TREATMENT)
        shared = {**arm.columns, "subject": arm.name, "network": self.network, "split": "test"}
        return [
            shared | columns | {"stratum": self.stratum(row.get("layer"))} | row for row in rows
        ]
