"""The settings of a graft of activations."""

from typing import Annotated

from pydantic import Field, field_validator

from nnassay._settings import ModelSettings, Several
from nnassay.assays.graft.activations._arms import TREATMENTS
from nnassay.verdicts import MIN_DRAWS

_NAMES = tuple(arm.name for arm in TREATMENTS)
_Strength = Annotated[float, Field(ge=0)]


class ActivationsConfig(ModelSettings):
    """The manual's page on grafts of activations says what each one does."""

    treatments: Several[str] = _NAMES
    strength: float = Field(1.0, gt=0)
    margin: float = Field(0.1, ge=0)
    retain_margin: float = Field(0.05, ge=0)
    rank: int | None = Field(None, ge=1)
    draws: int = Field(MIN_DRAWS, ge=MIN_DRAWS, le=1000)
    feature_axis: int | None = None
    weights_block: str | None = None
    weights_mlp: str | None = None
    ablate: str | None = None
    skip: Several[str] = ()
    strengths: Several[_Strength] = Field((0, 0.25, 0.5, 0.75, 1, 1.5, 2), min_length=1)
    donor_layers: Several[str] = ()
    recipient_layers: Several[str] = ()
    adapter_width: int = Field(64, ge=1, le=65_536)
    adapter_steps: int = Field(400, ge=1)
    adapter_items: int = Field(1024, ge=1)
    max_select: int = Field(100, ge=1, le=10_000)
    max_test: int = Field(500, ge=2, le=10_000)
    batch_size: int = Field(64, ge=1)
    fast: bool = True

    @field_validator("treatments")
    @classmethod
    def _known_and_with_primary(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        if not set(given) <= set(_NAMES):
            raise ValueError(f"Choose among {', '.join(_NAMES)}")
        return tuple(name for name in _NAMES if name in given or name == _NAMES[0])
