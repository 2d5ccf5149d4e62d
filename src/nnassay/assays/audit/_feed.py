"""Keeps a data set on the device as it was stored, and prepares whole batches at once."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from nnassay.assays.audit._config import RuleConfig
from nnassay.data import DataSet

_CHUNK_NUMBERS = 1 << 22


class Feed:
    """A data set that has a test split."""

    def __init__(self, data: DataSet, config: RuleConfig) -> None:
        assert data.test is not None
        self._config = config
        self._x, self._y, self._test_x, self.test_y = (
            torch.from_numpy(array).to(config.device) for array in (*data.train, *data.test)
        )
        if self._x.ndim == 1:
            self._x, self._test_x = self._x[:, None], self._test_x[:, None]
        self.shape, self.classes = tuple(self._x.shape[1:]), len(data.classes)
        self.steps_an_epoch = -(-len(self._y) // config.batch_size)
        self.dtype = getattr(torch, str(config.dtype))
        self._moments = _moments(self._x) if config.standardize else None

    def epoch(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Every training example once, in an order and with crops that only the seed decides."""
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(len(self._y), generator=generator).to(self._y.device)
        for chosen in order.split(self._config.batch_size):
            x = self._x.index_select(0, chosen)
            if self._config.augment:
                x = cropped_and_flipped(x, generator)
            yield self._as_inputs(x), self._y[chosen]

    def test(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        return self._as_inputs(self._test_x[chosen]), self.test_y[chosen]

    def _as_inputs(self, x: Tensor) -> Tensor:
        if self._moments is None:
            return x.to(self.dtype) if x.dtype == torch.uint8 or x.is_floating_point() else x
        mean, std = self._moments
        # Data such as years or prices may have its spread in digits that the network's dtype lacks.
        exact = torch.float32 if x.dtype == torch.uint8 else torch.float64
        x = x.to(torch.promote_types(exact, self.dtype), copy=True)
        return x.sub_(mean.to(x)).div_(std.to(x)).to(self.dtype)


def cropped_and_flipped(images: Tensor, generator: torch.Generator) -> Tensor:
    """Each image shifted by up to an eighth of its side, and half of them mirrored.

    The batch is in random order, so its first half is a random half.
    """
    count, channels, height, width = images.shape
    rim = -(-min(height, width) // 8)
    padded = nn.functional.pad(images, (rim,) * 4).contiguous()
    down, across = torch.randint(2 * rim + 1, (2, count, 1, 1), generator=generator)
    planes = torch.arange(count * channels).view(count, channels, 1)
    starts = (planes * padded.shape[2] + down + torch.arange(height)) * padded.shape[3] + across
    # Copying whole rows is four times as fast as gathering pixels.
    rows = padded.view(-1).unfold(0, width, 1).index_select(0, starts.view(-1).to(images.device))
    cropped = rows.view(images.shape)
    cropped[: count // 2] = cropped[: count // 2].flip(-1)
    return cropped


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and spread of each feature of vectors, each channel of images, or else of all."""
    axes = {2: [0], 4: [0, 2, 3]}.get(x.ndim, list(range(x.ndim)))
    chunks = x.split(max(1, _CHUNK_NUMBERS // x[0].numel()))
    sums = torch.stack([chunk.double().sum(dim=axes, keepdim=True) for chunk in chunks]).sum(dim=0)
    count = x.numel() / sums.numel()
    mean = sums / count
    squares = [(chunk - mean).square_().sum(dim=axes, keepdim=True) for chunk in chunks]
    std = (torch.stack(squares).sum(dim=0) / count).sqrt()
    return mean, std.where(std > 1e-12 * mean.abs(), 1)
