"""A classifier with a memory, whose accuracy in each arm is planted in lookup tables."""

from contextlib import contextmanager

import torch
from torch import nn

ITEMS, CLASSES = 300, 7
IDS = torch.arange(ITEMS)
LABELS = IDS % CLASSES
STRATA = {"all": (IDS, LABELS)}


def votes(accuracy, weight=1.0):
    """A table that votes for the right class on the first items, and a wrong one on the rest."""
    chosen = torch.where(accuracy * ITEMS > IDS, LABELS, (LABELS + 1) % CLASSES)
    return nn.Embedding.from_pretrained(weight * nn.functional.one_hot(chosen).float())


class WithMemory(nn.Module):
    """The memory outvotes the model's own path. Its second half is what an oracle would read."""

    def __init__(self, off, on, oracle=None):
        super().__init__()
        self.own = votes(off)
        halves = [votes(each, 3).weight for each in (on, on if oracle is None else oracle)]
        self.memory = nn.Embedding.from_pretrained(torch.cat(halves))
        self.address, self.enabled = None, True

    def forward(self, ids):
        read = self.memory(ids if self.address is None else self.address)
        return self.own(ids) + self.enabled * read

    @contextmanager
    def disabled(self):
        """Has no `finally`, as many a user's switch has none."""
        self.enabled = False
        yield
        self.enabled = True


@contextmanager
def oracle(model, batch):
    model.address = batch[0] + ITEMS
    yield
    model.address = None


def verdicts(result):
    return {f.claim: f.verdict for f in result.findings if f.verdict}
