import pytest

import nnassay


@pytest.mark.usefixtures("figures")
@pytest.mark.slow
def test_calibrating_the_rows_of_the_study_gives_its_figures(command, tmp_path):
    study, again = tmp_path / "study", tmp_path / "again"
    assert command("study", "forecast", "--size", "smoke", "--out", study)[0] == 0
    assert command("calibration", study / "tables/finite_time_rows.csv", "--out", again)[0] == 0
    findings = nnassay.load(study).findings
    for ours, theirs in zip(findings, nnassay.load(again).findings, strict=True):
        assert (ours.claim, ours.where, ours.reason) == (theirs.claim, theirs.where, theirs.reason)
        assert (ours.low, ours.high) == pytest.approx((theirs.low, theirs.high))
    for name in ("tables/finite_time_metrics_ci.tex", "figures/finite_time_calibration.png"):
        assert (study / name).read_bytes() == (again / name).read_bytes()
    errors = {each.where["predictor"]: each.estimate for each in findings if each.claim == "mae"}
    assert min(errors, key=errors.get) == "lookahead_gap"
