"""Keeps a data set on the device as it was stored, and prepares whole batches at once."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from nnassay.data import DataSet
from nnassay.sites import check_dtype, float64_device

_CHUNK_NUMBERS = 1 << 22


class Batches:
    """The training and test batches of a data set that has both splits."""

    def __init__(
        self,
        data: DataSet,
        size: int,
        device: str,
        dtype: str,
        *,
        augment: bool = False,
        standardize: bool = True,
    ) -> None:
        assert data.test is not None
        check_dtype(device, dtype)
        self.device, self.dtype = device, getattr(torch, dtype)
        self._size, self._augment = size, augment
        x, y, test_x, test_y = map(torch.from_numpy, (*data.train, *data.test))
        if x.ndim == 1:
            x, test_x = x[:, None], test_x[:, None]
        self.shape, self.classes = tuple(x.shape[1:]), len(data.classes)
        self.steps_an_epoch, self.test_size = -(-len(y) // size), len(test_y)
        # Data such as years or prices may have its spread in digits that the network's dtype lacks.
        exact = torch.float32 if x.dtype == torch.uint8 else torch.float64
        exact = torch.promote_types(exact, self.dtype)
        home = float64_device(device) if exact == torch.float64 else device
        self._moments = [each.to(home, exact) for each in _moments(x)] if standardize else None
        self._train, self._test = (x.to(home), y.to(home)), (test_x.to(home), test_y.to(home))

    def epoch(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Every training example once, in an order and with crops that only the seed decides."""
        (inputs, labels), generator = self._train, torch.Generator().manual_seed(seed)
        order = torch.randperm(len(labels), generator=generator).to(labels.device)
        for chosen in order.split(self._size):
            x = inputs.index_select(0, chosen)
            if self._augment:
                x = cropped_and_flipped(x, generator)
            yield self._prepared(x, labels[chosen])

    def test(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        return self._prepared(*(each[chosen] for each in self._test))

    def _prepared(self, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if self._moments is not None:
            mean, std = self._moments
            x = x.to(mean.dtype, copy=True).sub_(mean).div_(std)
        # Other integers may be the ids that an embedding takes.
        if x.dtype == torch.uint8 or x.is_floating_point():
            x = x.to(self.dtype)
        return x.to(self.device), labels.to(self.device)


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
