"""A second device, simulated on the CPU, which is as strict as a GPU about where tensors lie.

It refuses an operation on tensors of two devices, a CPU generator, and `.numpy()`. Importing it
changes torch for good, so it belongs in a process of its own.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "other"
_setup_privateuseone_for_python_backend(NAME)
torch.other.get_rng_state = torch.other.set_rng_state = lambda *_: None
# So that a parameter stays the same object when its module moves, as it does for a GPU.
torch.__future__.set_swap_module_params_on_conversion(True)
aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Held(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        layout = {"strides": real.stride(), "storage_offset": real.storage_offset()}
        held = cls._make_wrapper_subclass(
            cls, real.shape, dtype=real.dtype, device=f"{NAME}:0", **layout
        )
        held.real_ = real
        return held

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("numpy() was called on a tensor that is not on the CPU")
        return self.real_.numpy(force=True)

    def tolist(self):
        return self.real_.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})


@contextmanager
def simulated():
    with _Mode(), torch.autograd.set_multithreading_enabled(False):
        yield


def _run(op, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    there = any(isinstance(each, Held) for each in tensors)
    target = kwargs.get("device")
    if not there and getattr(target, "type", "") != NAME:
        return op(*args, **kwargs)
    if op.overloadpacket in _INDEXING:
        tensors = [args[0], *(each for each in args[2:] if isinstance(each, torch.Tensor))]
    mixed = any(not isinstance(each, Held) and each.ndim for each in tensors)
    if there and mixed and op.overloadpacket is not aten.copy_:
        raise RuntimeError(f"{op} was given tensors on two devices")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} was given a generator of another device")
    real_args, real_kwargs = tree_map_only(Held, lambda each: each.real_, (args, kwargs))
    found = op(*real_args, **real_kwargs | ({"device": torch.device("cpu")} if target else {}))
    if (target and target.type != NAME) or (op is aten.copy_.default and type(args[0]) is not Held):
        return found
    return return_and_correct_aliasing(op, args, kwargs, tree_map_only(torch.Tensor, Held, found))


# torch.tensor(..., device=...) goes around the mode.
@torch.library.impl("aten::empty_strided", "PrivateUse1")
def _empty_strided(size, stride, dtype=None, **_):
    return Held(torch.empty_strided(size, stride, dtype=dtype))


@torch.library.impl("aten::_copy_from", "PrivateUse1")
def _copy_from(source, target, non_blocking=False):
    target.real_.copy_(source)
    return target
