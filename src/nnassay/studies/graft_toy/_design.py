"""The study's settings, which extend the assay's, and its sizes."""

from typing import Any

from pydantic import Field

from nnassay._settings import Several
from nnassay.assays.graft.activations._design import ActivationsConfig

_LAYERS = ("embedding", "blocks.0", "blocks.1")


class ToyConfig(ActivationsConfig):
    """`seeds` initializations each give a donor, a recipient and an unrelated donor."""

    seeds: int = Field(5, ge=2, le=9)
    width: int = Field(64, ge=4, le=1024, multiple_of=4)
    embedding_scale: float = Field(0.02, gt=0)
    steps: int = Field(400, ge=10)
    donor_layers: Several[str] = _LAYERS
    recipient_layers: Several[str] = _LAYERS
    ablate: str | None = "blocks.0.attention"
    skip: Several[str] = ("blocks.1",)
    max_test: int = Field(250, ge=2, le=10_000)


SIZES: dict[str, dict[str, Any]] = {
    "smoke": {
        "seeds": 2,
        "width": 16,
        "steps": 10,
        "adapter_steps": 4,
        "max_test": 24,
        "max_select": 4,
        "batch_size": 512,
        "adapter_items": 16,
    },
    "default": {},
    "full": {"seeds": 8, "steps": 1600, "adapter_steps": 1600},
}
