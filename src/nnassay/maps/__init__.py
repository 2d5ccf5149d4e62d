"""Affine maps from a donor's states to a recipient's, and the random ones that are their nulls."""

from nnassay.maps._kinds import KINDS, AffineMap, fit_map
from nnassay.maps._moments import Moments, Paired, States, Streamed
from nnassay.maps._random import normal, random_rotation, with_norm_of

__all__ = [
    "KINDS",
    "AffineMap",
    "Moments",
    "Paired",
    "States",
    "Streamed",
    "fit_map",
    "normal",
    "random_rotation",
    "with_norm_of",
]
