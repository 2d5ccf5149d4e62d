"""Runs causal language models under many edits of a prompt's last position."""

from nnassay.lm._engine import Edit
from nnassay.lm._loading import ModelSource, Source, source_of
from nnassay.lm._model import LanguageModel
from nnassay.lm._preflight import TOLERANCES, preflight
from nnassay.lm._question import Question
from nnassay.lm._replies import Reply
from nnassay.lm._scorer import Scorer
from nnassay.lm._states import states_at
from nnassay.lm._text import Codec, Tokens

__all__ = [
    "TOLERANCES",
    "Codec",
    "Edit",
    "LanguageModel",
    "ModelSource",
    "Question",
    "Reply",
    "Scorer",
    "Source",
    "Tokens",
    "preflight",
    "source_of",
    "states_at",
]
