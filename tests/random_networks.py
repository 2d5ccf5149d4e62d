"""Ordinary networks of random shape, in which no gradient is at fault."""

import random

import torch
import torch.nn.functional as F
from torch import nn

ACTIVATIONS = (nn.ReLU, nn.Tanh, nn.GELU, nn.SiLU, nn.Sigmoid, nn.ELU, nn.LeakyReLU, nn.Softplus)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Attention(nn.Module):
    """Its key bias has a true gradient of zero."""

    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        scores = self.query(x) @ self.key(x).mT / x.shape[-1] ** 0.5
        return scores.softmax(-1) @ self.value(x)


class Recurrent(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.cell = kind(width, width, batch_first=True)

    def forward(self, x):
        return self.cell(x)[0]


class Scored(nn.Module):
    def __init__(self, body, loss):
        super().__init__()
        self.body, self.loss = body, loss

    def forward(self, x, labels):
        out = self.body(x)
        if self.loss == "cross-entropy":
            return F.cross_entropy(out, labels)
        if self.loss == "squares":
            return (out - labels[:, None].to(out.dtype)).square().mean()
        return out.sum() if self.loss == "sum" else out


def mlp(pick, width):
    layers = []
    for _ in range(pick.randint(1, 4)):
        extra = pick.choice([[], [], [nn.LayerNorm(width)], [nn.Dropout(0.2)]])
        block = [nn.Linear(width, width), *extra, pick.choice(ACTIVATIONS)()]
        layers += [Residual(*block)] if pick.random() < 0.3 else block
    return layers, (width,), width


def convolutional(pick, width):
    layers, channels = [], 3
    for _ in range(pick.randint(1, 2)):
        layers += [nn.Conv2d(channels, 6, 3, padding=1), nn.BatchNorm2d(6)]
        layers += [pick.choice(ACTIVATIONS)(), nn.Dropout(0.1)]
        channels = 6
    pool = pick.choice([nn.MaxPool2d, nn.AvgPool2d])(2)
    return [*layers, pool, nn.Flatten()], (3, 6, 6), 54


def sequential(pick, width):
    layers = pick.choice(
        [
            lambda: [Residual(nn.LayerNorm(width), Attention(width))],
            lambda: [nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True)],
            lambda: [Recurrent(pick.choice([nn.GRU, nn.LSTM]), width)],
        ]
    )()
    return [*layers, nn.Flatten()], (5, width), 5 * width


def healthy(seed, dtype):
    """A module and its inputs."""
    pick = random.Random(seed)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        family = pick.choice([mlp, mlp, convolutional, sequential])
        layers, shape, features = family(pick, pick.choice([8, 16, 32, 64]))
        loss = pick.choice(["cross-entropy", "cross-entropy", "squares", "sum", "none"])
        outputs = 5 if loss == "cross-entropy" else pick.choice([1, 5])
        body = nn.Sequential(*layers, nn.Linear(features, outputs))
        batch = pick.choice([2, 4, 16, 32])
        inputs = torch.randn(batch, *shape).to(dtype), torch.randint(5, (batch,))
    return Scored(body, loss).to(dtype), inputs
