"""The settings of a gradient check."""

from typing import Literal

from pydantic import Field, field_validator

from nnassay.assays._settings import Settings


class GradientsConfig(Settings):
    seed: int = Field(0, ge=0, lt=2**63)
    autocast: Literal["bfloat16", "float16"] | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _by_name(cls, value: object) -> object:
        """A torch dtype stands for its name."""
        return str(value).removeprefix("torch.") if type(value).__name__ == "dtype" else value


class FactoryConfig(GradientsConfig):
    """What the command adds. With none of them, the factory's own choice stands."""

    dtype: Literal["float64", "float32", "bfloat16", "float16"] | None = None
    device: str | None = None
