"""What the settings of every assay have in common."""

import difflib
from collections.abc import Mapping
from numbers import Number
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from nnassay._errors import InputError

_Each = TypeVar("_Each")


def _listed(given: object) -> object:
    return [given] if isinstance(given, str | Number) else given


def _by_name(given: object) -> object:
    """Goes by the type's module, since settings are checked before torch is loaded."""
    return str(given).removeprefix("torch.") if type(given).__module__ == "torch" else given


Several = Annotated[
    tuple[_Each, ...],
    BeforeValidator(_listed),
    AfterValidator(lambda given: tuple(dict.fromkeys(given))),
]
"""One value or a list of them, each kept once."""

Sorted = Annotated[Several[_Each], AfterValidator(lambda given: tuple(sorted(given)))]
"""Likewise, where the order that they were given in must not make it another run."""

Named = Annotated[_Each, BeforeValidator(_by_name)]
"""A name, for which a `torch.dtype` or a `torch.device` may stand."""


class Settings(BaseModel):
    """Settings that can change a run's rows. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Raises `InputError` for the first setting that is wrong."""
        try:
            return cls(**given)
        except ValidationError as error:
            first = error.errors()[0]
        name = str(first["loc"][0])
        if first["type"] == "extra_forbidden":
            near = difflib.get_close_matches(name, cls.model_fields, n=1) or cls.model_fields
            raise InputError(f"There is no setting '{name}'. Use {', '.join(near)}.")
        why = first["msg"].removeprefix("Value error, ")
        raise InputError(f"The setting {name} cannot be {first['input']!r}. {why}.")


class ModelSettings(Settings):
    """The three that every assay which runs a model has."""

    seed: int = Field(0, ge=0, lt=2**63)
    device: Named[str] | None = None
    dtype: Named[Literal["float64", "float32", "bfloat16", "float16"]] | None = None
