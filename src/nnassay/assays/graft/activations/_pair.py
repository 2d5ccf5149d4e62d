"""A donor and a recipient with their items and metric: all that a job works on."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from nnassay._errors import InputError, blamed_on
from nnassay.assays.graft.activations._design import PRIMARY, ActivationsConfig
from nnassay.data.items import Batch, Items, items_of
from nnassay.experiments.engine import Cut, Splits, check_sizes, seed_torch, split_items
from nnassay.models import (
    TappedModel,
    TappedPass,
    accuracy,
    broken_items,
    evaluating,
    item_scores,
    logits_in,
    not_classes,
)
from nnassay.runs import Artifact
from nnassay.sites import Site

DONOR, UNRELATED, RECIPIENT = "donor", "unrelated donor", "recipient"

Seen = Callable[[Any, Any], Any]

_FEWEST = {"fit": 1, "select": 1, "test": 2}
_TEST_SHARE, _SELECT_SHARE = 0.5, 0.2


@dataclass(frozen=True)
class GraftData:
    """All the data of a run.

    Attributes:
        task_free: Inputs for the task-free maps, if they are not the control's fit split.
        seen_fit: The target's fit items that the seen/unseen split may fit on.
        seen_test: The target's test items, under `seen` and `unseen`.
    """

    target: Splits
    control: Splits
    task_free: Items | None = None
    seen_fit: Items | None = None
    seen_test: Mapping[str, Items] | None = None

    def split(self, name: str) -> dict[str, Items]:
        """Each stratum's items in one split."""
        return {"target": getattr(self.target, name), "control": getattr(self.control, name)}

    def fitting(self, *, only_seen: bool = False) -> dict[str, Items]:
        """The fit split, or what the seen/unseen split leaves of it."""
        return self.split("fit") | (
            {"target": self.seen_fit} if only_seen and self.seen_fit else {}
        )

    def parts(self) -> Iterator[tuple[str, str, Items]]:
        """Each stratum, split and its items."""
        for split in _FEWEST:
            yield from ((stratum, split, items) for stratum, items in self.split(split).items())
        if self.task_free:
            yield "task-free", "fit", self.task_free
        if self.seen_fit and self.seen_test:
            yield "seen", "fit", self.seen_fit
            yield from ((stratum, "test", items) for stratum, items in self.seen_test.items())


def strata_of(
    target: Any, control: Any, task_free: Any, seen: Seen | None, config: ActivationsConfig
) -> GraftData:
    strata = GraftData(
        _splits(target, "target", config),
        _splits(control, "control", config),
        None if task_free is None else items_of(task_free, "task-free").unlabelled(),
    )
    if strata.task_free:
        strata.task_free.check_steady()
    if seen is None:
        return strata
    fit, test = strata.target.fit, strata.target.test
    in_fit, in_test = (_marks(seen, items, config.batch_size) for items in (fit, test))
    if not in_fit.any() or min(in_test.sum(), (~in_test).sum()) < _FEWEST["test"]:
        raise InputError(
            f"`seen` marks {in_fit.sum()} of the target's {len(fit)} fit items, and "
            f"{in_test.sum()} of its {len(test)} test items. It must mark some and leave others."
        )
    tested = {"seen": test[in_test], "unseen": test[~in_test]}
    return replace(strata, seen_fit=fit[in_fit], seen_test=tested)


def _splits(given: Any, name: str, config: ActivationsConfig) -> Splits:
    cuts = [
        Cut("test", _TEST_SHARE, config.max_test),
        Cut("select", _SELECT_SHARE, config.max_select),
    ]
    splits = split_items(given, name, cuts, config.seed, _labelled, by_content=False)
    check_sizes(splits, name, _FEWEST)
    return splits


def _labelled(given: Any, name: str) -> Items:
    """A list of two holds the inputs and the labels."""
    items = items_of(tuple(given) if isinstance(given, list) and len(given) == 2 else given, name)
    items[:8].batch()
    items.check_steady()
    return items


def _marks(seen: Seen, items: Items, batch_size: int) -> Any:
    if not callable(seen):
        raise InputError(
            f"`seen` cannot be a {type(seen).__name__}. Give a function of a batch's inputs and "
            "labels that returns a bool for each item."
        )
    marks = []
    for batch in items.batches(batch_size):
        with blamed_on("The function `seen`", "It gets a batch's inputs and labels."):
            marked = torch.as_tensor(seen(batch.inputs, batch.labels))
        if marked.dtype != torch.bool or marked.shape != (len(batch.names),):
            raise InputError(
                f"`seen` gave {marked.dtype} of shape {tuple(marked.shape)} for "
                f"{len(batch.names)} items. Return one bool for each item."
            )
        marks.append(marked)
    return torch.cat(marks).cpu().numpy()


@dataclass(frozen=True)
class Metric:
    """The user's function, or accuracy if there is none."""

    function: Callable[[Any, Any], Any] | None = None

    @property
    def name(self) -> str:
        if self.function is None:
            return "accuracy"
        name = getattr(self.function, "__name__", "")
        return name if name.isidentifier() else "score"

    def __call__(self, output: Any, labels: Any, count: int) -> list[float]:
        """A score for each of the batch's `count` items."""
        first = next((each for each in tree_leaves(output) if isinstance(each, Tensor)), None)
        if (beside := logits_in(output) if first is None else first) is not None:
            labels = tree_map_only(Tensor, lambda each: each.to(beside.device, copy=True), labels)
        fix = "It gets the model's whole output and the labels, and returns a score for each item."
        with blamed_on("The metric", fix, when=f"on a {type(output).__name__}"):
            if self.function is not None:
                scores = item_scores(self.function(output, labels), count)
            elif fault := not_classes(logits_in(output), labels):
                raise InputError(
                    f"Accuracy cannot be scored, as {fault}. Correct that, or give metric=, a "
                    "function of the output and the labels."
                )
            else:
                scores = accuracy(output, labels).values
        broken = set(broken_items(output, count))
        return [math.nan if i in broken else score for i, score in enumerate(scores)]


@dataclass(frozen=True)
class Setup:
    """What all the pairs of a run share."""

    donor_site: Site
    recipient_site: Site
    strata: GraftData
    metric: Metric
    config: ActivationsConfig


@dataclass(frozen=True)
class Pair:
    """`unrelated` is the donor with another skill, if there is one."""

    donor: TappedModel
    recipient: TappedModel
    unrelated: TappedModel | None
    strata: GraftData
    metric: Metric
    config: ActivationsConfig

    @property
    def donors(self) -> list[TappedModel]:
        return [self.donor, self.unrelated] if self.unrelated else [self.donor]


@contextmanager
def opened(models: Mapping[str, nn.Module], setup: Setup, seed: int) -> Iterator[Pair]:
    """The pair, in eval mode with no gradients. The models and the RNG are restored after."""
    config = setup.config

    def tapped(role: str, site: Site, layers: Sequence[str]) -> TappedModel:
        def sample(count: int) -> Any:
            return setup.strata.target.fit[[0] * count].batch().inputs

        axis = config.feature_axis
        return TappedModel(
            role, models[role], site, layers=layers, sample=sample, feature_axis=axis
        )

    with evaluating(*models.values()), _dense():
        seed_torch(seed)
        yield Pair(
            tapped(DONOR, setup.donor_site, config.donor_layers),
            tapped(RECIPIENT, setup.recipient_site, config.recipient_layers),
            tapped(UNRELATED, setup.donor_site, ()) if UNRELATED in models else None,
            setup.strata,
            setup.metric,
            config,
        )


@contextmanager
def _dense() -> Iterator[None]:
    """In eval mode, `nn.TransformerEncoder` would hand its layers nested tensors."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


class PairedStates:
    """One batch as every arm sees it. Each network runs on it once.

    Args:
        layers: The donor's other layers to read.

    Attributes:
        recipient: The recipient's pass, which can be run again with another state.
        own: The recipient's state at the site.
        taught: The donor's output.
        of: Each donor's state at the site, by its role, on the recipient's device.
        real: Which rows of a state are not padding.
    """

    def __init__(self, pair: Pair, batch: Batch, layers: Sequence[str] = (), *, fast: bool) -> None:
        donor, recipient = pair.donor, pair.recipient
        self.batch = batch
        self.recipient = TappedPass(recipient, recipient.tap, batch.inputs, fast=fast)
        self.own = own = self.recipient.state
        taps = [donor.tap, *(donor.taps[path] for path in layers)]
        self.taught, (state, *others) = donor.read(batch.inputs, taps)
        check_positions(donor, state.shape[1:], own.shape[1:])
        self.of = {DONOR: state.to(own)}
        self.layers = {path: each.to(own) for path, each in zip(layers, others, strict=True)}
        if pair.unrelated:
            (state,) = pair.unrelated.states(batch.inputs, [pair.unrelated.tap])
            self.of[UNRELATED] = state.to(own)
        self.real = batch.real(own)
        self._mapped: dict[tuple[int, str], Tensor] = {}

    def mapped(self, fitted: "Fitted", role: str = DONOR) -> Tensor:
        """A donor's state through the primary map, which many arms start from."""
        if (key := (id(fitted), role)) not in self._mapped:
            self._mapped[key] = fitted.mapped(self.of[role])
        return self._mapped[key]

    def after(self, step: Tensor, strength: float) -> Any:
        """The recipient's output under `h ← h + α·step`."""
        return self.recipient.under(self.own + strength * step)

    @cached_property
    def size(self) -> int:
        """In bytes."""
        held = tree_leaves([self.taught, self.of, self.batch.inputs])
        return self.recipient.size + sum(each.nbytes for each in held if isinstance(each, Tensor))


@dataclass(frozen=True)
class Fitted:
    """One donor's part of an artifact. Each array is named `role/arm/part`."""

    arrays: Mapping[str, Tensor]

    @classmethod
    def of(cls, artifact: Artifact, role: str, pair: Pair) -> "Fitted":
        """On the recipient's device, in the dtype of its states."""
        dtype = torch.promote_types(pair.recipient.dtype, torch.float32)
        return cls(
            {
                name.removeprefix(f"{role}/"): torch.tensor(array).to(pair.recipient.device, dtype)
                for name, array in artifact.arrays.items()
                if name.startswith(f"{role}/")
            }
        )

    def part(self, name: str, arm: str = PRIMARY.name) -> Tensor:
        return self.arrays[f"{arm}/{name}"]

    def mapped(self, state: Tensor, arm: str = PRIMARY.name) -> Tensor:
        centred = state - self.part("donor_mean", arm)
        return centred @ self.part("weight", arm) + self.part("recipient_mean", arm)


def check_positions(donor: TappedModel, theirs: Sequence[int], ours: Sequence[int]) -> None:
    """Raises unless two states, each given by one item's shape, pair up position by position."""
    if tuple(theirs[:-1]) != tuple(ours[:-1]):
        raise InputError(
            f"The {donor.role}'s state has the positions {tuple(theirs[:-1])} with {theirs[-1]} "
            f"features, and the recipient's {tuple(ours[:-1])} with {ours[-1]}. Widths may differ, "
            "but sequence lengths and the sizes of feature maps must be equal. Choose sites that "
            "agree, or one position, as in nnassay.Site(path, positions=-1). If the features are "
            "on another axis, set feature_axis."
        )
