"""Tables of results with a known truth."""

import numpy as np
import pandas as pd


def arm(name, role, values, units=("item",), **columns):
    """Rows for an array with one axis for each unit."""
    values = np.asarray(values, dtype=float)
    labels = dict(zip(units, (axis.ravel() for axis in np.indices(values.shape)), strict=False))
    return pd.DataFrame({"arm": name, "role": role, **labels, **columns, "value": values.ravel()})


def table(*arms):
    return pd.concat(arms, ignore_index=True)


def rate(right, total):
    return (np.arange(total) < right).astype(float)


def crossed(rng, effect=0.0, seeds=3, items=50, by_seed=0.5, by_item=0.5, noise=0.5):
    """Two arms on shared seeds and items, with seed-by-arm and item-by-arm effects."""
    shared = rng.normal(size=(seeds, 1)) + rng.normal(size=items)

    def values():
        own = by_seed * rng.normal(size=(seeds, 1)) + by_item * rng.normal(size=items)
        return shared + own + noise * rng.normal(size=(seeds, items))

    return values() + effect, values()


def yes_no(rng, effect=0.0, items=50, base=0.5):
    """Two arms of yes/no outcomes on shared items of varied difficulty."""
    chance = np.clip(base + rng.uniform(-0.2, 0.2, items), 0, 1)
    return (rng.random(items) < chance + effect) * 1.0, (rng.random(items) < chance) * 1.0


def two_arms(pair, units):
    return table(arm("ours", "treatment", pair[0], units), arm("base", "baseline", pair[1], units))
