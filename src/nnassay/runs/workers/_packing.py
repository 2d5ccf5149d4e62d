"""What travels to and from a worker: the user's models and functions, outputs, and errors."""

import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle

from nnassay._errors import InputError, first_line
from nnassay._threads import sharing_cores


class WorkerTraceback(Exception):
    """Stands as an error's cause, to show where in the worker it was raised."""


def pack(held: object) -> bytes:
    """Lambdas, closures and what a script or notebook defines travel with their code."""
    try:
        return cloudpickle.dumps(held)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"Your models, data or functions cannot be sent to worker processes "
            f"({first_line(error)}). Use one local worker, or give the models as folders."
        ) from None


def unpack(packed: bytes) -> Any:
    try:
        return pickle.loads(packed)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"A worker cannot import the code of your models or functions ({first_line(error)}). "
            "Put it in a module that every worker can import, or use one local worker."
        ) from None


def attempt(work: Callable[[], Any]) -> bytes:
    """In a worker: what the work returns or raises, packed for `outcome`."""
    try:
        with sharing_cores():
            return pickle.dumps((work(), [], ""))
    except (Exception, SystemExit) as error:
        chain: list[BaseException] = [error]
        while (cause := chain[-1].__cause__) is not None and cause not in chain:
            chain.append(cause)
        text = "".join(traceback.format_exception(error))
        return pickle.dumps((None, [_packed_error(each) for each in chain], text))


def outcome(packed: bytes) -> Any:
    """Returns what the work returned, or raises its error, with its type, notes and causes."""
    value, chain, text = pickle.loads(packed)
    if not chain:
        return value
    cause: BaseException = WorkerTraceback(f"\n{text}")
    for error in map(pickle.loads, reversed(chain)):
        error.__cause__, cause = cause, error
    raise cause


def _packed_error(error: BaseException) -> bytes:
    """Pickle alone fails on an error whose `__init__` has other arguments than its `args`."""
    notes = {"__notes__": list(getattr(error, "__notes__", []))}
    for form in (error, _Bare(type(error), error.args, vars(error))):
        with suppress(Exception):
            packed = cloudpickle.dumps(form)
            if str(pickle.loads(packed)) == str(error):
                return packed
    return pickle.dumps(_Bare(RuntimeError, (f"{type(error).__name__}: {error}",), notes))


class _Bare:
    """Unpickles as an error that was made without calling its `__init__`."""

    def __init__(self, kind: type[BaseException], args: tuple[Any, ...], state: Any) -> None:
        self._reduced = _new_error, (kind, args), state

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _new_error(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *args)
