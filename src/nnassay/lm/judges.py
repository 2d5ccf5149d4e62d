"""Judges of generated text: a regular expression, a text classifier, or the user's function."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from nnassay._errors import InputError, blamed_on, first_line
from nnassay.lm._loading import quiet_transformers
from nnassay.models import code_hash
from nnassay.runs import folder_here
from nnassay.sites import weights_hash

_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
_BATCH = 32


def has_collapsed(tokens: Sequence[int]) -> bool:
    """Whether there is no text, or at least half of its pairs of tokens repeat an earlier pair."""
    pairs = list(pairwise(tokens))
    return not tokens or (len(pairs) > 0 and 2 * len(set(pairs)) <= len(pairs))


@dataclass
class Judge:
    """Says of each text whether it shows the behaviour.

    Attributes:
        given: A function, a pattern, or with a `label` the name of a classifier.
    """

    given: Any
    label: str | None

    def __post_init__(self) -> None:
        if callable(self.given) and self.label is None:
            return
        if not isinstance(self.given, str) or not self.given:
            raise InputError(
                "The judge must be a regular expression, a function of the text, or with "
                "--judge-label the name of a text classifier."
            )
        if self.label is not None:
            return
        if _HUB_NAME.fullmatch(self.given) or Path(self.given[:200], "config.json").is_file():
            raise InputError(
                f"The judge '{self.given}' looks like a classifier. Name the behaviour's label "
                "with --judge-label; or, if it is a pattern, put it in parentheses."
            )
        try:
            re.compile(self.given)
        except re.error as error:
            raise InputError(
                f"The judge {self.given!r} is no regular expression: {error}. Correct it."
            ) from None

    def __getstate__(self) -> dict[str, Any]:
        """A worker loads the classifier itself."""
        return {"given": self.given, "label": self.label}

    def __call__(self, texts: Sequence[str]) -> list[float]:
        if callable(self.given):
            return [self._called(text) for text in texts]
        if self.label is None:
            return [float(re.search(self.given, text) is not None) for text in texts]
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        found: dict[str, float] = {}
        for start in range(0, len(distinct), _BATCH):
            batch = distinct[start : start + _BATCH]
            found.update(zip(batch, self._classified(batch), strict=True))
        return [found[text] for text in texts]

    @property
    def name(self) -> str:
        if callable(self.given):
            return f"the function {getattr(self.given, '__name__', type(self.given).__name__)}"
        if self.label is None:
            return f"the pattern {self.given}"
        return f"the label {self.label} of {self.given}"

    @property
    def hash(self) -> str:
        return code_hash(self.given) if self.label is None else weights_hash(self._classifier[0])

    def _called(self, text: str) -> float:
        with blamed_on("The judge", "Give a function of one text.", when=f"on {text!r:.60}"):
            found = self.given(text)
        found = found.item() if isinstance(found, np.generic | torch.Tensor) else found
        found = bool(found) if isinstance(found, re.Match | None) else found
        if not isinstance(found, Real) or not 0 <= float(found) <= 1:
            raise InputError(
                f"The judge returned {found!r:.60} for {text!r:.60}. Return True or False, or a "
                "number from 0 to 1."
            )
        return float(found)

    def _classified(self, texts: list[str]) -> list[float]:
        model, tokenizer, wanted = self._classifier
        fix = "Lower max_new_tokens, or use another classifier."
        with blamed_on(f"The judge '{self.given}'", fix), torch.no_grad():
            logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
        several = model.config.problem_type == "multi_label_classification" or logits.shape[1] == 1
        return (
            (logits[:, wanted] > 0 if several else logits.argmax(dim=1) == wanted).float().tolist()
        )

    @cached_property
    def _classifier(self) -> tuple[Any, Any, int]:
        """It runs on the CPU, and leaves an accelerator to the model that is steered."""
        try:
            place = folder_here(self.given)
            # At a commit, transformers does not ask the hub to convert a pickle.
            commit = Path(transformers.utils.cached_file(place, "config.json")).parent.name
            pinned = {"revision": commit, "trust_remote_code": False}
            tokenizer = transformers.AutoTokenizer.from_pretrained(place, **pinned)
            with quiet_transformers():
                model, info = transformers.AutoModelForSequenceClassification.from_pretrained(
                    place, use_safetensors=True, output_loading_info=True, **pinned
                )
        except Exception as error:  # the hub, the tokenizers and safetensors share no base class
            raise InputError(
                f"Cannot load the judge '{self.given}': {first_line(error)}. Name a text "
                "classifier that has safetensors weights."
            ) from error
        if info["missing_keys"]:
            raise InputError(f"'{self.given}' has no trained classifier. Name one that has.")
        labels = {str(name).casefold(): int(i) for i, name in model.config.id2label.items()}
        if (wanted := labels.get(str(self.label).casefold())) is None:
            raise InputError(
                f"The judge '{self.given}' has no label '{self.label}'. Use one of "
                f"{', '.join(list(model.config.id2label.values())[:30])}."
            )
        return model.float().eval(), tokenizer, wanted
