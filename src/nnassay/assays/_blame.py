"""Turns what the user's own code raises into one message that says whose fault it is."""

from collections.abc import Iterator
from contextlib import contextmanager

from nnassay._errors import InputError, first_line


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
