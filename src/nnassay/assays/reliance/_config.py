"""The settings of a reliance run. The manual's page says what each one does."""

from pydantic import Field, ValidationInfo, field_validator

from nnassay._settings import ModelSettings
from nnassay.data import Template

MAX_STRATA = 200
MAX_ITEMS = 1_000_000


class RelianceConfig(ModelSettings):
    """For a module with a metric."""

    margin: float = Field(0.1, ge=0)
    batch_size: int = Field(64, ge=1)


class LanguageConfig(RelianceConfig):
    """For a language model with tasks."""

    margin: float = Field(0.1, ge=0, lt=1)
    batch_size: int = Field(256, ge=1)
    shots: int = Field(0, ge=0, le=1000)
    template: str = Template.DEFAULT
    max_test: int = Field(1000, ge=10, le=MAX_ITEMS)
    any_base: bool = False
    batch_mb: int = Field(512, ge=1)
    fast: bool = True

    @field_validator("template")
    @classmethod
    def _can_serve(cls, template: str, info: ValidationInfo) -> str:
        return Template.checked(template, has_examples=bool(info.data.get("shots")))
