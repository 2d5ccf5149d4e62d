"""Learning rules."""

from nnassay.rules._feedback import dfa_feedback, fa_feedback

__all__ = ["dfa_feedback", "fa_feedback"]
