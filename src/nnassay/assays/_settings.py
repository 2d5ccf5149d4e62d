"""What the settings of every assay have in common."""

import difflib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from nnassay._errors import InputError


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
