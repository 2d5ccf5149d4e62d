"""Scores from a model's output: a metric's, accuracy, and the standard losses."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from nnassay._errors import InputError
from nnassay.models._calls import logits_in

UNLABELLED = -100


@dataclass(frozen=True)
class Scores:
    """One score for each item, where higher is better. NaN says that the output was broken.

    Attributes:
        texts: Further columns for each item, such as `said` and `expected`.
        others: Further metrics, which are stored beside the score.
        tie_break: A finer score, by which a search orders settings that score the same.
    """

    values: list[float]
    texts: dict[str, list[str]] = field(default_factory=dict)
    others: dict[str, list[float]] = field(default_factory=dict)
    tie_break: list[float] = field(default_factory=list)

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        """The scores of several batches, one after another."""
        first = parts[0]
        return cls(
            [value for part in parts for value in part.values],
            {name: [text for part in parts for text in part.texts[name]] for name in first.texts},
            {name: [each for part in parts for each in part.others[name]] for name in first.others},
            [value for part in parts for value in part.tie_break],
        )


def scores_of(returned: Any, count: int) -> Scores:
    """From a metric's scores for `count` items, or from its pair of scores and what was said."""
    if isinstance(returned, Scores):
        return returned
    paired = isinstance(returned, tuple) and len(returned) == 2 and as_array(returned[0]).ndim > 0
    values = item_scores(returned[0] if paired else returned, count)
    return Scores(values, {"said": item_texts(returned[1], count, "The metric")} if paired else {})


def item_scores(returned: Any, count: int) -> list[float]:
    """What a metric returned for a batch of `count` items."""
    values = as_array(returned)
    if values.shape not in ((count,), (count, 1)) or values.dtype.kind not in "biuf":
        raise InputError(
            f"The metric returned {values.dtype} values of shape {values.shape} for {count} "
            "items. Return one score for each item, and no mean; for a loss, use "
            "reduction='none' and negate it."
        )
    return values.astype(float).ravel().tolist()


def as_array(held: Any) -> NDArray[Any]:
    """From tensors on any device and in any dtype, too."""
    if isinstance(held, Tensor):
        held = held.detach().cpu()
        return (held.double() if held.is_floating_point() else held).numpy()
    if isinstance(held, list | tuple) and any(isinstance(each, Tensor) for each in held):
        held = [as_array(each) for each in held]
    return np.asarray(held)


def item_texts(held: Any, count: int, who: str) -> list[str]:
    values = as_array(held)
    if values.shape != (count,):
        raise InputError(
            f"{who} gave outputs of shape {values.shape} for {count} items. Give one for each item."
        )
    return [str(value) for value in values.tolist()]


def broken_items(output: Any, count: int) -> list[int]:
    """The items whose logits hold NaN or +inf at their last position.

    Padding on the left may do so harmlessly, and a fault spreads to the right. Where the output's
    rows are not the items, as for a metric that runs them one by one, a broken row marks them all.
    """
    logits = logits_in(output)
    if logits is None or logits.sum() < torch.inf:
        return []
    faults = torch.atleast_1d(logits.isnan() | logits.isposinf())
    at_positions = faults if faults.ndim == 1 else faults.any(dim=-1)
    broken = at_positions.reshape(len(faults), -1)[:, -1]
    if len(broken) != count:
        return list(range(count)) if broken.any() else []
    return broken.nonzero().flatten().tolist()


def accuracy(output: Any, labels: Any) -> Scores:
    """Whether the top class is right at every labelled position of an item."""
    logits = logits_in(output)
    if isinstance(labels, Tensor) and labels.is_floating_point() and labels.frac().eq(0).all():
        labels = labels.long()
    if fault := not_classes(logits, labels):
        raise InputError(
            f"Accuracy cannot be scored, as {fault}. Correct that, or give a metric of your own."
        )
    assert logits is not None
    logits, labels = _classes_last(logits, labels), labels.to(logits.device, torch.long)
    asked, said = labels != UNLABELLED, logits.argmax(dim=-1)
    if len(strays := labels[asked & ((labels < 0) | (labels >= logits.shape[-1]))]):
        raise InputError(
            f"The label {strays.min()} is not one of the model's classes, 0 to "
            f"{logits.shape[-1] - 1}. Number the classes from 0, or give a metric of your own."
        )
    right = ((said == labels) | ~asked).reshape(len(labels), -1).all(dim=1)
    broken = (logits.isnan().any(dim=-1) & asked).reshape(len(labels), -1).any(dim=1)
    shown = {"said": said, "expected": labels} if labels.ndim == 1 else {}
    texts = {name: list(map(str, each.tolist())) for name, each in shown.items()}
    return Scores(right.float().masked_fill(broken, torch.nan).tolist(), texts)


def count_classes(output: Any, labels: Tensor) -> int:
    """For an output that `accuracy` can score."""
    logits = logits_in(output)
    assert logits is not None
    return logits.numel() // labels.numel()


def check_labels(labels: Tensor, classes: int, names: Sequence[str]) -> None:
    """Raises unless each item has a label, and each label is one of the classes."""
    for name, own in zip(names, labels.long().reshape(len(labels), -1).tolist(), strict=True):
        named = set(own) - {UNLABELLED}
        if not named:
            raise InputError(f"The item '{name}' has no label but {UNLABELLED}. Remove it.")
        if strays := [label for label in named if not 0 <= label < classes]:
            raise InputError(
                f"The item '{name}' has the label {strays[0]}, and a network's output has the "
                f"classes 0 to {classes - 1}. One that never saw a class still needs an output "
                f"for it. Correct that, or give a metric of your own."
            )


def label_loss(output: Any, labels: Any) -> Tensor | None:
    """Cross-entropy for classes and squared error for real values. None for anything else."""
    logits = logits_in(output)
    if logits is None or not isinstance(labels, Tensor):
        return None
    labels = labels.to(logits.device)
    if not not_classes(logits, labels):
        logits, labels = _classes_last(logits, labels).float(), labels.long().flatten()
        strays = (labels != UNLABELLED) & ((labels < 0) | (labels >= logits.shape[-1]))
        return None if strays.any() else functional.cross_entropy(logits.flatten(0, -2), labels)
    if labels.is_floating_point() and labels.squeeze().shape == logits.squeeze().shape:
        return functional.mse_loss(logits.float(), labels.float().reshape_as(logits))
    return None


def distillation_loss(output: Any, teacher: Any, labels: Any) -> Tensor | None:
    """Where the labels are classes, the KL divergence at their positions; else squared error."""
    logits, taught = logits_in(output), logits_in(teacher)
    if logits is None or taught is None or logits.shape != taught.shape:
        return None
    logits, taught = logits.float(), taught.to(logits.device).float()
    if not_classes(logits, labels):
        return functional.mse_loss(logits, taught)
    asked = labels.to(logits.device).long() != UNLABELLED
    ours, theirs = (_classes_last(each, labels)[asked].log_softmax(-1) for each in (logits, taught))
    return functional.kl_div(ours, theirs, log_target=True, reduction="batchmean")


def _classes_last(logits: Tensor, labels: Tensor) -> Tensor:
    """Classes are on the last axis, or on axis 1 as in segmentation."""
    is_last = logits.shape[:-1] == labels.shape
    return logits if is_last or logits.ndim < 2 else logits.movedim(1, -1)


def not_classes(logits: Tensor | None, labels: Any) -> str | None:
    """Says why, unless the labels are classes that these logits rank."""
    if logits is None or not isinstance(labels, Tensor):
        return "the output has no logits, or the labels are no tensor"
    if labels.is_floating_point():
        return "the labels are not whole numbers of an integer type"
    ranked = _classes_last(logits, labels)
    if ranked.shape[:-1] != labels.shape or ranked.shape[-1] < 2:
        return (
            f"an output of shape {tuple(logits.shape)} does not rank classes for labels of shape "
            f"{tuple(labels.shape)}"
        )
    return None
