"""The small modules that are trained: the adapter, and a linear probe."""

from torch import Tensor, nn
from torch.nn import functional

from nnassay.assays.graft.activations._fit import Fitted


class _Standardised(nn.Module):
    """Reads states on the fit split's scale, so that one learning rate suits every network."""

    mean: Tensor
    spread: Tensor

    def __init__(self, fitted: Fitted, side: str) -> None:
        super().__init__()
        self.register_buffer("mean", fitted.part("mean", side).clone())
        self.register_buffer("spread", fitted.part("spread", side).clamp(min=1e-30))

    def standard(self, state: Tensor) -> Tensor:
        return (state - self.mean) / self.spread


class Adapter(_Standardised):
    """The step `spread · up(gelu(down((h - mean) / spread)))`, which starts at zero."""

    def __init__(self, fitted: Fitted, width: int) -> None:
        super().__init__(fitted, "recipient")
        self.down, self.up = nn.Linear(len(self.mean), width), nn.Linear(width, len(self.mean))
        for parameter in self.up.parameters():
            nn.init.zeros_(parameter)
        self.to(self.mean)

    def forward(self, state: Tensor) -> Tensor:
        return self.spread * self.up(functional.gelu(self.down(self.standard(state))))


class Probe(_Standardised):
    """Logits from the donor's state: at each position, or from their mean if an item has one."""

    def __init__(self, fitted: Fitted, classes: int) -> None:
        super().__init__(fitted, "donor")
        self.read = nn.Linear(len(self.mean), classes).to(self.mean)

    def forward(self, state: Tensor, real: Tensor, labels: Tensor) -> Tensor:
        if labels.shape != real.shape:
            weights = real.flatten(1)[..., None]
            state = (state.flatten(1, -2) * weights).sum(dim=1) / weights.sum(dim=1)
        return self.read(self.standard(state))
