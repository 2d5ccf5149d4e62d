"""Between text and token ids, with exactly one start token and no padding."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from nnassay._errors import InputError

Tokens = tuple[int, ...]


class Codec:
    """A tokenizer, used in a way that leaves it as it was and ignores its padding settings."""

    def __init__(self, name: str, tokenizer: Any, config: Any) -> None:
        self.tokenizer = tokenizer
        self.vocabulary: int = config.vocab_size
        marked, bare = (tokenizer("a", add_special_tokens=on)["input_ids"] for on in (True, False))
        candidates = (
            marked[0] if marked[:1] != bare[:1] else None,
            # Where the tokenizer adds none, the token between documents is the one that plain
            # text followed in training. A chat model's bos_token may open a turn instead, and
            # task vectors fail after it.
            tokenizer.get_added_vocab().get("<|endoftext|>"),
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
        self._name = name
        self._stops = {start, tokenizer.eos_token_id}
        # Decoding after a word keeps the leading space that SentencePiece drops at the start.
        self._anchor = self._encode(["a"])[0]
        self._anchor_length = len(self._decode([self._anchor])[0])

    def prompt(self, text: str) -> Tokens:
        """The text's ids after one start token."""
        return self.pieces([text])[0]

    def pieces(self, parts: Sequence[str]) -> tuple[Tokens, list[int]]:
        """The ids of the joined parts, and the position of each part's last token.

        Where a token would span two parts, the later part is tokenized alone, so that every
        part ends on a token whatever the tokenizer.
        """
        growing = self._encode(["".join(parts[: i + 1]) for i in range(len(parts))])
        ids = [self.start]
        ends: list[int] = []
        before: list[int] = []
        for part, whole in zip(parts, growing, strict=True):
            new = whole[len(before) :] if whole[: len(before)] == before else None
            new = new or self._encode([part])[0]
            while not ends and new[:1] == [self.start]:
                new = new[1:]
            ids += new
            ends.append(len(ids) - 1)
            before = whole
        if max(ids) >= self.vocabulary:
            raise InputError(
                f"The tokenizer of {self._name} gives id {max(ids)}, and the model has "
                f"{self.vocabulary} tokens. Use the tokenizer that the model was trained with."
            )
        return tuple(ids), ends

    def continuation(self, prompt: str, text: str) -> Tokens:
        """The ids of `text` as it follows `prompt`."""
        ids, ends = self.pieces([prompt, text])
        return ids[ends[0] + 1 :]

    def text(self, tokens: Tokens) -> str:
        """What these tokens add to a text. An end-of-text token reads as a line break."""
        stop = next((i for i, token in enumerate(tokens) if token in self._stops), None)
        text = self._decode([self._anchor + list(tokens[:stop])])[0][self._anchor_length :]
        return text if stop is None else text + "\n"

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
        return self.tokenizer.batch_decode(
            [[token for token in tokens if token < known] for tokens in sequences],
            clean_up_tokenization_spaces=False,
        )
