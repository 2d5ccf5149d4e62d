"""Lets one rule serve vectors, tokens and feature maps, by treating all positions alike.

A state's features lie along axis 1 if it has four axes or more, and along the last otherwise.
"""

from torch import Tensor


def features_last(state: Tensor) -> Tensor:
    return state.movedim(1, -1) if state.ndim > 3 else state


def features_back(values: Tensor) -> Tensor:
    """Undoes `features_last`."""
    return values.movedim(-1, 1) if values.ndim > 3 else values


def width_of(state: Tensor) -> int:
    return features_last(state).shape[-1]


def at_each_position(vectors: Tensor, state: Tensor) -> Tensor:
    """One vector an example, repeated over the state's positions, with the features last."""
    shape = features_last(state).shape[:-1]
    return vectors.view(len(vectors), *[1] * (len(shape) - 1), -1).expand(*shape, -1)
