"""The settings of a graft between language models."""

from typing import Annotated

from pydantic import Field, field_validator

from nnassay._settings import ModelSettings, Sorted
from nnassay.data import Template
from nnassay.maps import KINDS
from nnassay.verdicts import MIN_DRAWS


class GraftConfig(ModelSettings):
    """The manual's page on grafts says what each one does."""

    shots: int = Field(10, ge=1, le=1000)
    template: str = Template.DEFAULT
    margin: float = Field(0.1, ge=0, lt=1)
    maps: Sorted[str] | None = Field(None, min_length=1)
    strengths: Sorted[Annotated[float, Field(gt=0)]] = Field((0.5, 1, 2, 4), min_length=1)
    donor_layers: Sorted[int] | None = Field(None, min_length=1)
    recipient_layers: Sorted[int] | None = Field(None, min_length=1)
    max_select: int = Field(50, ge=5, le=10_000)
    max_test: int = Field(100, ge=10, le=10_000)
    vector_prompts: int = Field(16, ge=2, le=1000)
    draws: int = Field(MIN_DRAWS, ge=MIN_DRAWS, le=1000)
    batch_mb: int = Field(512, ge=1)
    fast: bool = True

    @field_validator("maps")
    @classmethod
    def _known(cls, given: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if not set(given or ()) <= set(KINDS):
            raise ValueError(f"Choose among {', '.join(KINDS)}")
        return given

    @field_validator("template")
    @classmethod
    def _has_both_fields(cls, template: str) -> str:
        return Template.checked(template)
