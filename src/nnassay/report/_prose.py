"""Lists and counts as a sentence has them."""

from collections.abc import Iterable


def listed(several: Iterable[object], last: str = "and") -> str:
    """`a, b and c`, with each once. Semicolons part phrases that have commas of their own."""
    words = list(dict.fromkeys(map(str, several)))
    if len(words) < 2:
        return "".join(words)
    if any(", " in word for word in words):
        return f"{'; '.join(words[:-1])}; {last} {words[-1]}"
    return f"{', '.join(words[:-1])} {last} {words[-1]}"


def counted(count: int, noun: str) -> str:
    """`1 seed`, or `2,000 seeds`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
