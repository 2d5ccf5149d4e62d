"""The ways in which one pretrained model is fine-tuned."""

from dataclasses import dataclass
from typing import Literal

STRENGTH = 8
"""The injection's strength in the arms that carry claims."""


@dataclass(frozen=True)
class Variant:
    """`dropout` is the share of training stories that get no injection."""

    name: str
    heads: Literal["classifier", "pointer"] | None = None
    strength: float = 0
    dropout: float = 0


def store(strength: float) -> Variant:
    return Variant(f"store ×{strength:g}", "classifier", strength)


PRETRAINED = Variant("pretrained")
PLAIN = Variant("plain")
NO_INJECTION = Variant("no injection", "classifier")
STORE = store(STRENGTH)
POINTER = Variant(f"pointer ×{STRENGTH}", "pointer", STRENGTH)
DROPPED = Variant(f"store ×{STRENGTH} dropped", "classifier", STRENGTH, dropout=0.5)
ARMS = (PLAIN, NO_INJECTION, STORE, POINTER)


def fine_tuned(strengths: tuple[float, ...]) -> list[Variant]:
    """The study's four arms, the sweep of the store's strength, and the store with dropout."""
    return [PLAIN, NO_INJECTION, *map(store, sorted({*strengths, STRENGTH})), DROPPED, POINTER]
