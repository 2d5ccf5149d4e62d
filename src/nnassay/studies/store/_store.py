"""A key-value store that each sequence fills as it goes.

    read[t] = value[s], for the latest s < t with key[s] = wanted[t]

Keys and values are words of the vocabulary. A write needs both, and a read that finds no write
gives nothing.
"""

import torch
from torch import Tensor

from nnassay.studies.store._world import NOTHING


def read(operations: Tensor) -> Tensor:
    """The word read at each position, as [batch, time].

    Args:
        operations: [batch, time, 3]: the key to write, the value to write and the key to read.
    """
    keys, values, wanted = operations.unbind(dim=2)
    times = torch.arange(keys.shape[1], device=keys.device)
    written = (keys != NOTHING) & (values != NOTHING)
    found = (wanted[:, :, None] == keys[:, None]) & written[:, None] & (times < times[:, None])
    latest = torch.where(found, times, -1).amax(dim=2)
    return values.gather(1, latest.clamp(min=0)).masked_fill(latest < 0, NOTHING)
