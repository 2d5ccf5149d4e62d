"""What the settings of every assay have in common."""

import difflib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from numbers import Number
from typing import Annotated, Any, Literal, ParamSpec, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from nnassay._errors import InputError
from nnassay._threads import sharing_cores

_Each = TypeVar("_Each")
_Arguments = ParamSpec("_Arguments")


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
            raise _no_such_setting(name, cls.model_fields)
        why = first["msg"].removeprefix("Value error, ")
        raise InputError(f"The setting {name} cannot be {first['input']!r}. {why}.")

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """The settings among a public function's arguments. None stands for the default."""
        given = {name: arguments.get(name) for name in cls.model_fields}
        return cls.of({name: value for name, value in given.items() if value is not None})


class ModelSettings(Settings):
    """The three that every assay which runs a model has."""

    seed: int = Field(0, ge=0, lt=2**63)
    device: Named[str] | None = None
    dtype: Named[Literal["float64", "float32", "bfloat16", "float16"]] | None = None


def checks_keywords(function: Callable[_Arguments, _Each]) -> Callable[_Arguments, _Each]:
    """Makes an unknown keyword an `InputError` that names the nearest one.

    Every assay is entered through here, so it is also where the assay starts to share the cores.
    """
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Each:
        if unknown := [name for name in kwargs if name not in known]:
            raise _no_such_setting(unknown[0], known)
        with sharing_cores():
            return function(*args, **kwargs)

    return checked


def _no_such_setting(name: str, known: Iterable[str]) -> InputError:
    near = difflib.get_close_matches(name, known, n=1) or known
    return InputError(f"There is no setting '{name}'. Use {', '.join(near)}.")
