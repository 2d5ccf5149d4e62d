"""Holds a user's model: places it, calls it, scores it, and hands it back as it was given."""

from nnassay.models._calls import (
    arguments,
    differ,
    logits_in,
    on_outputs,
    output_of,
    watched,
)
from nnassay.models._code_hash import code_hash
from nnassay.models._holder import (
    Holder,
    SavedStructure,
    SavedWeights,
    evaluating,
    in_turn,
    is_language_model,
    structure_restored,
    within,
)
from nnassay.models._replay import Replay, Sites
from nnassay.models._scores import (
    UNLABELLED,
    Scores,
    accuracy,
    as_array,
    broken_items,
    check_labels,
    count_classes,
    distillation_loss,
    item_scores,
    item_texts,
    label_loss,
    not_classes,
    scores_of,
)
from nnassay.models._taps import Tap, TappedModel, TappedPass

__all__ = [
    "UNLABELLED",
    "Holder",
    "Replay",
    "SavedStructure",
    "SavedWeights",
    "Scores",
    "Sites",
    "Tap",
    "TappedModel",
    "TappedPass",
    "accuracy",
    "arguments",
    "as_array",
    "broken_items",
    "check_labels",
    "code_hash",
    "count_classes",
    "differ",
    "distillation_loss",
    "evaluating",
    "in_turn",
    "is_language_model",
    "item_scores",
    "item_texts",
    "label_loss",
    "logits_in",
    "not_classes",
    "on_outputs",
    "output_of",
    "scores_of",
    "structure_restored",
    "watched",
    "within",
]
