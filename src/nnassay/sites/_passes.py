"""Follows a model's forward passes, so that calls and positions keep their meaning."""

from typing import Any

from torch import Tensor, nn

from nnassay._errors import InputError
from nnassay.sites._site import Site


class Passes:
    """Counts forward passes, and notices when one continues the sequence of the one before.

    Generation with a cache feeds the new token alone, and without one the whole sequence again.
    Either way a position must name the same token as it did in the prompt.
    """

    def __init__(self) -> None:
        self.count = 0
        self._cached = 0
        self._prompt: Tensor | None = None
        self._previous = 0
        self._continues = False

    def begin(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A forward pre-hook for the model."""
        self.count += 1
        cache = next((each for each in kwargs.values() if hasattr(each, "get_seq_length")), None)
        self._cached = 0 if cache is None else int(cache.get_seq_length())
        ids = kwargs.get("input_ids", args[0] if args else None)
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
            self._prompt, self._continues = None, False
            return
        length = self._cached + ids.shape[1]
        prompt = self._prompt
        # A wrapper and the model inside it both announce one pass, at the same length.
        self._continues = (
            prompt is not None
            and length - self._previous in (0, 1)
            and (self._cached > 0 or ids[:, : prompt.shape[1]].equal(prompt))
        )
        if not self._continues:
            self._prompt = None if self._cached else ids.clone()
        self._previous = length

    def locate(self, site: Site, tensor: Tensor) -> list[int]:
        """Where along axis 1 the site's positions are in this pass; some may be in none."""
        assert site.positions is not None
        if tensor.ndim < 2:
            raise InputError(f"'{site.path}' has no axis 1 to take positions along; drop them.")
        width = tensor.shape[1]
        end = self._cached + width
        if self._continues and self._prompt is not None:
            # Prefix tokens that the model adds itself make `end` exceed the count of ids.
            end -= self._previous - self._prompt.shape[1]
        wanted = [site.positions] if isinstance(site.positions, int) else site.positions
        local = [(each if each >= 0 else end + each) - self._cached for each in wanted]
        return [each for each in local if 0 <= each < width]

    def offset(self) -> int:
        """How many positions came before this pass."""
        return self._cached
