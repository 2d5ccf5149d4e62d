"""Finds a module by its path, through the wrappers that users put around models."""

import difflib

from torch import jit, nn

from nnassay._errors import InputError


def wrappers(model: nn.Module) -> list[nn.Module]:
    """The model, then what `torch.compile`, `DataParallel` or PEFT holds inside it, and so on."""
    if isinstance(model, jit.ScriptModule):
        raise InputError(
            f"The TorchScript module {model.original_name} runs no Python hooks. Pass the "
            "nn.Module that it was made from."
        )
    inner = model._modules.get("_orig_mod")
    if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
        raise InputError(
            "DataParallel runs a copy of the model on each device, so a site would see only "
            "part of a batch. Pass model.module, and call that."
        )
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        inner = model.module
    elif hasattr(type(model), "get_base_model"):
        inner = model.get_base_model()  # type: ignore[operator]
    return [model] if inner is None or inner is model else [model, *wrappers(inner)]


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside all wrappers."""
    return wrappers(model)[-1]


def find_module(model: nn.Module, path: str) -> nn.Module:
    """The module at `path`, which may be written with or without a wrapper's prefix."""
    for root in wrappers(model):
        try:
            return root.get_submodule(path)
        except AttributeError:
            continue
    root = unwrap(model)
    modules = dict(root.named_modules(remove_duplicate=False))
    parent = path.rpartition(".")[0]
    prefix = f"{parent}." if parent else ""
    children = [prefix + name for name in modules[parent]._modules] if parent in modules else []
    if children and all(name.removeprefix(prefix).isdigit() for name in children):
        hint = f"its blocks are {children[0]} to {children[-1]}"
    elif near := [name for name in modules if name.endswith(f".{path}")][:3] or (
        difflib.get_close_matches(path, modules)
    ):
        hint = f"the nearest names are {', '.join(near)}"
    else:
        hint = "model.named_modules() lists the names"
    raise InputError(f"No module '{path}' in {type(root).__name__}; {hint}.")
