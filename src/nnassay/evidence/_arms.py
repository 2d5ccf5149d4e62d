"""Arms and their roles."""

from dataclasses import dataclass
from enum import StrEnum


class Role(StrEnum):
    """What an arm is for. Roles are data, and are never read off an arm's name."""

    BASELINE = "baseline"
    POSITIVE = "positive"
    TREATMENT = "treatment"
    NULL = "null"
    DIAGNOSTIC = "diagnostic"


@dataclass(frozen=True)
class Arm:
    """One condition of an experiment."""

    name: str
    role: Role
    about: str = ""

    @property
    def columns(self) -> dict[str, str]:
        """The arm as it stands in a row."""
        return {"arm": self.name, "role": self.role.value}
