"""Reads a user's module as linear layers and the elementwise functions between them."""

import copy
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, fx, nn

from nnassay._errors import InputError, first_line
from nnassay.sites import unwrap
from nnassay.training._mlp import Activation, Layer, Mlp, with_slope

_ROWS = 8
_NEEDS = "A forecast needs a chain of nn.Linear layers with elementwise activations between them."


def read_mlp(given: nn.Module, x: Tensor) -> tuple[Mlp, Tensor]:
    """The MLP in a copy of the module, in eval mode and x's dtype, and its first layer's input."""
    # Inside a Sequential, the optional arguments of its forward keep their defaults.
    root = nn.Sequential(copy.deepcopy(unwrap(given))).to(x).eval()
    try:
        nodes = list(fx.Tracer().trace(root).nodes)
    except Exception as error:  # tracing runs the user's own code
        raise InputError(
            f"The model's forward cannot be traced ({first_line(error)}). Give its layers as an "
            "nn.Sequential."
        ) from None
    called = (_module(root, node) for node in nodes)
    linears = {at: module for at, module in enumerate(called) if type(module) is nn.Linear}
    _check_parts(root[0], list(linears.values()))
    root.requires_grad_(False)
    edges = [0, *linears, len(nodes) - 1]
    before, *between, after = (_function(root, nodes[a : b + 1]) for a, b in pairwise(edges))
    mlp = Mlp([Layer(linear.weight, linear.bias) for linear in linears.values()], between)
    try:
        inputs = before(x.clone())
        outputs = _checked_outputs(
            mlp, inputs[:_ROWS].flatten(1), [_name(nodes[at]) for at in linears]
        )
        # A model that does not reshape its input is given flat rows.
        _check_outputs(
            outputs, after, root(x[:_ROWS].clone() if inputs.ndim == 2 else x[:_ROWS].flatten(1))
        )
    except (RuntimeError, IndexError) as error:
        raise InputError(
            f"The model cannot train on inputs of shape {tuple(x.shape)}: {first_line(error)}. "
            "Check its first layer's size, and that its activations have gradients."
        ) from None
    return mlp, inputs.flatten(1)


def _module(root: nn.Module, node: fx.Node) -> nn.Module | None:
    return root.get_submodule(str(node.target)) if node.op == "call_module" else None


def _name(node: fx.Node) -> str:
    return str(node.target).removeprefix("0.")


def _check_parts(model: nn.Module, linears: Sequence[nn.Module]) -> None:
    used = [id(parameter) for linear in linears for parameter in linear.parameters()]
    for name, parameter in model.named_parameters():
        if used.count(id(parameter)) > 1:
            raise InputError(f"The parameter '{name}' is used twice. {_NEEDS}")
        if id(parameter) not in used and parameter.requires_grad:
            raise InputError(f"The parameter '{name}' is not of a plain nn.Linear in use. {_NEEDS}")
        if id(parameter) in used and not parameter.requires_grad:
            raise InputError(
                f"The parameter '{name}' is frozen, and a forecast trains every layer. Call "
                "requires_grad_() on the model first."
            )
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            raise InputError(f"The module '{name}' mixes examples while it trains. {_NEEDS}")
    if len(linears) < 2:
        raise InputError(f"The model has no hidden layer, so every rule is backprop. {_NEEDS}")


def _function(root: nn.Module, nodes: Sequence[fx.Node]) -> Activation:
    """What lies between the first node's output and the last node's input, as a module."""
    graph = fx.Graph()
    copies = {nodes[0]: graph.placeholder("z")}
    for node in nodes[1:]:
        if node is nodes[-1] and len(node.all_input_nodes) != 1:
            raise InputError(f"The model returns more than its last layer's output. {_NEEDS}")
        if any(source not in copies for source in node.all_input_nodes):
            raise InputError(f"The model's '{node.name}' takes a skip connection. {_NEEDS}")
        if node is not nodes[-1]:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[nodes[-1].all_input_nodes[0]])
    return fx.GraphModule(root, graph)


def _checked_outputs(mlp: Mlp, h: Tensor, names: Sequence[str]) -> Tensor:
    """The outputs for a few rows, once each activation is seen to have a diagonal Jacobian."""
    for layer, activation, name in zip(mlp.layers, mlp.activations, names, strict=False):
        z = nn.functional.linear(h, *layer)
        h, slope = with_slope(activation, z)
        probe = torch.randn(h.shape, generator=torch.Generator().manual_seed(0)).to(h)
        pulled = torch.autograd.functional.vjp(lambda v, f=activation: f(v.clone()), z, probe)[1]
        tolerance = 16 * torch.finfo(z.dtype).eps * slope.abs().max().clamp(min=1)
        if h.shape != z.shape or ((pulled - slope * probe).abs() > tolerance).any():
            raise InputError(f"What follows the layer '{name}' is not elementwise. {_NEEDS}")
    return nn.functional.linear(h, *mlp.layers[-1])


def _check_outputs(outputs: Tensor, after: Activation, own: Tensor) -> None:
    """`own` is what the model itself gives."""
    final = after(outputs.clone()).flatten()
    if not final.nan_to_num().equal(outputs.flatten().nan_to_num()):
        raise InputError(
            "The model changes the output of its last layer, and a forecast is of the squared "
            "loss on that output. Remove the final activation."
        )
    tolerance = 16 * torch.finfo(outputs.dtype).eps * outputs.abs().max()
    if ((own.flatten() - outputs.flatten()).abs() > tolerance).any():
        raise InputError("The model's outputs are not those of its layers. Remove any hooks.")
