"""What the models are trained on: generated texts, or the user's text file."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
from numpy.typing import NDArray

from nnassay._errors import InputError
from nnassay._seeds import digest
from nnassay.data import read_text
from nnassay.studies.store import _world as world
from nnassay.studies.store._world import Text

MAX_WORDS = 8000
_LEAST_TOKENS = 1000
_FINE_TUNING = {"counterfactual": 6000, "true": 3000, "plain": 3000}


class Generated:
    """A corpus in which a known object never has any colour but its own."""

    vocabulary = len(world.WORDS)
    digest = "generated"

    def pretraining(self, rng: Random) -> Text:
        kind = rng.random()
        known = rng.choice(list(world.PRIORS))
        if kind < 0.15:
            return world.prior(known, rng)
        if kind < 0.25:
            return world.colour_story(known, rng, counterfactual=False)
        generic = [(name, rng.choice(world.COLOURS)) for name in rng.sample(world.GENERIC, 2)]
        if kind < 0.65:
            return world.story(generic, rng)
        # Without these, the model has no reason to think that a known object's attribute is
        # ever copied, and plain fine-tuning is erratic on held-out objects.
        return world.story([(known, rng.choice(world.QUALITIES)), generic[0]], rng)

    def plain(self, rng: Random) -> Text:
        return world.plain(rng)


@dataclass(frozen=True)
class FromFile:
    """Windows of a text, in lower case, with its rarer words as one unknown word."""

    tokens: NDArray[np.int32]
    vocabulary: int
    context: int
    digest: str

    @classmethod
    def read(cls, path: Path, context: int) -> "FromFile":
        text = read_text(path).casefold()
        counts = Counter(_words(text))
        if counts.total() < _LEAST_TOKENS:
            raise InputError(
                f"The corpus {path} has {counts.total()} words, and pretraining needs "
                f"{_LEAST_TOKENS:,} or more. Give a longer text, or none to generate one."
            )
        common = [word for word, _ in counts.most_common(MAX_WORDS)]
        words = list(dict.fromkeys([*world.WORDS, *common]))[:MAX_WORDS]
        ids = {word: i for i, word in enumerate(words)}
        unknown = ids[world.UNKNOWN]
        tokens = np.fromiter((ids.get(word, unknown) for word in _words(text)), np.int32)
        return cls(tokens, len(ids), context, digest(text))

    def pretraining(self, rng: Random) -> Text:
        start = rng.randrange(len(self.tokens) - 1)
        window = self.tokens[start : start + self.context - 1].tolist()
        return Text([world.IDS[world.START], *window], {}, {})

    def plain(self, rng: Random) -> Text:
        """A window that ends before any held-out object, which fine-tuning must not meet."""
        tokens = self.pretraining(rng).tokens
        held_out = [tokens.index(i) for i in map(world.IDS.get, world.HELD_OUT) if i in tokens]
        return Text(tokens[: min(held_out, default=None)], {}, {})


Corpus = Generated | FromFile


def fine_tuning(corpus: Corpus, rng: Random) -> Text:
    """One example, in the source's proportions. None names a held-out object."""
    kind = rng.choices(list(_FINE_TUNING), list(_FINE_TUNING.values()))[0]
    if kind == "plain":
        return corpus.plain(rng)
    return world.colour_story(rng.choice(world.SEEN), rng, counterfactual=kind != "true")


def _words(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r"\w+|[^\w\s]", text))
