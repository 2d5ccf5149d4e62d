"""Functions whose true gradient is known in closed form, and which autograd gets wrong."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

F64, BF16, F16 = torch.float64, torch.bfloat16, torch.float16


class Case(NamedTuple):
    fn: object
    inputs: tuple
    operation: str
    cause: str
    true: float | None


def at(*values, dtype=torch.float32):
    return (torch.tensor(values, dtype=dtype),)


class SteepSigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.sigmoid(25 * x)

    @staticmethod
    def backward(ctx, gradient):
        e = torch.exp(-25 * ctx.saved_tensors[0])
        return gradient * 25 * e / (1 + e) ** 2


def matrix_root(a):
    values, vectors = torch.linalg.eigh((a + a.T) / 2)
    return (vectors * values.sqrt() @ vectors.T)[0, 1]


def softplus_by_pieces(x):
    return torch.clamp(x, min=0) + torch.log1p(torch.exp(-torch.abs(x)))


def looked_up(table):
    return F.embedding(torch.zeros(1000, dtype=torch.long), table).sum()


KNOWN = {
    "where-sqrt": Case(
        lambda x: torch.where(x > 0, x.sqrt(), x), at(-2), "sqrt", "NaN through a mask", 1
    ),
    "eigh": Case(matrix_root, (torch.eye(2),), "eigh", "singular formula", 0.25),
    "expm1": Case(lambda x: x.expm1().sum(), at(-20), "expm1", "saturation", math.exp(-20)),
    "expm1-small-entry": Case(
        lambda x: x.expm1().sum(), at(-20, 1), "expm1", "saturation", math.exp(-20)
    ),
    "expm1-float64": Case(torch.expm1, at(-40, dtype=F64), "expm1", "saturation", math.exp(-40)),
    "cdist": Case(
        lambda x: torch.cdist(x, x.new_full((30, 1), 10001.0))[0, 0],
        at([10000]),
        "cdist",
        "cancellation",
        -1,
    ),
    "sigmoid": Case(torch.sigmoid, at(7, dtype=BF16), "sigmoid", "saturation", 9.102e-4),
    "softplus": Case(softplus_by_pieces, at(0), "clamp", "kink", 0.5),
    "3-norm": Case(
        lambda x: torch.linalg.vector_norm(x, 3),
        at(1e-4, 1e-4, dtype=F16),
        "norm",
        "underflow",
        2 ** (-2 / 3),
    ),
    "steep-sigmoid": Case(
        SteepSigmoid.apply, at(-3.75), "exp in SteepSigmoid", "overflow", 25 * math.exp(-93.75)
    ),
    "embedding": Case(looked_up, at([1, 2], dtype=BF16), "embedding", "absorption", 1000),
}


class ForgetfulCube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0] ** 2


def deviation(x):
    return ((x * x).mean() - x.mean() ** 2).sqrt()


def entropy(p):
    return -torch.where(p > 0, p * p.log(), 0).sum()


def nuclear_square(a):
    u, s, vh = torch.linalg.svd(a)
    return (u * s**2 @ vh)[0, 1]


def gathered(x):
    return x[torch.zeros(5000, dtype=torch.long)].sum()


FURTHER = {
    "tanh": Case(torch.tanh, at(10), "tanh", "saturation", 4 * math.exp(-20)),
    "naive-softplus": Case(lambda x: (1 + x.exp()).log(), at(100), "exp", "overflow", 1),
    "deviation": Case(deviation, at(4999, 5000.5), "sub", "cancellation", -0.5),
    "entropy": Case(entropy, at(0, 0.5), "log", "NaN through a mask", None),
    "svd": Case(nuclear_square, (torch.eye(2),), "svd", "singular formula", None),
    "prod": Case(torch.prod, at(1e-30, 1e-30, 1e20), "prod", "underflow", 1e-10),
    "atan2": Case(lambda x: torch.atan2(x[0], x[1]), at(1e-25, 1e-25), "atan2", "underflow", 5e24),
    "gather": Case(gathered, at(1, 2, dtype=F16), "index", "absorption", 5000),
    "acos": Case(lambda x: x.cos().acos(), at(1e-4), "cos", "absorption", 1),
    "cross-entropy": Case(
        lambda x: F.cross_entropy(x, torch.tensor([0])),
        at([20, 0]),
        "log_softmax",
        "saturation",
        -math.exp(-20),
    ),
    "relu-pair": Case(lambda x: x.relu() - (-x).relu(), at(0), "relu", "kink", 1),
    "custom": Case(ForgetfulCube.apply, at(2), "ForgetfulCube", "wrong backward", 12),
    "item": Case(lambda x: (x / x.norm().item())[0], at(3, 4), "item", "detached path", 0.128),
    "floor": Case(
        lambda x: x * (x - 1e-9).floor(), at(3), "floor", "branch flipped by rounding", 2
    ),
    "layer-norm": Case(
        lambda x: F.layer_norm(x, (3,))[0], at(1e20, 2e20, 4e20), "layer_norm", "overflow", None
    ),
}


def custom(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * backward(*ctx.saved_tensors)

    return Custom.apply


def hooked(x):
    y = 2 * x
    y.register_hook(lambda gradient: gradient / 2)
    return y.sin()


def scaled_without_grad(x):
    with torch.no_grad():
        scale = x.exp()
    return x * scale


def one_among(value, dtype=torch.float32):
    values = torch.linspace(-1, 1, 500, dtype=dtype)
    values[77] = value
    return (values,)


def far_and_near(x):
    return torch.cdist(x, x.new_tensor([*range(300), 10001])[:, None])[:, -1].sum()


VARIATIONS = {
    "log of a slice": Case(
        lambda x: x[0].log() + x[1], at(1e-6, 1, dtype=F16), "log", "overflow", 9.87e5
    ),
    "root of a slice": Case(
        lambda x: (x[0] * x[0]).sqrt() + x[1], at(1e-25, 1), "mul", "underflow", 1
    ),
    "shared-by-float64": Case(torch.tanh, at(30), "tanh", "saturation", 4 * math.exp(-60)),
    "small-in-float64": Case(
        lambda x: x.expm1().sum(), at(-40, 1, dtype=F64), "expm1", "saturation", math.exp(-40)
    ),
    "small-among-many": Case(
        lambda x: x.expm1().sum(), one_among(-20), "expm1", "saturation", math.exp(-20)
    ),
    "small-selected": Case(
        lambda x: x[0].expm1() + x[1], at(-20, 1), "expm1", "saturation", math.exp(-20)
    ),
    "small-and-wrong": Case(
        lambda x: custom(torch.exp, lambda x: x.exp() * (x > -9))(x).sum(),
        at(-12, 1),
        "Custom",
        "wrong backward",
        math.exp(-12),
    ),
    "paths": Case(lambda x: 1e8 * x + x - 1e8 * x, at(1), "add", "absorption", 1),
    "offset": Case(lambda x: (x + 1e8 - 1e8) ** 2, at(3), "add", "absorption", 6),
    "loop": Case(lambda x: sum([x] * 600), at(1, dtype=BF16), "add", "absorption", 600),
    "scales": Case(
        lambda x: x * 1e4 * 1e4 * 1e-4 * 1e-4, at(1e-4, dtype=F16), "mul", "underflow", 1
    ),
    "logsumexp-float64": Case(
        lambda x: x.exp().sum().log(), at(-800, -801, dtype=F64), "exp", "underflow", 0.7311
    ),
    "cdist-float64": Case(
        lambda x: torch.cdist(x, x.new_full((30, 1), 1e9 + 1))[0, 0],
        at([1e9], dtype=F64),
        "cdist",
        "cancellation",
        -1,
    ),
    "cdist-one-pair": Case(far_and_near, at([10000], [0], [1]), "cdist", "cancellation", -1),
    "log-of-sigmoid": Case(lambda x: (1 - x.sigmoid()).log(), at(20), "sigmoid", "saturation", -1),
    "root-squared": Case(
        lambda x: x.square().sum().sqrt() ** 2, at(0, 0), "sqrt", "singular formula", 0
    ),
    "singular-matrix": Case(torch.det, at([1, 2], [2, 4]), "det", "singular formula", 4),
    "unselected": Case(lambda x: x.sqrt()[1], at(-1, 4), "sqrt", "NaN through a mask", 0),
    "python-branch": Case(
        lambda x: 2 * x if x + 1e-8 > 1 else x, at(1), "gt", "branch flipped by rounding", 2
    ),
    "detach": Case(lambda x: x * x.detach(), at(3), "detach", "detached path", 6),
    "no-graph": Case(lambda x: x.detach() ** 2, at(3), "detach", "detached path", 6),
    "no-grad": Case(scaled_without_grad, at(1), "exp", "detached path", 2 * math.e),
    "numpy": Case(
        lambda x: x * torch.from_numpy(x.detach().numpy() + 0), at(3), "NumPy", "detached path", 6
    ),
    "hook": Case(hooked, at(0.5), "hook", "wrong backward", 2 * math.cos(1)),
}
