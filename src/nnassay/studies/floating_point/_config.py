"""The settings of the floating-point study."""

from typing import Any, Literal, get_args

from pydantic import Field

from nnassay._settings import Settings, Several

Activation = Literal["relu", "elu", "gelu", "swish", "sigmoid", "tanh"]


class StudyConfig(Settings):
    """`dtype` picks one of the two formats. Only the CPU's subnormal arithmetic is studied."""

    seed: int = Field(0, ge=0)
    seeds: int = Field(3, ge=1, le=1000)
    points: int = Field(33, ge=2, le=1000)
    bands: int = Field(24, ge=2, le=24)
    activations: Several[Activation] = Field(get_args(Activation), min_length=1)
    dtype: Literal["float32", "float64"] | None = None
    device: Literal["cpu"] = "cpu"

    @property
    def cells(self) -> list[tuple[str, str]]:
        """Each format with each activation."""
        formats = [self.dtype] if self.dtype else ["float32", "float64"]
        return [(form, each) for form in formats for each in self.activations]


SIZES: dict[str, dict[str, Any]] = {
    "smoke": {
        "seeds": 1,
        "points": 5,
        "bands": 6,
        "activations": ("relu", "sigmoid"),
        "dtype": "float32",
    },
    "default": {},
    "full": {"seeds": 10, "points": 129},
}
