"""One donor and one recipient with their data: all that a job works on."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nnassay.assays.graft.activations._config import ActivationsConfig
from nnassay.assays.graft.activations._items import Batch
from nnassay.assays.graft.activations._network import Network
from nnassay.assays.graft.activations._scoring import Metric
from nnassay.assays.graft.activations._strata import Strata
from nnassay.evidence import Arm
from nnassay.sites import Site, preserved

DONOR, UNRELATED, RECIPIENT = "donor", "unrelated donor", "recipient"


@dataclass(frozen=True)
class Setup:
    """What all the pairs of a run share."""

    donor_site: Site
    recipient_site: Site
    strata: Strata
    metric: Metric
    config: ActivationsConfig


@dataclass(frozen=True)
class Pair:
    """`unrelated` is the donor with another skill, if there is one."""

    donor: Network
    recipient: Network
    unrelated: Network | None
    strata: Strata
    metric: Metric
    config: ActivationsConfig

    @property
    def donors(self) -> list[Network]:
        return [self.donor, self.unrelated] if self.unrelated else [self.donor]

    def rows(self, arm: Arm, output: Any, batch: Batch, **columns: Any) -> list[dict[str, Any]]:
        """A row for each item of the batch."""
        scores = self.metric(output, batch.labels, len(batch.names))
        shared = arm.columns | {"metric": self.metric.name} | columns
        return [shared | {"item": i, "value": s} for i, s in zip(batch.names, scores, strict=True)]


@contextmanager
def opened(models: Mapping[str, nn.Module], setup: Setup, seed: int) -> Iterator[Pair]:
    """The pair, in eval mode with no gradients. The models and the RNG are restored after."""
    config = setup.config

    def network(role: str, site: Site, layers: Sequence[str]) -> Network:
        sample, axis = setup.strata.target.fit, config.feature_axis
        model = models[role].eval()
        return Network(role, model, site, layers=layers, sample=sample, feature_axis=axis)

    with preserved(*models.values()), _dense(), torch.inference_mode(False), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        yield Pair(
            network(DONOR, setup.donor_site, config.donor_layers),
            network(RECIPIENT, setup.recipient_site, config.recipient_layers),
            network(UNRELATED, setup.donor_site, ()) if UNRELATED in models else None,
            setup.strata,
            setup.metric,
            config,
        )


@contextmanager
def _dense() -> Iterator[None]:
    """In eval mode, `nn.TransformerEncoder` would hand its layers nested tensors."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)
