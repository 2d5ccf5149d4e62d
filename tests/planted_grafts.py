"""Networks whose states are a known rotation of one another, with a skill that only one has.

An input has two channels. Control items arrive on the first, and target items on the second, which
only a skilled network reads. An item's class is the largest of its first four features.
"""

import torch
from torch import nn

import nnassay

WIDTH, CLASSES = 8, 4


def rotation(width, seed):
    """A [WIDTH, width] matrix with orthonormal rows."""
    drawn = torch.randn(width, WIDTH, generator=torch.Generator().manual_seed(seed))
    return torch.linalg.qr(drawn)[0].T


def network(turn, *, skilled):
    """The site is "1"."""
    first, head = nn.Linear(2 * WIDTH, turn.shape[1]), nn.Linear(turn.shape[1], CLASSES)
    with torch.no_grad():
        first.weight.copy_(torch.cat([turn, turn * skilled]).T)
        first.bias.copy_(turn.sum(0))
        head.weight.copy_(turn[:CLASSES])
        head.bias.fill_(-1)
    return nn.Sequential(nn.Identity(), first, nn.Identity(), head)


def donor(*, skilled=True):
    return network(torch.eye(WIDTH), skilled=skilled)


def recipient(width=WIDTH):
    return network(rotation(width, seed=0), skilled=False)


def stratum(channel, count=200, positions=()):
    generator = torch.Generator().manual_seed(channel)
    features = torch.randn(count, *positions, WIDTH, generator=generator)
    inputs = torch.cat([features * (channel == 0), features * (channel == 1)], dim=-1)
    return inputs, features[..., :CLASSES].argmax(-1)


def graft(*models, positions=(), **given):
    """The primary treatment alone, unless others are asked for."""
    strata = {"target": stratum(1, 200, positions), "control": stratum(0, 200, positions)}
    usual = {"site": "1", "treatments": (), "batch_size": 100, "progress": False}
    return nnassay.graft_activations(*(models or (donor(), recipient())), **usual | strata | given)


def verdict(result, claim, treatment="procrustes-task-free"):
    (found,) = (
        each
        for each in result.findings
        if each.claim == claim and each.where.get("treatment", treatment) == treatment
    )
    return found.verdict


def levels(result, stratum="target", step="graft"):
    rows = result.evidence.query("step == @step and stratum == @stratum")
    return rows.groupby("arm")["value"].mean()
