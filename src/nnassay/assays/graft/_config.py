"""The settings of a graft between language models."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from nnassay.assays._settings import Settings
from nnassay.data import Template
from nnassay.verdicts import MIN_DRAWS

MapName = Literal["ridge", "procrustes", "cca", "identity"]


class GraftConfig(Settings):
    """The manual's page on grafts says what each one does."""

    seed: int = Field(0, ge=0, lt=2**63)
    device: str | None = None
    dtype: Literal["float64", "float32", "bfloat16", "float16"] | None = None
    shots: int = Field(10, ge=1, le=1000)
    template: str = Template.DEFAULT
    margin: float = Field(0.1, ge=0, lt=1)
    maps: tuple[MapName, ...] | None = Field(None, min_length=1)
    strengths: tuple[Annotated[float, Field(gt=0)], ...] = Field((0.5, 1, 2, 4), min_length=1)
    donor_layers: tuple[int, ...] | None = Field(None, min_length=1)
    recipient_layers: tuple[int, ...] | None = Field(None, min_length=1)
    max_select: int = Field(50, ge=5, le=10_000)
    max_test: int = Field(100, ge=10, le=10_000)
    vector_prompts: int = Field(16, ge=2, le=1000)
    draws: int = Field(MIN_DRAWS, ge=MIN_DRAWS, le=1000)
    batch_mb: int = Field(512, ge=1)
    fast: bool = True

    @field_validator("maps", "strengths", "donor_layers", "recipient_layers", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str | int | float) else given

    @field_validator("maps", "strengths", "donor_layers", "recipient_layers")
    @classmethod
    def _as_set(cls, given: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
        return given and tuple(sorted(set(given)))

    @field_validator("template")
    @classmethod
    def _has_both_fields(cls, template: str) -> str:
        return Template.checked(template)
