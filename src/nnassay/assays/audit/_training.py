"""Trains one network by one rule: AdamW, with a cosine schedule."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.assays.audit._chain import Chain
from nnassay.assays.audit._config import RuleConfig
from nnassay.assays.audit._feed import Feed
from nnassay.assays.audit._networks import NETWORKS
from nnassay.training import Rule, Step, credits_of


class Training:
    """A network, its rule and their optimizer. It seeds torch's global generator.

    The seed alone decides the first weights and the batches, so all rules are paired.

    Args:
        frozen: Whether the blocks stay as they were initialized.
    """

    def __init__(
        self, rule: Rule, feed: Feed, config: RuleConfig, seed: int, *, frozen: bool = False
    ) -> None:
        self._feed, self._config, self._seed = feed, config, seed
        torch.manual_seed(derive_seed(seed, "network"))
        self.network = _network(feed, config)
        self.rule = copy.deepcopy(rule)
        self._both = nn.ModuleDict({"network": self.network, "rule": self.rule})
        self._both.to(config.device, feed.dtype).eval()
        torch.manual_seed(derive_seed(seed, "rule"))
        first = Step(self.network, *next(feed.epoch(seed)), progress=0.0)
        self.rule.prepare(first)
        self.rule.to(config.device, feed.dtype)
        # What a rule makes on its first call must come from this seed too, in every job.
        self.rule.credit(first)
        for block in list(self.network)[1:-1] if frozen else ():
            block.requires_grad_(False)
        self._helpers = [each for each in self.rule.parameters() if each.requires_grad]
        learners = [each for each in self._both.parameters() if each.requires_grad]
        self._optimizer = torch.optim.AdamW(learners, weight_decay=config.weight_decay, fused=True)

    @property
    def chain(self) -> Chain:
        return Chain(self.network, list(self.network._modules)[1:-1])

    def epoch(self, epoch: int, penalty: float = 0.0) -> float:
        """Trains for the epoch of this number, from 0, and returns its mean loss."""
        assert self._config.epochs is not None
        steps = self._feed.steps_an_epoch
        torch.manual_seed(derive_seed(self._seed, "noise", epoch))
        batches = self._feed.epoch(derive_seed(self._seed, "batches", epoch))
        self._both.train()
        losses = []
        for done, (inputs, labels) in enumerate(batches, start=epoch * steps):
            step = Step(self.network, inputs, labels, done / (self._config.epochs * steps))
            self._learn(step, penalty)
            losses.append(step.losses)
        self._both.eval()
        return float(torch.cat(losses).cpu().double().mean())

    def arrays(self, *, optimizer: bool) -> dict[str, NDArray[Any]]:
        """The network's and the rule's state, and perhaps the optimizer's."""
        tensors = dict(self._both.state_dict())
        for index, state in self._optimizer.state_dict()["state"].items() if optimizer else ():
            tensors |= {f"optimizer.{index}.{name}": value for name, value in state.items()}
        return {name: _array(tensor) for name, tensor in tensors.items()}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Undoes `arrays`."""
        self._both.load_state_dict({name: torch.tensor(arrays[name]) for name in self._names})
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name in arrays.keys() - self._names:
            _, index, part = name.split(".")
            moments[int(index)][part] = torch.tensor(arrays[name])
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})

    @property
    def _names(self) -> set[str]:
        return set(self._both.state_dict())

    def _learn(self, step: Step, penalty: float) -> None:
        credits = credits_of(self.rule, step)
        own_loss = self.rule.loss(step)
        self._optimizer.zero_grad()
        step.assign(credits, penalty)
        if own_loss is not None:
            torch.autograd.backward(own_loss, inputs=self._helpers)
        rate = self._config.rate * (1 + math.cos(math.pi * step.progress)) / 2
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()


def _network(feed: Feed, config: RuleConfig) -> nn.Sequential:
    if isinstance(config.architecture, str):
        return NETWORKS[config.architecture](feed.shape, feed.classes, config.depth, config.width)
    if isinstance(config.architecture, nn.Module):
        raise InputError(
            "The architecture is a network, and each seed needs first weights of its own. Give a "
            "function that builds it."
        )
    network = config.architecture()
    if not isinstance(network, nn.Sequential) or len(network) < 3:
        raise InputError(
            f"The architecture returned a {type(network).__name__}. Return "
            "nn.Sequential(stem, *blocks, head), with one block or more."
        )
    # The function may hand out layers that its caller still holds.
    return copy.deepcopy(network)


def _array(tensor: Tensor) -> NDArray[Any]:
    """NumPy has no bfloat16, and float32 holds it exactly."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
