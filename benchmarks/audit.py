"""An epoch of DFA on the source's MLP, over images of CIFAR-10's shape, cropped and flipped.

The baseline is the usual script: a `Dataset` that crops, flips and standardizes each image with
tensor operations (which is quicker than going through PIL), a `DataLoader`, one call to autograd
for each block, and `torch.optim.AdamW` as it comes. Before timing, both take the same steps on the
same batches, and must reach the same weights. The pixels are random, which changes no time.

Where biotorch is installed (`pip install --no-deps biotorch` will do), its DFA runs on the same
loader. It feeds each linear layer apart and does not normalize, so only its time is compared.
"""

import copy
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from nnassay._seeds import derive_seed
from nnassay.data import data_set_of
from nnassay.training import RULES, Batches, Recipe, Training

IMAGES, CLASSES, WIDTH, BATCH, RATE = 12_800, 10, 256, 128, 1e-3
ROUNDS = 3


def comparisons() -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(IMAGES, 3, 32, 32), dtype=np.uint8)
    y = np.arange(IMAGES) % CLASSES
    _check_agreement(x[: 3 * BATCH], y[: 3 * BATCH])
    ours, _ = _training(x, y, "float32")
    loader = DataLoader(_Images(x, y), BATCH, shuffle=True)
    baselines = {
        "DataLoader loop, one autograd call a block": _Script(ours).epoch,
        "the same with fused AdamW": _Script(ours, fused=True).epoch,
    }
    if find_spec("biotorch"):
        baselines["biotorch"] = _Biotorch(ours).epoch
    runs = {"ours": partial(ours.epoch, 0)} | {k: partial(v, loader) for k, v in baselines.items()}
    # In turns, so that a busy spell on the machine favours none.
    rounds = [{name: _seconds(run) for name, run in runs.items()} for _ in range(ROUNDS)]
    seconds = {name: median(each[name] for each in rounds) for name in runs}
    for name in baselines:
        yield {
            "baseline": name,
            "ratio": round(seconds[name] / seconds["ours"], 2),
            "baseline_seconds": round(seconds[name], 2),
            "our_seconds": round(seconds["ours"], 2),
            "images": IMAGES,
        }


def _seconds(run: Callable[[], object]) -> float:
    """CPU seconds on one thread, which other work on the machine moves least."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    start = time.process_time()
    run()
    seconds = time.process_time() - start
    torch.set_num_threads(threads)
    return seconds


def _training(x: Any, y: Any, dtype: Any) -> tuple[Training, Batches]:
    # So many epochs that the schedule stays flat.
    recipe = Recipe("mlp", depth=4, width=WIDTH, epochs=100_000, rate=RATE, weight_decay=0.01)
    feed = Batches(data_set_of((x, y), (x[:1], y[:1])), BATCH, "cpu", dtype, augment=True)
    return Training(RULES["dfa"](), feed, recipe, seed=0), feed


def _check_agreement(x: Any, y: Any) -> None:
    ours, feed = _training(x, y, "float64")
    script = _Script(ours)
    ours.epoch(0)
    script.epoch(feed.epoch(derive_seed(0, "batches", 0)))
    torch.testing.assert_close(ours.network.state_dict(), script.network.state_dict())


class _Images(Dataset[tuple[Tensor, int]]):
    def __init__(self, x: Any, y: Any) -> None:
        self.x, self.y = torch.from_numpy(x), y.tolist()
        self.mean, self.std = torch.full((3, 1, 1), 0.5), torch.full((3, 1, 1), 0.29)

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        down, across = torch.randint(9, (2,)).tolist()
        image = F.pad(self.x[index], (4, 4, 4, 4))[:, down : down + 32, across : across + 32]
        if torch.rand(1) < 0.5:
            image = image.flip(-1)
        return (image / 255 - self.mean) / self.std, self.y[index]


class _Script:
    """Starts from the training's weights and feedback matrices."""

    def __init__(self, training: Training, **options: Any) -> None:
        self.network: nn.Sequential = copy.deepcopy(training.network)
        self.feedback = training.rule.get_buffer("feedback").split(WIDTH, dim=1)
        self.optimizer = torch.optim.AdamW(self.network.parameters(), RATE, **options)

    def epoch(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        *layers, head = self.network
        for state, labels in batches:
            outputs = []
            for layer in layers:
                outputs.append(layer(state))
                state = outputs[-1].detach()
            logits = head(state)
            error = logits.detach().softmax(dim=1) - F.one_hot(labels, CLASSES)
            self.optimizer.zero_grad()
            F.cross_entropy(logits, labels).backward()
            for output, matrix in zip(outputs, self.feedback, strict=True):
                credit = error @ matrix
                credit = credit / credit.square().mean(dim=1, keepdim=True).sqrt()
                (output * credit).sum(dim=1).mean().backward()
            self.optimizer.step()


class _Biotorch:
    def __init__(self, training: Training) -> None:
        from biotorch.module.biomodule import BioModule

        # It reports on stdout, where the results go.
        with redirect_stdout(sys.stderr):
            self.model = BioModule(
                copy.deepcopy(training.network).train(), "dfa", output_dim=CLASSES
            )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), RATE)

    def epoch(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        for images, labels in batches:
            self.optimizer.zero_grad()
            F.cross_entropy(self.model(images, labels, F.cross_entropy), labels).backward()
            self.optimizer.step()
