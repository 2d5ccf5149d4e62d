"""A prompt with its right answers."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnassay.lm._text import Codec, Tokens


@dataclass(frozen=True)
class Question:
    """A prompt with its right answers, as text and as the tokenizer would write them."""

    prompt: Tokens
    answers: tuple[str, ...]
    spellings: tuple[Tokens, ...]

    @classmethod
    def of(cls, codec: Codec, prompt: str, answers: Sequence[str], gap: str = " ") -> "Question":
        """`gap` is the space between the prompt and an answer."""
        spellings = tuple(dict.fromkeys(codec.continuation(prompt, gap + a) for a in answers))
        # A tokenizer that lowers the case, or composes accents, can only say its own form.
        unknown = codec.tokenizer.unk_token_id
        forms = [codec.text(tokens).strip() for tokens in spellings if unknown not in tokens]
        accepted = tuple(dict.fromkeys([*answers, *filter(None, forms)]))
        return cls(codec.prompt(prompt), accepted, tuple(s or (codec.start,) for s in spellings))

    @property
    def length(self) -> int:
        """The context that it needs."""
        return len(self.prompt) + max(map(len, self.spellings))
