"""The floating-point study, and its control against plain fractions."""

from fractions import Fraction

import pytest

import nnassay
from nnassay.studies.floating_point._evaluator import without_rounding


@pytest.mark.usefixtures("figures")
@pytest.mark.slow
def test_the_smoke_study_holds_and_draws_from_its_rows(command, tmp_path):
    assert command("study", "floating-point", "--size", "smoke", "--out", tmp_path)[0] == 0
    result = nnassay.load(tmp_path)
    assert {finding.verdict for finding in result.findings} == {"supported"}
    drawn = {path.stem for path in tmp_path.glob("figures/*.pdf")}
    assert drawn == {"chains", "mismatches", "range", "upstream"}
    # The first product of the backward pass is y C, with C = 2^39.
    reach = result.evidence.query("stratum == 'largest suppressed' and activation == 'relu'")
    assert list(reach["value"]) == [127 - 39]


def test_the_control_equals_rational_arithmetic():
    network = nnassay.FloatNetwork.through([0.5, 1], [3, -2], [7, 0.125])

    def value(x):
        states = [x]
        for weights, biases in network.layers:
            sums = [
                sum(Fraction(w) * a for w, a in zip(row, states, strict=True)) + Fraction(bias)
                for row, bias in zip(weights.tolist(), biases.tolist(), strict=True)
            ]
            states = [max(z, 0) for z in sums]
        return sums[0]

    x, step = Fraction(1, 2), Fraction(1, 2**200)
    expected = float(value(x)), float(2 * (value(x + step) - value(x)) / step)
    assert without_rounding(network.layers, "relu", 0.5, 2.0) == expected and expected[0] != 3
