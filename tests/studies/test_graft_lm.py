import nnassay


def test_the_smoke_size_runs_both_directions(command, tmp_path):
    words = ["study", "graft-lm", "--size", "smoke", "--require", "transfers"]
    assert command(*words, "--out", tmp_path)[0] == 0
    transfers = [f.where for f in nnassay.load(tmp_path).findings if f.claim == "transfers"]
    pairs = [(where["donor"], where["recipient"]) for where in transfers]
    assert pairs == [("toy-wide", "toy-narrow"), ("toy-narrow", "toy-wide")]


def test_an_unknown_study_is_refused(command, tmp_path):
    status, _, err = command("study", "graft", "--out", tmp_path)
    assert status == 2 and "graft-lm" in err
