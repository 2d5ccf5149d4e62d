"""The settings of a forecast, and of a calibration."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Field, ValidationInfo, field_validator

from nnassay.assays._settings import Settings

PredictorName = Literal["fixed", "velocity", "retangent", "lookahead"]
ActivationName = Literal["relu", "leaky-relu", "elu", "gelu", "silu", "tanh", "sigmoid", "linear"]


class ForecastConfig(Settings):
    """The manual's page on forecasts says what each one does."""

    seed: int = Field(0, ge=0, lt=2**63)
    device: str | None = None
    dtype: Literal["float64", "float32", "bfloat16", "float16"] | None = None
    rule: Literal["fa", "dfa"] = "fa"
    observed: int = Field(10, ge=1)
    steps: int = Field(50, le=100_000, validate_default=True)
    rate: float | None = Field(None, gt=0)
    relative_rate: float = Field(0.5, gt=0)
    measure: bool = False
    depths: tuple[Annotated[int, Field(ge=1, le=1000)], ...] = Field((2,), min_length=1)
    widths: tuple[Annotated[int, Field(ge=1)], ...] = Field((128,), min_length=1)
    activation: ActivationName = "relu"
    bias: bool = False
    inits: int = Field(5, ge=1, le=1000)
    draws: int = Field(4, ge=1, le=1000)
    examples: int | None = Field(None, ge=2)
    predictors: tuple[PredictorName, ...] = ("fixed", "velocity", "retangent", "lookahead")
    margin: float = 0.0

    @field_validator("depths", "widths", "predictors", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str | int) else given

    @field_validator("depths", "widths")
    @classmethod
    def _as_set(cls, given: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(given)))

    @field_validator("predictors")
    @classmethod
    def _with_lookahead(cls, given: tuple[PredictorName, ...]) -> tuple[PredictorName, ...]:
        """The verdict and the horizon rest on it."""
        return tuple(name for name in get_args(PredictorName) if name in (*given, "lookahead"))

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
