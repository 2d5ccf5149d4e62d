"""The step that each arm adds to the recipient's state, before the strength α scales it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nnassay._seeds import derive_seed
from nnassay.assays.graft.activations import _arms as arms
from nnassay.assays.graft.activations._fit import Fitted
from nnassay.evidence import Arm
from nnassay.maps import normal, random_rotation, with_norm_of


@dataclass(frozen=True)
class Meeting:
    """The two networks' states for one batch.

    Attributes:
        real: Which rows are not padding.
        label: Names the batch, so that each batch has noise of its own.
    """

    fitted: Fitted
    donor: Tensor
    recipient: Tensor
    real: Tensor
    label: str

    @cached_property
    def mapped(self) -> Tensor:
        """The donor's state through the primary map."""
        return self.fitted.mapped(self.donor)


Step = Callable[[Meeting], Tensor]


def treatment(arm: Arm, fitted: Fitted, rank: int) -> Step:
    """For the arms that need no training."""
    if arm == arms.SUBSPACE:
        return _within(fitted.part("directions", arm.name)[:rank], fitted)
    if arm == arms.STEERING:
        return lambda met: fitted.part("vector", arm.name)
    return lambda met: fitted.mapped(met.donor, arm.name) - met.recipient


def sham_map(fitted: Fitted, rank: int, seed: int) -> Step:
    """A random rotation about the map's means, landing as far from them as the map does."""
    weight, centre = fitted.part("weight"), fitted.part("recipient_mean")
    rotation = random_rotation(seed, *weight.shape).to(weight)

    def step(met: Meeting) -> Tensor:
        turned = (met.donor - fitted.part("donor_mean")) @ rotation
        return centre + with_norm_of(turned, met.mapped - centre) - met.recipient

    return step


def noise(fitted: Fitted, rank: int, seed: int) -> Step:
    def step(met: Meeting) -> Tensor:
        drawn = normal(derive_seed(seed, met.label), *met.recipient.shape).to(met.recipient)
        return with_norm_of(drawn, met.mapped - met.recipient)

    return step


def shuffled_tokens(fitted: Fitted, rank: int, seed: int) -> Step:
    return lambda met: shuffled(met.mapped, met.real, derive_seed(seed, met.label)) - met.recipient


def random_subspace(fitted: Fitted, rank: int, seed: int) -> Step:
    weight = fitted.part("weight")
    return _within(normal(seed, rank, len(weight)).to(weight), fitted)


def random_vector(fitted: Fitted, rank: int, seed: int) -> Step:
    steering = fitted.part("vector", arms.STEERING.name)
    vector = with_norm_of(normal(seed, len(steering)).to(steering), steering)
    return lambda met: vector


NULLS: dict[Arm, Callable[[Fitted, int, int], Step]] = {
    arms.SHAM_MAP: sham_map,
    arms.NOISE: noise,
    arms.SHUFFLED_TOKENS: shuffled_tokens,
    arms.RANDOM_SUBSPACE: random_subspace,
    arms.RANDOM_VECTOR: random_vector,
}
"""Each random null's step, from the fit, the subspace's k and the seed of one draw."""


def shuffled(state: Tensor, real: Tensor, seed: int) -> Tensor:
    """Each item's real positions in a random order. Padding stays where it is."""
    keys = normal(seed, *real.shape).to(real.device).masked_fill(~real, torch.inf)
    drawn, places = keys.argsort(stable=True), (~real).byte().argsort(stable=True)
    order = torch.empty_like(drawn).scatter_(1, places, drawn)
    return state.take_along_dim(order[..., None], dim=1)


def _within(directions: Tensor, fitted: Fitted) -> Step:
    """The primary graft's step, projected on the span of these donor directions once mapped."""
    _, sizes, basis = torch.linalg.svd(directions @ fitted.part("weight"), full_matrices=False)
    # A direction that the map sends to nothing has no image to graft.
    basis = basis[sizes > 1e-5 * fitted.part("weight").abs().max()]
    return lambda met: (met.mapped - met.recipient) @ basis.T @ basis
