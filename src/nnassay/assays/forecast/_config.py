"""The settings of a forecast, and of a calibration."""

from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator

from nnassay._settings import ModelSettings, Settings, Several, Sorted

GAUSSIAN = "gaussian"
"""The name of the data that is drawn from the seed."""

_PREDICTORS = ("fixed", "velocity", "retangent", "lookahead")
ActivationName = Literal["relu", "leaky-relu", "elu", "gelu", "silu", "tanh", "sigmoid", "linear"]


class ForecastConfig(ModelSettings):
    """The manual's page on forecasts says what each one does."""

    rule: Literal["fa", "dfa"] = "fa"
    observed: int = Field(10, ge=1)
    steps: int = Field(50, le=100_000, validate_default=True)
    rate: float | None = Field(None, gt=0)
    relative_rate: float = Field(0.5, gt=0)
    measure: bool = False
    depths: Sorted[Annotated[int, Field(ge=1, le=1000)]] = Field((2,), min_length=1)
    widths: Sorted[Annotated[int, Field(ge=1)]] = Field((128,), min_length=1)
    activation: ActivationName = "relu"
    bias: bool = False
    inits: int = Field(5, ge=1, le=1000)
    draws: int = Field(4, ge=1, le=1000)
    examples: int | None = Field(None, ge=2)
    predictors: Several[str] = _PREDICTORS
    margin: float = 0.0

    @field_validator("predictors")
    @classmethod
    def _known_and_with_lookahead(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        """The verdict and the horizon rest on it."""
        if not set(given) <= set(_PREDICTORS):
            raise ValueError(f"Choose among {', '.join(_PREDICTORS)}")
        return tuple(name for name in _PREDICTORS if name in (*given, "lookahead"))

    @field_validator("steps")
    @classmethod
    def _lies_ahead(cls, steps: int, known: ValidationInfo) -> int:
        if steps <= (observed := known.data.get("observed", 0)):
            raise ValueError(f"It must lie past the {observed} observed steps")
        return steps


class CalibrationConfig(Settings):
    """The manual's page on forecasts says what each one does."""

    interval: Literal["jackknife", "bootstrap"] = "jackknife"
    bootstrap_samples: int = Field(10_000, ge=100, le=1_000_000)
    bootstrap_seed: int = Field(2027, ge=0, lt=2**63)
    baseline: str | None = None
    decimal: Literal["point", "comma"] | None = None
