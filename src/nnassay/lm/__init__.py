"""Loads causal language models, and scores items on them under many edits at once."""

from nnassay.lm._edit_sets import Edit, EditSet
from nnassay.lm._item_scorer import ItemScorer
from nnassay.lm._loading import ModelSource, Source, source_of
from nnassay.lm._model import LanguageModel, states_at
from nnassay.lm._passes import preflight
from nnassay.lm._preflight import TOLERANCES, tolerance_of
from nnassay.lm._prompts import Prompting, check_items
from nnassay.lm._text import Codec, Question, Tokens

__all__ = [
    "TOLERANCES",
    "Codec",
    "Edit",
    "EditSet",
    "ItemScorer",
    "LanguageModel",
    "ModelSource",
    "Prompting",
    "Question",
    "Source",
    "Tokens",
    "check_items",
    "preflight",
    "source_of",
    "states_at",
    "tolerance_of",
]
