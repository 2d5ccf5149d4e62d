"""Loads causal language models, and scores items on them under many edits at once.

`ItemScorer` takes any kind of item and any edit. `Scorer` is for a sweep of thousands of vectors
over word pairs, where it mostly does without the full output head.
"""

from nnassay.lm._decoder import Reply
from nnassay.lm._edit_sets import EditSet
from nnassay.lm._engines import Edit
from nnassay.lm._item_scorer import ItemScorer
from nnassay.lm._loading import ModelSource, Source, source_of
from nnassay.lm._model import LanguageModel, states_at
from nnassay.lm._preflight import TOLERANCES, preflight, tolerance_of
from nnassay.lm._prompts import Prompting, check_items
from nnassay.lm._scorer import Scorer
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
    "Reply",
    "Scorer",
    "Source",
    "Tokens",
    "check_items",
    "preflight",
    "source_of",
    "states_at",
    "tolerance_of",
]
