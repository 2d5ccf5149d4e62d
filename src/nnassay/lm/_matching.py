"""Exact match on text: the continuation spells a right answer, and the word ends there."""

import unicodedata
from collections.abc import Iterable, Sequence
from enum import IntEnum

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what half of a character's bytes decode to


class Status(IntEnum):
    """Where a continuation stands. With several right answers, the highest holds."""

    WRONG = 0
    OPEN = 1
    SPELLED = 2
    RIGHT = 3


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
