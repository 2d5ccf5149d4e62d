"""The arguments that say what to run, as the user gave them."""

from dataclasses import dataclass
from typing import Any

from nnassay.assays.reliance import _arms as arms


@dataclass(frozen=True)
class Given:
    """`nnassay.reliance` describes each."""

    model: Any
    metric: Any
    switch: Any
    oracle: Any
    sham: Any
    heads: Any
    reference: Any
    no_injection: Any

    @property
    def others(self) -> dict[str, Any]:
        """The models to compare with, by their arms' names."""
        models = {arms.REFERENCE.name: self.reference, arms.NO_INJECTION.name: self.no_injection}
        return {arm: model for arm, model in models.items() if model is not None}
