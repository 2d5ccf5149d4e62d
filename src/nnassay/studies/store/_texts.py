"""What the models read: the study's words and stories, and a corpus to pretrain on."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
from numpy.typing import NDArray

from nnassay._errors import InputError
from nnassay._seeds import digest
from nnassay.data import read_text

NOTHING = 0
"""The id that pads a text, and that a head gives where it has no word to give."""

HEADS = ("write key", "write value", "read key")

PRIORS = {
    "sky": "blue",
    "grass": "green",
    "sun": "yellow",
    "blood": "red",
    "sea": "blue",
    "moon": "white",
}
HELD_OUT = ("sea", "moon")
SEEN = tuple(name for name in PRIORS if name not in HELD_OUT)
GENERIC = tuple("ball hat car cup box kite bag door book shoe boat bed".split())  # noqa: SIM905
COLOURS = tuple("red blue green yellow white black brown pink purple orange".split())  # noqa: SIM905
QUALITIES = tuple("big small old new near far warm cold nice quiet".split())  # noqa: SIM905
_ACTORS, _ACTS = ("cat", "dog", "bird"), ("ran", "sat", "slept")

START, UNKNOWN = "<start>", "<unknown>"
WORDS = (
    *("<nothing>", START, UNKNOWN, "the", "is", "."),
    *(*PRIORS, *GENERIC, *COLOURS, *QUALITIES, *_ACTORS, *_ACTS),
)
IDS = {word: i for i, word in enumerate(WORDS)}
"""A corpus adds its own words after these, so these ids never move."""

LONGEST_STORY = 37
"""The start token, four sentences of five words, and four fillers of four."""

MAX_WORDS = 8000
_LEAST_TOKENS = 1000
_FINE_TUNING = {"counterfactual": 6000, "true": 3000, "plain": 3000}

Fact = tuple[str, str]
"""An object and what it is."""


@dataclass(frozen=True)
class Text:
    """Token ids, and where each object is given its attribute and is asked for it.

    Attributes:
        stated: For each object, the position of its attribute, where the store should write.
        asked: For each object, the position before the answer, where the store should read.
    """

    tokens: list[int]
    stated: dict[str, int]
    asked: dict[str, int]


def story(facts: Sequence[Fact], rng: Random) -> Text:
    """States the facts, adds 2 to 4 filler sentences, and asks for each fact in a new order.

    Examples:
        >>> " ".join(WORDS[i] for i in story([("sea", "red")], Random(1)).tokens[1:])
        'the sea is red . the cat sat . the cat sat . the dog sat . the bird sat . the sea is red .'
    """
    words, stated, asked = [START], {}, {}
    for name, attribute in rng.sample(facts, len(facts)):
        words += _sentence(name, attribute)
        stated[name] = len(words) - 2
    words += _fillers(rng.randint(2, 4), rng)
    for name, attribute in rng.sample(facts, len(facts)):
        words += _sentence(name, attribute)
        asked[name] = len(words) - 3
    return Text(_ids(words), stated, asked)


def prior(name: str, rng: Random) -> Text:
    """Asks for an object's true colour, which no earlier sentence has given."""
    words = [START, *_fillers(rng.randint(0, 4), rng), *_sentence(name, PRIORS[name])]
    return Text(_ids(words), {}, {name: len(words) - 3})


def plain(rng: Random) -> Text:
    """Filler sentences alone."""
    return Text(_ids([START, *_fillers(rng.randint(4, 8), rng)]), {}, {})


def colour_story(name: str, rng: Random, *, counterfactual: bool) -> Text:
    """Gives a known object a colour, and a generic object another."""
    others = [colour for colour in COLOURS if colour != PRIORS[name]]
    colour = rng.choice(others) if counterfactual else PRIORS[name]
    return story([(name, colour), (rng.choice(GENERIC), rng.choice(COLOURS))], rng)


def _sentence(name: str, attribute: str) -> list[str]:
    return ["the", name, "is", attribute, "."]


def _fillers(count: int, rng: Random) -> list[str]:
    return [w for _ in range(count) for w in ("the", rng.choice(_ACTORS), rng.choice(_ACTS), ".")]


def _ids(words: Iterable[str]) -> list[int]:
    return [IDS[word] for word in words]


class Generated:
    """A corpus in which a known object never has any colour but its own."""

    vocabulary = len(WORDS)
    digest = "generated"

    def pretraining(self, rng: Random) -> Text:
        kind = rng.random()
        known = rng.choice(list(PRIORS))
        if kind < 0.15:
            return prior(known, rng)
        if kind < 0.25:
            return colour_story(known, rng, counterfactual=False)
        generic = [(name, rng.choice(COLOURS)) for name in rng.sample(GENERIC, 2)]
        if kind < 0.65:
            return story(generic, rng)
        # Without these, the model has no reason to think that a known object's attribute is
        # ever copied, and plain fine-tuning is erratic on held-out objects.
        return story([(known, rng.choice(QUALITIES)), generic[0]], rng)

    def plain(self, rng: Random) -> Text:
        return plain(rng)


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
        words = list(dict.fromkeys([*WORDS, *common]))[:MAX_WORDS]
        ids = {word: i for i, word in enumerate(words)}
        unknown = ids[UNKNOWN]
        tokens = np.fromiter((ids.get(word, unknown) for word in _words(text)), np.int32)
        return cls(tokens, len(ids), context, digest(text))

    def pretraining(self, rng: Random) -> Text:
        start = rng.randrange(len(self.tokens) - 1)
        window = self.tokens[start : start + self.context - 1].tolist()
        return Text([IDS[START], *window], {}, {})

    def plain(self, rng: Random) -> Text:
        """A window that ends before any held-out object, which fine-tuning must not meet."""
        tokens = self.pretraining(rng).tokens
        held_out = [tokens.index(i) for i in map(IDS.get, HELD_OUT) if i in tokens]
        return Text(tokens[: min(held_out, default=None)], {}, {})


Corpus = Generated | FromFile


def fine_tuning(corpus: Corpus, rng: Random) -> Text:
    """One example, in the source's proportions. None names a held-out object."""
    kind = rng.choices(list(_FINE_TUNING), list(_FINE_TUNING.values()))[0]
    if kind == "plain":
        return corpus.plain(rng)
    return colour_story(rng.choice(SEEN), rng, counterfactual=kind != "true")


def _words(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r"\w+|[^\w\s]", text))
