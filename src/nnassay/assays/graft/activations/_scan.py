"""Reads every item once before the run: its hash, its labels, and whether test repeats fit."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from nnassay._seeds import digest
from nnassay.assays.graft.activations._items import Batch
from nnassay.assays.graft.activations._pair import Pair
from nnassay.assays.graft.activations._scoring import check_labels, count_classes


def scan(pair: Pair) -> tuple[dict[str, str], list[str]]:
    """The hash of each stratum, and notes on it.

    Raises:
        InputError: A label cannot be scored.
    """
    classes = _fewest_classes(pair)
    hashes: dict[str, str] = {}
    tested: Counter[int] = Counter()
    repeated = 0
    for stratum, split, items in sorted(pair.strata.parts(), key=lambda part: part[1] != "test"):
        for batch in items.batches(pair.config.batch_size):
            hashes[f"{stratum} data"] = digest(hashes.get(f"{stratum} data"), batch.digest)
            if classes and stratum != "task-free":
                check_labels(batch.labels, classes, batch.names)
            if split == "test" and stratum in ("target", "control"):
                tested.update(_fingerprints(batch))
            elif split == "fit":
                repeated += sum(tested.pop(each, 0) for each in _fingerprints(batch))
    leak = (
        f"{repeated} test items have the same inputs as an item that was fitted on, which may "
        "flatter the maps and adapters."
    )
    return hashes, [leak] if repeated else []


def _fewest_classes(pair: Pair) -> int | None:
    """None under a metric of the user's, whose labels may be anything."""
    if pair.metric.function is not None:
        return None
    batch = pair.strata.target.fit[:1].batch()
    networks = (pair.donor, pair.recipient)
    return min(count_classes(each.output(batch.inputs), batch.labels) for each in networks)


def _fingerprints(batch: Batch) -> Iterator[int]:
    count = len(batch.names)
    parts = [
        part.cpu().reshape(count, -1).contiguous().view(torch.uint8).numpy()
        for part in tree_leaves(batch.inputs)
        if isinstance(part, Tensor) and part.shape[:1] == (count,)
    ]
    return (hash(tuple(line.tobytes() for line in lines)) for lines in zip(*parts, strict=True))
