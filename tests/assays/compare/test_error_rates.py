import numpy as np
import pytest
import tables

import nnassay


def supported(design, effect, count):
    simulate, units, _ = tables.DESIGNS[design]
    rng = np.random.default_rng(1)
    rows = (tables.two_arms(simulate(rng, effect), units) for _ in range(count))
    return np.mean([nnassay.compare(each).findings[0].verdict == "supported" for each in rows])


@pytest.mark.parametrize("design", tables.DESIGNS)
def test_noise_is_rarely_supported(design):
    assert supported(design, 0.0, 300) <= 0.05


@pytest.mark.parametrize("design", tables.DESIGNS)
def test_a_plain_effect_is_found(design):
    assert supported(design, tables.DESIGNS[design][2], 40) >= 0.8
