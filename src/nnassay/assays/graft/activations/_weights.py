"""Grafts of weights: the donor's tensors stand in for the recipient's during one call."""

from torch import Tensor, nn

from nnassay._errors import InputError
from nnassay.assays.graft.activations import _arms as arms
from nnassay.assays.graft.activations._config import ActivationsConfig
from nnassay.assays.graft.activations._network import Network
from nnassay.evidence import Arm
from nnassay.sites import find_module


def misfit(arm: Arm, donor: Network, recipient: Network, config: ActivationsConfig) -> str | None:
    """Says why these weights cannot be copied, if so.

    Raises:
        InputError: A module that the settings name does not exist.
    """
    modules = [_module(arm, each, config) for each in (donor, recipient)]
    if modules[0] is None or modules[1] is None:
        return "the block has no module `mlp`; name one in weights_mlp"
    theirs, ours = _tensors(modules[0]), _tensors(modules[1])
    if not ours:
        return "the module at the site has no weights; name one in weights_block"
    if theirs.keys() != ours.keys():
        return f"only one of the networks has the weight '{min(theirs.keys() ^ ours.keys())}'"
    for name, tensor in ours.items():
        if theirs[name].shape != tensor.shape:
            return (
                f"the weight '{name}' has the shape {tuple(theirs[name].shape)} in the "
                f"{donor.role}, and {tuple(tensor.shape)} in the recipient"
            )
    return None


def borrowed(
    arm: Arm, donor: Network, recipient: Network, config: ActivationsConfig
) -> dict[str, Tensor]:
    """The donor's tensors, under the names that the recipient's have."""
    source, home = (_module(arm, each, config) for each in (donor, recipient))
    assert source is not None and home is not None
    path = next(path for path, module in recipient.bare.named_modules() if module is home)
    theirs = _tensors(source)
    return {
        f"{path}.{name}".lstrip("."): theirs[name].detach().to(tensor)
        for name, tensor in _tensors(home).items()
    }


def _module(arm: Arm, network: Network, config: ActivationsConfig) -> nn.Module | None:
    named = config.weights_mlp if arm == arms.WEIGHTS_MLP else None
    try:
        block = find_module(network.model, named or config.weights_block or network.tap.site.path)
    except InputError as error:
        raise InputError(f"In the {network.role}, for {arm.name}: {error}") from None
    return block if named or arm == arms.WEIGHTS_BLOCK else dict(block.named_children()).get("mlp")


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}
