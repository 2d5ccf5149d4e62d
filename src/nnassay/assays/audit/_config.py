"""The settings of an audit. The manual's page on audits says what each one does."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from nnassay._settings import ModelSettings, Sorted
from nnassay.verdicts import MIN_DRAWS

MIN_EXAMPLES = 4

# The source set these on one residual MLP, trained on CIFAR-10.
PROFILES = {
    "cifar10-mlp": {"max_growth": 50.0, "min_gradient": 1e-7, "max_drift": 0.3, "margin": 0.02},
}


class AuditConfig(ModelSettings):
    """What the audit of a model and the audit of a rule share."""

    seed: int = Field(0, ge=0, lt=2**62)
    profile: Literal["cifar10-mlp"] = "cifar10-mlp"
    max_growth: float | None = Field(None, gt=0)
    min_gradient: float | None = Field(None, gt=0)
    max_drift: float | None = Field(None, gt=-1, lt=1)
    margin: float | None = Field(None, ge=0, lt=1)
    examples: int = Field(1280, ge=MIN_EXAMPLES, le=1_000_000)
    draws: int = Field(MIN_DRAWS, ge=MIN_DRAWS, le=1000)

    @property
    def thresholds(self) -> dict[str, float]:
        """The profile's, with each that was given in its place."""
        profile = PROFILES[self.profile]
        return profile | self.model_dump(include=set(profile), exclude_none=True)


class ModelConfig(AuditConfig):
    batch_size: int | None = Field(None, ge=1)
    probe: int | None = Field(None, ge=2, le=10_000)


class RuleConfig(AuditConfig):
    probe: int = Field(128, ge=2, le=10_000)
    seeds: int = Field(3, ge=1, le=1000)
    architecture: Literal["mlp", "vit", "resnet"] | Callable[[], Any] = "mlp"
    depth: int = Field(4, ge=1, le=256)
    width: int = Field(64, ge=4, le=8192, multiple_of=4)
    epochs: int | None = Field(None, ge=1, le=100_000)
    batch_size: int = Field(128, ge=1)
    rate: float = Field(1e-2, gt=0)
    weight_decay: float = Field(0.01, ge=0)
    penalties: Sorted[Annotated[float, Field(ge=0)]] = Field((0.0,), min_length=1)
    augment: bool = False
    standardize: bool = True

    @field_validator("dtype")
    @classmethod
    def _trainable(cls, given: str | None) -> str | None:
        if given == "float16":
            raise ValueError("AdamW's moments underflow in it: use bfloat16 or float32")
        return given
