"""The settings of the store study, and its three sizes."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from nnassay._settings import Settings, Several


class StoreConfig(Settings):
    """The defaults are those of the default size."""

    seed: int = Field(0, ge=0, lt=2**62)
    device: str | None = None
    dtype: Literal["float64", "float32", "bfloat16"] = "float32"
    seeds: int = Field(5, ge=2, le=100)
    corpus: Path | None = None
    layers: int = Field(2, ge=2, le=48)
    width: int = Field(64, ge=8, le=4096, multiple_of=4)
    context: int = Field(40, ge=2, le=1024)
    batch_size: int = Field(32, ge=1, le=4096)
    pretrain_steps: int = Field(800, ge=1)
    pretrain_rate: float = Field(2e-3, gt=0)
    tune_steps: int = Field(300, ge=1)
    tune_rate: float = Field(1e-3, gt=0)
    strengths: Several[Annotated[float, Field(gt=0)]] = (1, 2, 4, 8)
    stories: int = Field(200, ge=10, le=100_000)


SIZES: dict[str, dict[str, Any]] = {
    "smoke": {
        "seeds": 2,
        "width": 16,
        "batch_size": 8,
        "pretrain_steps": 10,
        "tune_steps": 5,
        "strengths": (1, 8),
        "stories": 10,
    },
    "default": {},
    "full": {
        "layers": 4,
        "width": 256,
        "context": 64,
        "pretrain_steps": 10_000,
        "pretrain_rate": 1e-3,
        "tune_steps": 3000,
        "tune_rate": 2e-4,
        "stories": 1200,
    },
}
