"""Runs the user's function as it is, beside a more precise twin, or wholly in float64."""
