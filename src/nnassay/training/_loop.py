"""Trains a network by a rule: AdamW with a cosine schedule, on batches made on the device."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.data.examples import numpy_of
from nnassay.sites import tensors_hash
from nnassay.training._batches import Batches
from nnassay.training._chain import Chain
from nnassay.training._networks import NETWORKS, built_by
from nnassay.training._probes import fingerprint
from nnassay.training._rule import Rule, Step, credits_of
from nnassay.training._rules import Backprop


@dataclass(frozen=True)
class Recipe:
    """The network to train, and for how long. `depth` and `width` size a built-in one."""

    architecture: str | Callable[[], object]
    depth: int
    width: int
    epochs: int
    rate: float
    weight_decay: float

    def network(self, batches: Batches, seed: int) -> nn.Sequential:
        """A fresh nn.Sequential(stem, *blocks, head)."""
        seed = derive_seed(seed, "network")
        if isinstance(self.architecture, str):
            torch.manual_seed(seed)
            build = NETWORKS[self.architecture]
            return build(batches.shape, batches.classes, self.depth, self.width)
        if isinstance(self.architecture, nn.Module):
            raise InputError(
                "The architecture is a network, and each seed needs first weights of its own. Give "
                "a function that builds it."
            )
        network = built_by(self.architecture, seed, "The architecture")
        if not isinstance(network, nn.Sequential) or len(network) < 3:
            raise InputError(
                f"The architecture returned a {type(network).__name__}. Return "
                "nn.Sequential(stem, *blocks, head), with one block or more."
            )
        # The function may hand out layers that its caller still holds.
        return copy.deepcopy(network)


class Training:
    """A network, its rule and their optimizer. It seeds torch's global generator.

    The seed alone decides the first weights and the batches, so all rules are paired.

    Args:
        frozen: Whether the blocks stay as they were initialized.
    """

    def __init__(
        self, rule: Rule, batches: Batches, recipe: Recipe, seed: int, *, frozen: bool = False
    ) -> None:
        self._batches, self._recipe, self._seed = batches, recipe, seed
        self.network = recipe.network(batches, seed)
        self.rule = copy.deepcopy(rule)
        self._both = nn.ModuleDict({"network": self.network, "rule": self.rule})
        self._both.to(batches.device, batches.dtype).eval()
        torch.manual_seed(derive_seed(seed, "rule"))
        first = Step(self.network, *next(batches.epoch(seed)), progress=0.0)
        self.rule.prepare(first)
        self.rule.to(batches.device, batches.dtype)
        # What a rule makes on its first call must come from this seed too, in every job.
        self.rule.credit(first)
        for block in list(self.network)[1:-1] if frozen else ():
            block.requires_grad_(False)
        self._helpers = [each for each in self.rule.parameters() if each.requires_grad]
        learners = [each for each in self._both.parameters() if each.requires_grad]
        self._optimizer = torch.optim.AdamW(learners, weight_decay=recipe.weight_decay, fused=True)

    @property
    def chain(self) -> Chain:
        return Chain(self.network, list(self.network._modules)[1:-1])

    def epoch(self, epoch: int, penalty: float = 0.0) -> float:
        """Trains for the epoch of this number, from 0, and returns its mean loss."""
        steps = self._batches.steps_an_epoch
        torch.manual_seed(derive_seed(self._seed, "noise", epoch))
        batches = self._batches.epoch(derive_seed(self._seed, "batches", epoch))
        self._both.train()
        losses = []
        for done, (inputs, labels) in enumerate(batches, start=epoch * steps):
            progress = done / (self._recipe.epochs * steps)
            losses.append(self._differentiate(inputs, labels, progress, penalty))
            rate = self._recipe.rate * (1 + math.cos(math.pi * progress)) / 2
            self._optimizer.param_groups[0]["lr"] = rate
            self._optimizer.step()
        self._both.eval()
        return float(torch.cat(losses).cpu().double().mean())

    def arrays(self, *, optimizer: bool) -> dict[str, NDArray[Any]]:
        """The network's and the rule's state, and perhaps the optimizer's."""
        tensors = dict(self._both.state_dict())
        for index, state in self._optimizer.state_dict()["state"].items() if optimizer else ():
            tensors |= {f"optimizer.{index}.{name}": value for name, value in state.items()}
        return {name: numpy_of(tensor) for name, tensor in tensors.items()}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Undoes `arrays`."""
        names = self._both.state_dict().keys()
        self._both.load_state_dict({name: torch.tensor(arrays[name]) for name in names})
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name in arrays.keys() - names:
            _, index, part = name.split(".")
            moments[int(index)][part] = torch.tensor(arrays[name])
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})

    def probe_rule(self, inputs: Tensor, labels: Tensor) -> list[float | None]:
        """A fingerprint of the credits and the rule's loss, at several points of the schedule.

        No step is taken: AdamW's first one magnifies rounding, which differs between machines.
        """
        torch.manual_seed(0)
        seen = []
        for progress in (0, 0.25, 0.5, 0.75, 0.99, 1):
            # At 1 the rule is measured, and before that it trains.
            self._both.train(progress < 1)
            step = Step(self.network, inputs, labels, progress)
            seen += credits_of(self.rule, step)
            if progress < 1 and (own_loss := self.rule.loss(step)) is not None:
                seen.append(own_loss)
        return fingerprint(seen)

    def probe_network(self, inputs: Tensor, labels: Tensor) -> list[float | None]:
        """A fingerprint of the states and of each layer's gradient, in both modes."""
        torch.manual_seed(0)
        seen = []
        for mode in (True, False):
            self._both.train(mode).zero_grad()
            step = Step(self.network, inputs, labels)
            step.assign(step.backprop())
            seen += [*step.states, step.error]
            # A layer at a time, since a single bias may have only rounding for a gradient.
            for layer in self.network:
                found = [p.grad.flatten() for p in layer.parameters() if p.grad is not None]
                seen += [torch.cat(found)] if found else []
        return fingerprint(seen)

    def _differentiate(
        self, inputs: Tensor, labels: Tensor, progress: float, penalty: float
    ) -> Tensor:
        """Sets each `.grad` as the rule has it, and returns each example's loss."""
        if type(self.rule) is Backprop and not penalty:
            # One backward pass, where the credits and the local losses would take one each.
            losses = nn.functional.cross_entropy(self.network(inputs), labels, reduction="none")
            self._optimizer.zero_grad()
            losses.mean().backward()
            return losses.detach()
        step = Step(self.network, inputs, labels, progress)
        credits = credits_of(self.rule, step)
        own_loss = self.rule.loss(step)
        self._optimizer.zero_grad()
        step.assign(credits, penalty)
        if own_loss is not None:
            if not self._helpers:
                raise InputError(
                    f"The rule {self.rule.name} has a loss, and no parameters to descend it. Make "
                    "them in `prepare`, as attributes of the rule, or remove `loss`."
                )
            torch.autograd.backward(own_loss, inputs=self._helpers)
        return step.losses


def check_training(rule: Rule, batches: Batches, recipe: Recipe, seed: int, penalty: float) -> None:
    """Meets the faults of a rule and its network in one epoch, which should be a short one."""
    trial = Training(rule, batches, recipe, seed)
    before = dict(_loose_tensors(trial.rule))
    trial.epoch(0, penalty)
    trial.chain.trace(*next(batches.epoch(0)))
    for name, content in _loose_tensors(trial.rule):
        if content != before.get(name):
            raise InputError(
                f"The rule {rule.name} changes `{name}` as it trains, and a checkpoint would lose "
                "that. Keep it in a buffer (register_buffer) or an nn.ParameterList."
            )


def _loose_tensors(rule: Rule) -> Iterator[tuple[str, str]]:
    """The hash of each attribute that holds tensors outside the rule's state dict."""
    for name in vars(rule).keys() - vars(nn.Module()):
        value = getattr(rule, name)
        value = list(value.values()) if isinstance(value, Mapping) else value
        members = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(each, Tensor) for each in members):
            yield name, tensors_hash({str(at): each for at, each in enumerate(members)})
