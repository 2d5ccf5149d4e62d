"""Hashes of the user's rules and functions, so that a run is not resumed after they were edited."""

import inspect
from functools import partial
from types import CodeType, FunctionType, MethodType

from torch import Tensor, nn

from nnassay._seeds import digest
from nnassay.sites import Site, tensors_hash, weights_hash


def code_hash(thing: object) -> str:
    """Of a function's code and defaults; or of a module's tensors, attributes and own methods.

    It does not follow calls into other functions, nor the outer variables that they read.
    """
    if not isinstance(thing, nn.Module):
        return digest(_described(thing))
    kinds = [
        k for k in type(thing).__mro__[:-1] if not k.__module__.startswith(("nnassay.", "torch."))
    ]
    members = [
        (name, _described(member))
        for holder in (thing, *kinds)
        for name, member in vars(holder).items()
        if name != "training" and (callable(member) or not name.startswith("__"))
    ]
    return digest(members, weights_hash(thing))


def _described(value: object) -> object:
    """What JSON can hold of it, wherever in its file it stands."""
    match value:
        case FunctionType() | MethodType() if hasattr(value, "__wrapped__"):
            # Under torch.no_grad() or contextmanager, every function has the decorator's code.
            return _described(inspect.unwrap(value))
        case FunctionType() | MethodType():
            keywords = [*(getattr(value, "__kwdefaults__", None) or {}).items()]
            return _described([value.__code__, value.__defaults__, keywords])
        case partial():
            return _described([value.func, value.args, [*value.keywords.items()]])
        case CodeType():
            return value.co_code.hex(), value.co_names, _described(value.co_consts)
        case tuple() | list():
            return list(map(_described, value))
        case set() | frozenset():
            return sorted(digest(_described(each)) for each in value)
        case Tensor():
            return tensors_hash({"": value})
        case str() | int() | float() | Site():
            return repr(value)
    call = inspect.getattr_static(type(value), "__call__", None)
    return _described(call) if isinstance(call, FunctionType) else None
