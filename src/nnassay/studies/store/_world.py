"""The study's words, and the sentences that are made of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from random import Random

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
