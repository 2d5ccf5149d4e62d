"""Hashes of the user's rules and functions, so that a run is not resumed after they were edited."""

import types

from torch import nn

from nnassay._seeds import digest
from nnassay.sites import tensors_hash


def code_hash(thing: object) -> str:
    """Of a function's code; or of a module's tensors, plain attributes and the user's methods.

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
    return digest(members, tensors_hash(vars(thing) | dict(thing.state_dict())))


def _described(value: object) -> object:
    """What JSON can hold of it, wherever in its file it stands."""
    if isinstance(value, types.FunctionType | types.MethodType):
        return _described(value.__code__)
    if isinstance(value, types.CodeType):
        return value.co_code.hex(), value.co_names, _described(value.co_consts)
    if isinstance(value, tuple | list):
        return list(map(_described, value))
    return value if isinstance(value, str | int | float) else None
