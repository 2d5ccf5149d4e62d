"""Meets every fault of a rule, its network and its data before a run is started."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from nnassay._errors import InputError, blamed_on
from nnassay.assays.audit._config import MIN_EXAMPLES, RuleConfig
from nnassay.assays.audit._feed import Feed
from nnassay.assays.audit._training import Training
from nnassay.data import DataSet, Examples
from nnassay.sites import tensors_hash, usable_device, weights_hash
from nnassay.training import Rule

MAX_SIZE = 1 << 28
"""Of depth × width², where the MLP has half a billion parameters."""

_TRIAL_EXAMPLES = 8
_CHANNELS = (1, 3, 4)


def settled(config: RuleConfig, data: DataSet) -> RuleConfig:
    """The settings with device, dtype and epochs filled in, once they are seen to fit the data."""
    assert data.test is not None
    if len(data.test.y) < MIN_EXAMPLES:
        raise InputError(
            f"{data.name} has {len(data.test.y)} test examples. Give {MIN_EXAMPLES} or more."
        )
    if config.depth * config.width**2 > MAX_SIZE:
        raise InputError(f"depth × width² may be at most {MAX_SIZE:,}. Choose a smaller network.")
    shape = data.train.x.shape[1:]
    channels_last = len(shape) == 3 and shape[2] in _CHANNELS and shape[0] > max(_CHANNELS)
    spatial = config.augment or config.architecture in ("vit", "resnet")
    if (config.augment and len(shape) != 3) or (spatial and channels_last):
        raise InputError(
            f"The examples of {data.name} have shape {shape}. Give images as (channels, height, "
            "width), or use the mlp without augment."
        )
    where = {"device": usable_device(config.device), "dtype": config.dtype or "float32"}
    return config.model_copy(update=where).sized_for(len(data.train.y))


def tried_network(rule: Rule, config: RuleConfig, data: DataSet) -> nn.Sequential:
    """A fresh network, after a trial of training and measuring on a few examples."""
    few = Examples(*(array[:_TRIAL_EXAMPLES] for array in data.train))
    feed = Feed(DataSet(data.name, few, few, data.classes), config)
    fix = f"Check that rule and network fit examples of shape {feed.shape}."
    with blamed_on(f"A training step by the rule {rule.name}", fix):
        trial = Training(rule, feed, config, config.seed)
        before = dict(_loose_tensors(trial.rule))
        trial.epoch(0, max(config.penalties))
        trial.chain.trace(*next(feed.epoch(0)))
    for name, content in _loose_tensors(trial.rule):
        if content != before.get(name):
            raise InputError(
                f"The rule {rule.name} changes `{name}` as it trains, and a checkpoint would lose "
                "that. Keep it in a buffer (register_buffer) or an nn.ParameterList."
            )
    return Training(rule, feed, config, config.seed).network


def starts_alike(config: RuleConfig) -> bool:
    """Whether the user's function, which is known to work, ignores the seeds that it runs under."""
    if isinstance(config.architecture, str) or config.seeds == 1:
        return False
    made = set()
    for seed in range(2):
        torch.manual_seed(seed)
        made.add(weights_hash(config.architecture()))
    return len(made) == 1


def _loose_tensors(rule: Rule) -> Iterator[tuple[str, str]]:
    """The hash of each attribute that holds tensors outside the rule's state dict."""
    for name in vars(rule).keys() - vars(nn.Module()):
        value = getattr(rule, name)
        value = list(value.values()) if isinstance(value, Mapping) else value
        members = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(each, Tensor) for each in members):
            yield name, tensors_hash({str(at): each for at, each in enumerate(members)})
