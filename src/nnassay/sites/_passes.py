"""Follows a model's forward passes, so that calls and positions keep their meaning."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


class Passes:
    """Counts forward passes, and notices when one continues the sequence of the one before.

    Generation with a cache feeds the new token alone, and without one the whole sequence again.
    Either way a position must name the same token as it did in the prompt.

    Attributes:
        count: The passes so far.
        sequences: Those of them that began a new sequence.
        cached: How many positions came before this pass.
    """

    def __init__(self) -> None:
        self.count = self.sequences = self.cached = 0
        self._depth = self._length = self._grown = 0
        self._prompt: Tensor | None = None

    def begin(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A forward pre-hook for each module that the user may call as the model."""
        self._depth += 1
        if self._depth > 1:
            return
        self.count += 1
        cache = next((each for each in kwargs.values() if hasattr(each, "get_seq_length")), None)
        self.cached = 0 if cache is None else int(cache.get_seq_length())
        candidates = (kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args[:1])
        fed = next(
            (each for each in candidates if isinstance(each, Tensor) and each.ndim > 1), None
        )
        length = 0 if fed is None else self.cached + fed.shape[1]
        # Generation without a cache says use_cache=False. A prompt that merely starts like the
        # one before it is a prompt of its own.
        whole = fed if kwargs.get("use_cache") is False else None
        if length == self._length + 1 and (self.cached or self._extends(whole)):
            self._grown += 1
        else:
            self.sequences += 1
            self._grown = 0
            self._prompt = None if whole is None else whole.detach().clone()
        self._length = length

    def end(self, *_: Any) -> None:
        """The forward hook that goes with `begin`, to be called after an error too."""
        self._depth = max(self._depth - 1, 0)

    def locate(self, positions: Sequence[int], width: int) -> list[int]:
        """Where these positions are among this pass's `width`; some may be in other passes."""
        prompt_end = self.cached + width - self._grown
        local = [(each if each >= 0 else prompt_end + each) - self.cached for each in positions]
        return [each for each in local if 0 <= each < width]

    def _extends(self, fed: Tensor | None) -> bool:
        prompt = self._prompt
        return fed is not None and prompt is not None and fed[:, : prompt.shape[1]].equal(prompt)
