"""Finds gradients that are wrong at any precision, by central differences in float64."""
