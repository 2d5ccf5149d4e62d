"""The errors that nnassay raises on purpose. Each message names the cause and the fix."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")


class InputError(ValueError):
    """Something that the user gave cannot be used. Commands exit with status 2."""


class RunError(RuntimeError):
    """A run stopped through no fault of its input, and can be resumed. Commands exit with 3."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also where it caused this error. Most of torch's allocators raise a plain `RuntimeError`."""
    if error is None:
        return False
    by_torch = isinstance(error, RuntimeError) and (
        type(error).__name__ == "OutOfMemoryError"
        or any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY)
    )
    return by_torch or isinstance(error, MemoryError) or is_out_of_memory(error.__cause__)


def missing_extra(extra: str, needed_for: str) -> InputError:
    """Each extra is the one package of its name. A bare `pip` may be another environment's."""
    command = shlex.join([sys.executable, "-m", "pip", "install", extra])
    return InputError(f"{needed_for} needs the extra nnassay[{extra}]. Install it with: {command}")


@contextmanager
def blamed_on(
    who: str, fix: str, *, when: str = "", but: type[Exception] = InputError
) -> Iterator[None]:
    """The user's code may fail in any way. Its own traceback stays, as the cause.

    Args:
        when: Follows the error's type, as in "raised KeyError on the first batch".
        but: One more kind of error that is not the user's, and passes as it is.
    """
    try:
        yield
    except (InputError, MemoryError, but):
        raise
    except Exception as error:
        kind = f"{type(error).__name__} {when}".strip()
        raise InputError(f"{who} raised {kind}: {first_line(error)}. {fix}") from error
