"""Hashes and seeds that derive from labels, so that the order of work changes no result."""

import hashlib
import json


def digest(*labels: object) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(labels, sort_keys=True).encode()).hexdigest()


def derive_seed(*labels: object) -> int:
    """A 60-bit seed that is the same in every process and on every machine."""
    return int(digest(*labels)[:15], 16)
