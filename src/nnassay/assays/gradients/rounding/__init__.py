"""Finds gradients that rounding has spoiled, and the operation that spoiled them."""
