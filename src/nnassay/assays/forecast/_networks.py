"""The networks that a forecast starts from: a grid of fresh MLPs, or the user's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import torch
from torch import Tensor, nn

from nnassay._errors import InputError, blamed_on
from nnassay._seeds import derive_seed
from nnassay.assays.forecast._config import ActivationName, ForecastConfig
from nnassay.assays.forecast._mlp import Layer, Mlp
from nnassay.assays.forecast._tracing import read_mlp
from nnassay.sites import preserved, weights_hash

Model = nn.Module | Callable[[], nn.Module]

MAX_NUMBERS = 200_000_000
"""Of a network's weights, and of its activations over all examples."""

_ACTIVATIONS: dict[ActivationName, type[nn.Module]] = {
    "relu": nn.ReLU,
    "leaky-relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "linear": nn.Identity,
}


@dataclass(frozen=True)
class Networks:
    """The examples as the first layer takes them, and a network for each cell and initialization.

    Attributes:
        own: The user's networks, one for each initialization. Without them, networks are drawn.
    """

    config: ForecastConfig
    x: Tensor
    y: Tensor
    own: Sequence[Mlp] = ()

    @property
    def cells(self) -> list[tuple[int, int]]:
        return list(product(self.config.depths, self.config.widths))

    def mlp(self, depth: int, width: int, init: int) -> Mlp:
        """Drawn weights have variance 2/fan-in, or 1/fan-in in the last layer. Biases are zero."""
        if self.own:
            return self.own[init]
        seed = derive_seed(self.config.seed, "weights", depth, width, init)
        generator, layers = torch.Generator().manual_seed(seed), []
        sizes = [self.x.shape[1], *[width] * depth, self.y.shape[1]]
        for place, (fan_in, fan_out) in enumerate(pairwise(sizes)):
            weight = torch.randn(fan_out, fan_in, generator=generator, dtype=torch.float64)
            weight *= ((2 if place < depth else 1) / fan_in) ** 0.5
            bias = self.x.new_zeros(fan_out) if self.config.bias else None
            layers.append(Layer(weight.to(self.x), bias))
        return Mlp(layers, [_ACTIVATIONS[self.config.activation]()] * depth)


def modules_of(model: Model, config: ForecastConfig) -> list[nn.Module]:
    """The module itself, or what the factory makes under each initialization's seed."""
    if isinstance(model, nn.Module):
        if "inits" in config.model_fields_set and config.inits > 1:
            raise InputError("A module is one initialization. Give a function that makes it.")
        return [model]
    made = []
    fix = "Give an nn.Module, or a function of no arguments that returns one."
    for init in range(config.inits):
        with preserved(), blamed_on("The model's factory", fix):
            torch.manual_seed(derive_seed(config.seed, "weights", init))
            made.append(model())
        if not isinstance(made[-1], nn.Module):
            raise InputError(f"The factory gave {made[-1]!r:.40}. Return an nn.Module.")
    # The interval would claim to cover initializations, and cover only the feedback draws.
    if made[0].state_dict() and len(set(map(weights_hash, made))) < len(made):
        raise InputError(
            "The factory gave the same weights twice, so the initializations are no replicates. "
            "Let it build a new model and set no seed, or give the module itself."
        )
    return made


def drawn_networks(config: ForecastConfig, x: Tensor, y: Tensor) -> Networks:
    x = x.flatten(1)
    _check_size(len(x), [x.shape[1], *[config.widths[-1]] * config.depths[-1], y.shape[1]])
    return Networks(config, x, y)


def own_networks(
    modules: Sequence[nn.Module], config: ForecastConfig, x: Tensor, y: Tensor
) -> Networks:
    """Their cell is their number of hidden layers, and the widest of those."""
    mlp, inputs = read_mlp(modules[0], x)
    own = [mlp, *(read_mlp(module, x[:8])[0] for module in modules[1:])]
    shapes = {tuple(len(layer.weight) for layer in each.layers) for each in own}
    if len(shapes) > 1:
        raise InputError("The factory made networks of several shapes. Make it build one shape.")
    *hidden, outputs = shapes.pop()
    if outputs != y.shape[1]:
        raise InputError(
            f"The model has {outputs} output(s), and the data has {y.shape[1]} classes or targets. "
            f"Match them; floating-point targets of shape (n, {outputs}) are used as they are."
        )
    _check_size(len(x), [inputs.shape[1], *hidden, outputs])
    shape = {"depths": (len(hidden),), "widths": (max(hidden),), "inits": len(own)}
    return Networks(config.model_copy(update=shape), inputs, y, own)


def _check_size(examples: int, sizes: Sequence[int]) -> None:
    weights = sum(fan_in * fan_out for fan_in, fan_out in pairwise(sizes))
    for count, what in ((weights, "weights"), (examples * sum(sizes[1:]), "activations")):
        if count > MAX_NUMBERS:
            raise InputError(
                f"The largest network has {count:,} {what} on {examples:,} examples, and the limit "
                f"is {MAX_NUMBERS:,}. Use a smaller network, or fewer examples."
            )
