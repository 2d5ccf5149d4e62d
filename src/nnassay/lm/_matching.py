"""Whether generated text gives a right answer: exact match, `contains` and token F1.

An exact match is a continuation that spells a right answer, where the word then ends.
"""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import IntEnum

from nnassay.lm._text import Codec, Question, Tokens

_TOKENS_TO_END_A_WORD = 3
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what half of a character's bytes decode to


class Status(IntEnum):
    """Where a continuation stands. With several right answers, the highest holds."""

    WRONG = 0
    OPEN = 1
    SPELLED = 2
    RIGHT = 3


class Matcher:
    """Judges replies to some questions token by token, and remembers what it has judged."""

    def __init__(
        self, codec: Codec, context: int, questions: Mapping[int, Question], stops: Collection[int]
    ) -> None:
        self._codec, self._context, self.questions, self._stops = codec, context, questions, stops
        self._texts: dict[Tokens, str] = {}
        self._statuses: dict[tuple[int, Tokens], Status] = {}

    def status(self, question: int, said: Tokens) -> Status:
        """The first token that makes a reply right or wrong decides it."""
        if (question, said) not in self._statuses:
            found = self.status(question, said[:-1]) if said else Status.OPEN
            if found in (Status.OPEN, Status.SPELLED):
                asked = self.questions[question]
                found = status(self.text(said), asked.answers)
                # A bare space starts a number, unless the tokenizer writes an answer with one.
                if len(said) == 1 and not self.text(said).strip(" "):
                    spaced = any(tokens[0] == said[0] for tokens in asked.spellings)
                    found = found if spaced else Status.WRONG
            self._statuses[question, said] = found
        return self._statuses[question, said]

    def text(self, said: Tokens) -> str:
        """Any token that ends a turn reads as the end of the text."""
        if said not in self._texts:
            ended = tuple(self._codec.start if token in self._stops else token for token in said)
            self._texts[said] = self._codec.text(ended)
        return self._texts[said]

    def goes_on(
        self, question: int, said: Tokens, undecided: Sequence[Status], whole_words: bool
    ) -> bool:
        """Whether the reply needs another token."""
        asked = self.questions[question]
        # Every token of a right reply, but for a few blanks, adds a byte of the answer.
        longest = max(len(answer.encode()) for answer in asked.answers) + 4
        if len(said) > min(longest, self._context - len(asked.prompt)):
            return False
        found = self.status(question, said)
        if found != Status.WRONG or not whole_words:
            return found in undecided
        recently_open = self.status(question, said[:-_TOKENS_TO_END_A_WORD]) != Status.WRONG
        return recently_open and not has_ended(self.text(said))


def agreed(draft: Tokens, guess: Sequence[int]) -> Tokens:
    """The model's choices, for as long as the draft fed it its own words."""
    end = next((i for i, token in enumerate(draft) if token != guess[i]), len(draft))
    return tuple(guess[: end + 1])


def contains(text: str, answers: Iterable[str]) -> float:
    """1 if the normalised text holds an answer's words in a row, and otherwise 0."""
    return float(
        any(
            f" {' '.join(wanted)} " in f" {' '.join(said)} "
            for said, wanted in _normalised(text, answers)
        )
    )


def token_f1(text: str, answers: Iterable[str]) -> float:
    """SQuAD's F1 between the words of the text and those of the closest answer."""
    return max(
        2 * (Counter(said) & Counter(wanted)).total() / max(len(said) + len(wanted), 1)
        for said, wanted in _normalised(text, answers)
    )


def _normalised(text: str, answers: Iterable[str]) -> Iterable[tuple[list[str], list[str]]]:
    """SQuAD's words: lower case, without punctuation and articles.

    An answer that is nothing else, such as the letter A, keeps them, or any text would hold it.
    """
    for answer in answers:
        forms = zip(_forms(text), _forms(answer), strict=True)
        yield next((pair for pair in forms if pair[1]), ([], [answer]))


def _forms(text: str) -> list[list[str]]:
    bare = text.lower().translate(_NO_PUNCTUATION)
    return [re.sub(r"\b(a|an|the)\b", " ", bare).split(), bare.split(), text.lower().split()]


def status(text: str, answers: Iterable[str]) -> Status:
    """OPEN while `text` is the start of an answer, SPELLED until it is known to end there."""
    said = text.lstrip(" ").rstrip(_UNFINISHED)
    return max(_status(said, answer) for answer in answers)


def has_ended(text: str) -> bool:
    """Whether a wrong continuation has reached the end of a word, or of the line."""
    said = text.lstrip(" ")
    return not all(map(_in_word, said))


def useful_tokens(token_texts: Sequence[str], answers: Iterable[str]) -> list[int]:
    """Every token that can follow the start of an answer without making it WRONG, and some more."""
    spelled = set(answers)
    endings = {answer[i:] for answer in spelled for i in range(len(answer))}
    parts = {ending[:i] for ending in endings for i in range(len(ending) + 1)}
    return [
        token
        for token, text in enumerate(token_texts)
        if _UNFINISHED in text
        or (bare := text.lstrip(" ")) in parts
        or (
            not bare.isalnum()
            and any(bare[:i] in endings and not _in_word(bare[i]) for i in range(1, len(bare)))
        )
    ]


def _status(said: str, answer: str) -> Status:
    if not said.startswith(answer):
        return Status.OPEN if answer.startswith(said) else Status.WRONG
    rest = said[len(answer) :]
    # "well-known" is not "well", and "12.5" is not "12".
    joiners = "-'’" + (".,/:" if answer[-1].isdigit() else "")
    if rest and rest[0] in joiners:
        rest = rest[1:]
    if not rest:
        return Status.SPELLED
    return Status.WRONG if _in_word(rest[0]) else Status.RIGHT


def _in_word(character: str) -> bool:
    return character in ("_", _UNFINISHED) or unicodedata.category(character)[0] in "LMN"
