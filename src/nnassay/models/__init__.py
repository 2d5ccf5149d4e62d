"""Holds a user's model: places it, calls it, hashes it, and hands it back as it was given."""

from nnassay.models._calls import arguments, as_array, item_scores, logits_in, output_of
from nnassay.models._code_hash import code_hash

__all__ = ["arguments", "as_array", "code_hash", "item_scores", "logits_in", "output_of"]
