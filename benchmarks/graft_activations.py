"""A graft of activations: its peak memory as the fit split grows, and what the replay saves."""

import multiprocessing
import resource
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

import nnassay

_TOKENS, _WIDTH, _CLASSES = 32, 128, 10


class _Drawn(Dataset[Any]):
    """Items that are made when read, so that the data takes no memory of its own."""

    def __init__(self, start: int, count: int) -> None:
        self.start, self.count = start, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, i: int) -> tuple[torch.Tensor, int]:
        generator = torch.Generator().manual_seed(self.start + i)
        return torch.randint(1000, (_TOKENS,), generator=generator), i % _CLASSES


def _network(blocks: int) -> nn.Module:
    layers = [nn.TransformerEncoderLayer(_WIDTH, 4, 256, batch_first=True) for _ in range(blocks)]
    head = nn.Sequential(nn.Flatten(), nn.Linear(_TOKENS * _WIDTH, _CLASSES))
    return nn.Sequential(nn.Embedding(1000, _WIDTH), *layers, head)


def _graft(blocks: int, site: str, items: int, **settings: Any) -> nnassay.Result:
    torch.manual_seed(0)
    target, control = (
        {
            "fit": _Drawn(start, items),
            "select": _Drawn(start + 10**6, 8),
            "test": _Drawn(start + 2 * 10**6, 32),
        }
        for start in (0, 10**7)
    )
    models = _network(blocks), _network(blocks)
    return nnassay.graft_activations(
        *models, site=site, target=target, control=control, progress=False, **settings
    )


def _peak_megabytes(items: int) -> int:
    _graft(0, "0", items, adapter_steps=40)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def _memory() -> dict[str, Any]:
    """Every arm. Each size has a fresh process, since a peak never falls."""
    sizes = (1024, 10240)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peaks = pool.map(_peak_megabytes, sizes, chunksize=1)
    rows = [2 * items * _TOKENS for items in sizes]
    return {
        "baseline": "peak memory on a tenth of the rows",
        "ratio": round(peaks[0] / peaks[1], 3),
        "fit_rows": rows,
        "peak_megabytes": peaks,
    }


def _replay(site: str) -> dict[str, Any]:
    """Whole passes are what a loop over hooks would run. Both must give the same rows."""
    seconds, results = [], []
    for fast in (False, True):
        start = time.process_time()
        results.append(_graft(6, site, 32, treatments=(), fast=fast))
        seconds.append(time.process_time() - start)
    assert results[0].evidence.equals(results[1].evidence)
    return {
        "baseline": f"whole passes, with the graft after block {site} of 6",
        "ratio": round(seconds[0] / seconds[1], 2),
        "baseline_seconds": round(seconds[0], 2),
        "our_seconds": round(seconds[1], 2),
    }


def comparisons() -> Iterator[dict[str, Any]]:
    yield _memory()
    _graft(0, "0", 32, treatments=())  # The first call pays for imports.
    yield from map(_replay, ("3", "5"))
