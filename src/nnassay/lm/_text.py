"""Between text and token ids, with exactly one start token and no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from nnassay._errors import InputError

Tokens = tuple[int, ...]

# One of these ends on a token before any text, whatever the tokenizer merges.
_ANCHORS = ("\n", ".", "1", "a")


class Codec:
    """A tokenizer, used in a way that leaves it as it was and ignores its padding settings."""

    def __init__(
        self, name: str, tokenizer: Any, config: Any, chat_template: str | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.chat_template = getattr(tokenizer, "chat_template", None) or chat_template
        self.vocabulary: int = config.vocab_size
        marked, bare = (tokenizer("a", add_special_tokens=on)["input_ids"] for on in (True, False))
        # Mistral's own tokenizer class has no added vocabulary.
        added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
        candidates = (
            marked[0] if marked[:1] != bare[:1] else None,
            # Where the tokenizer adds none, the token between documents is the one that plain
            # text followed in training. A chat model's bos_token may open a turn instead, and
            # task vectors fail after it.
            added.get("<|endoftext|>"),
            tokenizer.bos_token_id,
            getattr(config, "bos_token_id", None),
            tokenizer.eos_token_id,
            tokenizer.pad_token_id,
        )
        known = min(len(tokenizer), self.vocabulary)
        start = next((t for t in candidates if isinstance(t, int) and t < known), None)
        if start is None:
            raise InputError(
                f"The tokenizer of {name} has no start token, and a query at position 0 gives "
                "meaningless states. Set its bos_token."
            )
        self.start: int = start
        self.name = name
        self._stops = {start, tokenizer.eos_token_id}
        # Decoding after a word keeps the leading space that SentencePiece drops at the start.
        self._anchor = self._encode(["a"])[0]
        self._shows_pieces = "▁" in tokenizer.decode(self._encode(["a a"])[0])
        self._anchor_length = len(self._decode([self._anchor])[0])

    def prompt(self, text: str) -> Tokens:
        """The text's ids after one start token."""
        return self.pieces([text])[0]

    def pieces(self, parts: Sequence[str]) -> tuple[Tokens, list[int]]:
        """The ids of the joined parts, and the position of each part's last token.

        Where a token would span two parts, the later part starts a new one, so that every
        part ends on a token whatever the tokenizer.
        """
        growing = self._encode(["".join(parts[: i + 1]) for i in range(len(parts))])
        ids = [self.start]
        ends: list[int] = []
        before: list[int] = []
        for part, whole in zip(parts, growing, strict=True):
            new = whole[len(before) :] if whole[: len(before)] == before else None
            new = new or (list(self.within_text(part)) if ends else whole)
            while not ends and new[:1] == [self.start]:
                new = new[1:]
            ids += new
            ends.append(len(ids) - 1)
            before = whole
        return self.checked(ids), ends

    def encode(self, text: str) -> Tokens:
        """The text's ids, with no special token added."""
        return self.checked(self._encode([text])[0])

    def within_text(self, text: str) -> Tokens:
        """The ids that start a new token inside a text, without SentencePiece's dummy space."""
        for anchor in _ANCHORS:
            before, whole = self._encode([anchor, anchor + text])
            if whole[: len(before)] == before:
                return self.checked(whole[len(before) :])
        return self.encode(text)

    def checked(self, ids: Sequence[int]) -> Tokens:
        """Raises `InputError` for an id that the model lacks."""
        if max(ids, default=0) >= self.vocabulary:
            raise InputError(
                f"The tokenizer of {self.name} gives id {max(ids)}, and the model has "
                f"{self.vocabulary} tokens. Use the tokenizer that the model was trained with."
            )
        return tuple(ids)

    def continuation(self, prompt: str, text: str) -> Tokens:
        """The ids of `text` as it follows `prompt`."""
        ids, ends = self.pieces([prompt, text])
        return ids[ends[0] + 1 :]

    def text(self, tokens: Tokens) -> str:
        """What these tokens add to a text. An end-of-text token reads as a line break."""
        stop = next((i for i, token in enumerate(tokens) if token in self._stops), None)
        text = self._decode([self._anchor + list(tokens[:stop])])[0][self._anchor_length :]
        return text if stop is None else text + "\n"

    def each_text(self, tokens: Tokens) -> list[str]:
        """What each token adds to the text, special ones too.

        A character of several tokens goes to the last of them.
        """
        texts: list[str] = []
        pending: list[int] = []
        for i, token in enumerate(tokens):
            pending.append(token)
            text = self._decode([self._anchor + pending])[0][self._anchor_length :]
            unfinished = text.endswith("\N{REPLACEMENT CHARACTER}") and i + 1 < len(tokens)
            texts.append("" if unfinished else text)
            pending = pending if unfinished else []
        return texts

    def names(self, tokens: Tokens) -> list[str]:
        """The tokens as the vocabulary spells them."""
        return self.tokenizer.convert_ids_to_tokens(list(tokens))

    @cached_property
    def token_texts(self) -> list[str]:
        """`text` of each single token. Ids that the model has and the tokenizer lacks are blank."""
        known = min(len(self.tokenizer), self.vocabulary)
        decoded = self._decode([[*self._anchor, token] for token in range(known)])
        texts = [text[self._anchor_length :] for text in decoded]
        texts += [""] * (self.vocabulary - known)
        return ["\n" if token in self._stops else text for token, text in enumerate(texts)]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _decode(self, sequences: list[list[int]]) -> list[str]:
        known = len(self.tokenizer)
        sequences = [[token for token in tokens if token < known] for tokens in sequences]
        if self._shows_pieces:
            return list(map(self._decode_between_specials, sequences))
        return self.tokenizer.batch_decode(sequences, clean_up_tokenization_spaces=False)

    def _decode_between_specials(self, tokens: list[int]) -> str:
        """Mistral's SentencePiece class gives raw pieces, unless it may skip special tokens."""
        return "".join(
            "".join(self.names(tuple(run)))
            if special
            else self.tokenizer.decode(list(run), skip_special_tokens=True)
            for special, run in groupby(tokens, self._specials.__contains__)
        )

    @cached_property
    def _specials(self) -> set[int]:
        return set(self.tokenizer.all_special_ids)


@dataclass(frozen=True)
class Question:
    """A prompt with its right answers, as text and as the tokenizer would write them."""

    prompt: Tokens
    answers: tuple[str, ...]
    spellings: tuple[Tokens, ...]

    @property
    def name(self) -> str:
        return " | ".join(self.answers)

    @classmethod
    def of(cls, codec: Codec, prompt: str, answers: Sequence[str], gap: str = " ") -> "Question":
        """`gap` is the space between the prompt and an answer."""
        spellings = [codec.continuation(prompt, gap + answer) for answer in answers]
        return cls.from_tokens(codec, codec.prompt(prompt), answers, spellings)

    @classmethod
    def from_tokens(
        cls, codec: Codec, prompt: Tokens, answers: Sequence[str], spellings: Sequence[Tokens]
    ) -> "Question":
        spellings = tuple(dict.fromkeys(spellings))
        # A tokenizer that lowers the case, or composes accents, can only say its own form.
        unknown = codec.tokenizer.unk_token_id
        forms = [codec.text(tokens).strip() for tokens in spellings if unknown not in tokens]
        accepted = tuple(dict.fromkeys([*answers, *filter(None, forms)]))
        return cls(prompt, accepted, tuple(s or (codec.start,) for s in spellings))

    @property
    def length(self) -> int:
        """The context that it needs."""
        return len(self.prompt) + max(map(len, self.spellings))


def common_length(first: Tokens, second: Tokens) -> int:
    """The length of the longest common prefix."""
    most = min(len(first), len(second))
    return next((i for i in range(most) if first[i] != second[i]), most)
