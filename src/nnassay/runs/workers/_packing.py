"""Sends the measure, which holds the user's models and functions, to a worker."""

import pickle
from collections.abc import Callable

from nnassay._errors import InputError, first_line
from nnassay.runs._job import Measure


def pack(measure: Measure, dumps: Callable[[Measure], bytes]) -> bytes:
    try:
        return dumps(measure)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(
            f"The models cannot be sent to worker processes ({first_line(error)}). "
            "Use one local worker, or give the models as folders."
        ) from None


def unpack(packed: bytes) -> Measure:
    try:
        return pickle.loads(packed)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"A worker cannot import the code of your models or functions ({first_line(error)}). "
            "Put it in a module that every worker can import, or use one local worker."
        ) from None
