"""The networks that assays train: built-in ones, and those from the user's factory.

A residual network is a stem, blocks that keep their input's shape, and a head. No layer mixes the
examples of a batch, so each example has a gradient of its own.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from nnassay._errors import InputError, blamed_on
from nnassay.sites import preserved
from nnassay.training._mlp import Layer, Mlp

_HEADS = 4
_LAST_WEIGHT_STD = 0.01

Shape = tuple[int, ...]

_ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "leaky-relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "linear": nn.Identity,
}


def built_by(factory: Callable[[], object], seed: int, name: str) -> nn.Module:
    """What the user's function builds under this seed. Messages call the function `name`."""
    fix = "Give a function of no arguments that returns an nn.Module."
    with preserved(), blamed_on(name, fix):
        torch.manual_seed(seed)
        built = factory()
    if not isinstance(built, nn.Module):
        raise InputError(f"{name} gave {built!r:.40}. {fix}")
    return built


def plain_mlp(sizes: Sequence[int], activation: str, bias: bool, seed: int, like: Tensor) -> Mlp:
    """Weights have variance 2/fan-in, or 1/fan-in in the last layer. Biases are zero."""
    generator, layers, depth = torch.Generator().manual_seed(seed), [], len(sizes) - 2
    for place, (fan_in, fan_out) in enumerate(pairwise(sizes)):
        weight = torch.randn(fan_out, fan_in, generator=generator, dtype=torch.float64)
        weight *= ((2 if place < depth else 1) / fan_in) ** 0.5
        layers.append(Layer(weight.to(like), like.new_zeros(fan_out) if bias else None))
    return Mlp(layers, [_ACTIVATIONS[activation]()] * depth)


def residual_mlp(shape: Shape, classes: int, depth: int, width: int) -> nn.Sequential:
    """Pre-norm blocks of Linear, GELU, Linear."""
    return nn.Sequential(
        nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), width)),
        *(_feed_forward(width, width) for _ in range(depth)),
        nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes)),
    )


def vit(shape: Shape, classes: int, depth: int, width: int) -> nn.Sequential:
    """A grid of at most 4×4 patches, pre-norm attention and MLP blocks, and a mean over tokens."""
    return nn.Sequential(
        _Tokens(shape, width),
        *(
            nn.Sequential(
                _Residual(nn.LayerNorm(width), _Attention(width), _small(nn.Linear(width, width))),
                _feed_forward(width, 2 * width),
            )
            for _ in range(depth)
        ),
        nn.Sequential(nn.LayerNorm(width), _Mean(1), nn.Linear(width, classes)),
    )


def resnet(shape: Shape, classes: int, depth: int, width: int) -> nn.Sequential:
    """A map of at most 8×8, pre-activation blocks of two 3×3 convolutions, and a mean over it."""

    def activation() -> tuple[nn.Module, nn.Module]:
        return nn.GroupNorm(1, width), nn.ReLU()

    def convolution() -> nn.Conv2d:
        return nn.Conv2d(width, width, 3, padding=1)

    return nn.Sequential(
        _Patches(shape, width, across=8),
        *(
            _Residual(*activation(), convolution(), *activation(), _small(convolution()))
            for _ in range(depth)
        ),
        nn.Sequential(*activation(), _Mean(2, 3), nn.Linear(width, classes)),
    )


NETWORKS: dict[str, Callable[[Shape, int, int, int], nn.Sequential]] = {
    "mlp": residual_mlp,
    "vit": vit,
    "resnet": resnet,
}


def _feed_forward(width: int, hidden: int) -> nn.Module:
    return _Residual(
        nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), _small(nn.Linear(hidden, width))
    )


def _small(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    """A branch's last layer, which starts the block near the identity."""
    nn.init.normal_(layer.weight, std=_LAST_WEIGHT_STD)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class _Mean(nn.Module):
    def __init__(self, *axes: int) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, state: Tensor) -> Tensor:
        return state.mean(dim=self.axes)


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * width)

    def forward(self, tokens: Tensor) -> Tensor:
        parts = self.project(tokens).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(parts[0], parts[1], parts[2])
        return mixed.transpose(1, 2).flatten(2)


class _Patches(nn.Module):
    """Embeds at most `across` patches along each side. A vector is an image of one row."""

    def __init__(self, shape: Shape, width: int, across: int) -> None:
        super().__init__()
        *channels, rows, columns = (1, *shape)
        self.image = (math.prod(channels), rows, columns)
        patch = (-(-rows // across), -(-columns // across))
        self.grid = (-(-rows // patch[0]), -(-columns // patch[1]))
        self.pad = nn.ZeroPad2d((0, -columns % patch[1], 0, -rows % patch[0]))
        self.embed = nn.Conv2d(self.image[0], width, patch, stride=patch)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.embed(self.pad(inputs.reshape(-1, *self.image)))


class _Tokens(_Patches):
    def __init__(self, shape: Shape, width: int) -> None:
        super().__init__(shape, width, across=4)
        self.positions = nn.Parameter(0.02 * torch.randn(math.prod(self.grid), width))

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs).flatten(2).mT.contiguous() + self.positions
