"""The fixed random matrices of feedback alignment (FA) and direct feedback alignment (DFA).

Both are drawn on the CPU in float64, so that a seed gives the same matrix on every device and in
every dtype.
"""

import torch
from torch import Tensor


def fa_feedback(weight: Tensor, generator: torch.Generator) -> Tensor:
    """What stands in for `weight` on the way back: Gaussian, of its shape and root mean square.

    A linear layer sends `signal @ feedback` back where backprop sends `signal @ weight`.
    """
    scale = weight.detach().cpu().double().square().mean().sqrt()
    drawn = torch.randn(weight.shape, generator=generator, dtype=torch.float64)
    return (drawn * scale).to(weight)


def dfa_feedback(outputs: int, width: int, generator: torch.Generator) -> Tensor:
    """B ~ N(0, 1/outputs), of shape (outputs, width), in float64.

    A layer of that width receives `error @ B`.
    """
    return torch.randn(outputs, width, generator=generator, dtype=torch.float64) / outputs**0.5
