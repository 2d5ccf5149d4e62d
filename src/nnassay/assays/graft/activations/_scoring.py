"""How a network's output is scored, and the losses that conventional learning would use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from nnassay._errors import InputError, blamed_on
from nnassay.models import item_scores, logits_in

UNLABELLED = -100

_OWN_METRIC = "or give metric=, a function of the output and the labels"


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
            return item_scores((self.function or accuracy)(output, labels), count)


def accuracy(output: Any, labels: Any) -> Tensor:
    """Whether the top class is right at every labelled position of an item."""
    logits = logits_in(output)
    if fault := _not_classes(logits, labels):
        raise InputError(f"Accuracy cannot be scored, as {fault}. Correct that, {_OWN_METRIC}.")
    assert logits is not None
    logits, labels = _classes_last(logits, labels), labels.long()
    right = (logits.argmax(dim=-1) == labels) & ~logits.isnan().any(dim=-1)
    return (right | (labels == UNLABELLED)).reshape(len(labels), -1).all(dim=1)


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
                f"for it. Correct that, {_OWN_METRIC}."
            )


def label_loss(output: Any, labels: Any) -> Tensor | None:
    """Cross-entropy for classes and squared error for real values. None for anything else."""
    logits = logits_in(output)
    if logits is None or not isinstance(labels, Tensor):
        return None
    labels = labels.to(logits.device)
    if not _not_classes(logits, labels):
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
    if _not_classes(logits, labels):
        return functional.mse_loss(logits, taught)
    asked = labels.to(logits.device).long() != UNLABELLED
    ours, theirs = (_classes_last(each, labels)[asked].log_softmax(-1) for each in (logits, taught))
    return functional.kl_div(ours, theirs, log_target=True, reduction="batchmean")


def _classes_last(logits: Tensor, labels: Tensor) -> Tensor:
    """Classes are on the last axis, or on axis 1 as in segmentation."""
    is_last = logits.shape[:-1] == labels.shape
    return logits if is_last or logits.ndim < 2 else logits.movedim(1, -1)


def _not_classes(logits: Tensor | None, labels: Any) -> str | None:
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
