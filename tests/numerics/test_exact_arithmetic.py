"""Where nothing is ill-conditioned, the exact reference agrees with PyTorch's own float64."""

import pytest
import torch
import torch.nn.functional as F

from nnassay.numerics import Exact
from nnassay.numerics.backward import GradientProblem, RoundingCheck

UNARY = "exp expm1 log log1p log2 log10 exp2 sqrt rsqrt reciprocal sin cos tan asin acos atan sinh"
UNARY += " cosh tanh asinh atanh erf erfc sigmoid logit abs relu sum mean prod var std norm max min"
ACTIVATIONS = ("gelu", "elu", "silu", "softplus", "logsigmoid", "mish", "hardtanh")
FUNCTIONS = {
    **{name: getattr(torch, name) for name in UNARY.split()},
    **{name: getattr(F, name) for name in ACTIVATIONS},
    "softmax": lambda x: x.softmax(1) + x.log_softmax(0) + x.logsumexp(1, keepdim=True),
    "layer_norm": lambda x: F.layer_norm(x, (3,), x[0], x[1]),
    "batch_norm": lambda x: F.batch_norm(x.T, None, None, training=True),
    "biased": lambda x: x.var(1, correction=0) + x.var(1, False) + x.var(1),
    "products": lambda x: F.linear(x, x, x[0, :2]) + x @ x[0] + x[0] @ x[1] + x[None] @ x.T[None],
    "cross_entropy": lambda x: F.cross_entropy(x, torch.tensor([0, 1])),
    "binary": lambda x: torch.add(x[0], x[1], alpha=2) ** x[0] / (1 - x[1]) + torch.atan2(*x),
    "pieces": lambda x: x.clamp(0.3, 0.6) + torch.maximum(*x) + x * (3 * x).floor(),
    "moves": lambda x: torch.cat([x.flip(0), F.pad(x[:, 1:], (1, 0), value=2.5)]).exp_().T.tril(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    x = torch.rand(2, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    problem = GradientProblem(FUNCTIONS[name], (x,), None, 0)
    exact = RoundingCheck(problem, Exact(), taped=False)
    torch.testing.assert_close(exact.outputs, problem.plain.outputs, rtol=1e-11, atol=1e-13)
    torch.testing.assert_close(exact.true, problem.plain.gradients, rtol=1e-11, atol=1e-13)
