"""The fit stage: one streamed pass over the fit split gives every map, and the contrast.

The contrast's directions are the eigenvectors of `C_target + δδᵀ - C_control`, where δ is the
donor's mean target state minus its mean control state. Along them, target states stray further
from the control's mean than control states do.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nnassay._errors import InputError
from nnassay.assays.graft.activations import _arms as arms
from nnassay.assays.graft.activations._arms import Design
from nnassay.assays.graft.activations._items import Items
from nnassay.assays.graft.activations._network import Network, Tap
from nnassay.assays.graft.activations._pair import Pair
from nnassay.maps import Streamed, fit_map
from nnassay.runs import Artifact, Job, Needs, Output

Link = tuple[Network, Tap, Tap]
"""A donor, its tap, and the recipient's tap."""


@dataclass(frozen=True)
class Fitted:
    """One donor's part of an artifact. Each array is named `role/arm/part`."""

    arrays: Mapping[str, Tensor]

    @classmethod
    def of(cls, artifact: Artifact, role: str, pair: Pair) -> "Fitted":
        """On the recipient's device, in the dtype of its states."""
        dtype = torch.promote_types(pair.recipient.dtype, torch.float32)
        return cls(
            {
                name.removeprefix(f"{role}/"): torch.tensor(array).to(pair.recipient.device, dtype)
                for name, array in artifact.arrays.items()
                if name.startswith(f"{role}/")
            }
        )

    def part(self, name: str, arm: str = arms.PRIMARY.name) -> Tensor:
        return self.arrays[f"{arm}/{name}"]

    def mapped(self, state: Tensor, arm: str = arms.PRIMARY.name) -> Tensor:
        centred = state - self.part("donor_mean", arm)
        return centred @ self.part("weight", arm) + self.part("recipient_mean", arm)


def fit(pair: Pair, design: Design, job: Job, needs: Needs) -> Output:
    links = [(donor, donor.tap, pair.recipient.tap) for donor in pair.donors]
    groups = pair.strata.fitting(only_seen=job.params["only_seen"])
    if pair.strata.task_free:
        groups["task-free"] = pair.strata.task_free
    moments = {name: stream(pair, items, links) for name, items in groups.items()}
    arrays: dict[str, Any] = {}
    for i, donor in enumerate(pair.donors):
        found = _fitted(design, {name: each[i] for name, each in moments.items()})
        arrays |= {f"{donor.role}/{name}": each.numpy() for name, each in found.items()}
    return Output(arrays=arrays)


def stream(pair: Pair, items: Items, links: Sequence[Link]) -> list[Streamed]:
    """Each link's moments over the items. Each network runs once on each batch."""
    wanted: dict[Network, dict[Tap, None]] = {pair.recipient: {}}
    for donor, source, target in links:
        wanted.setdefault(donor, {})[source] = wanted[pair.recipient][target] = None
    moments = [Streamed(source.width, target.width) for _, source, target in links]
    for batch in items.batches(pair.config.batch_size):
        states = {
            network: dict(zip(taps, network.states(batch.inputs, list(taps)), strict=True))
            for network, taps in wanted.items()
        }
        for (donor, source, target), so_far in zip(links, moments, strict=True):
            theirs, ours = states[donor][source], states[pair.recipient][target]
            check_positions(donor, theirs.shape[1:], ours.shape[1:])
            so_far.add(theirs[batch.real(theirs)], ours[batch.real(ours)])
    return moments


def check_positions(donor: Network, theirs: Sequence[int], ours: Sequence[int]) -> None:
    """Raises unless two states, each given by one item's shape, pair up position by position."""
    if tuple(theirs[:-1]) != tuple(ours[:-1]):
        raise InputError(
            f"The {donor.role}'s state has the positions {tuple(theirs[:-1])} with {theirs[-1]} "
            f"features, and the recipient's {tuple(ours[:-1])} with {ours[-1]}. Widths may differ, "
            "but sequence lengths and the sizes of feature maps must be equal. Choose sites that "
            "agree, or one position, as in nnassay.Site(path, positions=-1). If the features are "
            "on another axis, set feature_axis."
        )


def map_arrays(name: str, kind: str, moments: Streamed) -> dict[str, Tensor]:
    fitted = fit_map(kind, moments)
    return {
        f"{name}/weight": fitted.weight,
        f"{name}/donor_mean": fitted.source_mean,
        f"{name}/recipient_mean": fitted.target_mean,
    }


def _fitted(design: Design, moments: dict[str, Streamed]) -> dict[str, Tensor]:
    target, control = moments["target"].source, moments["control"].source
    gap = target.mean - control.mean
    excess = target.covariance + gap.outer(gap) - control.covariance
    moments["target"].merge(moments["control"])
    rows = {"task": moments["target"], "task-free": moments.get("task-free", moments["control"])}
    arrays: dict[str, Tensor] = {}
    for arm in design.among(*arms.MAPS):
        kind, fitted_on = arms.MAPS[arm]
        arrays |= map_arrays(arm.name, kind, rows[fitted_on])
    weight = arrays[f"{arms.PRIMARY.name}/weight"]
    sides = {"donor": rows["task"].source, "recipient": rows["task"].target}
    return arrays | {
        f"{arms.STEERING.name}/vector": gap @ weight,
        f"{arms.SUBSPACE.name}/directions": torch.linalg.eigh(excess)[1].flip(1).T,
        **{f"{name}/mean": side.mean for name, side in sides.items()},
        **{f"{name}/spread": side.covariance.diag().mean().sqrt() for name, side in sides.items()},
    }
