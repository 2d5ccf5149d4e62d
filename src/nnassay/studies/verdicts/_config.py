"""The settings of the verdicts study."""

from typing import Any, Literal

from pydantic import Field, field_validator

from nnassay._settings import Settings
from nnassay.studies.verdicts._designs import DESIGNS


class StudyConfig(Settings):
    """No model runs: the tables are drawn and judged in float64, on the CPU.

    Attributes:
        tables: How many to simulate for each design with no effect, and as many with one.
        designs: Which to simulate. A design's tables do not depend on the others.
    """

    seed: int = Field(0, ge=0)
    tables: int = Field(2000, ge=2, le=20_000)
    designs: tuple[str, ...] = Field(tuple(DESIGNS), min_length=1)
    dtype: Literal["float64"] = "float64"
    device: Literal["cpu"] = "cpu"

    @field_validator("designs")
    @classmethod
    def _known(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if set(names) - set(DESIGNS):
            raise ValueError(f"Choose among {', '.join(map(repr, DESIGNS))}")
        return tuple(name for name in DESIGNS if name in names)


SIZES: dict[str, dict[str, Any]] = {
    "smoke": {"tables": 20},
    "default": {},
    "full": {"tables": 10_000},
}
