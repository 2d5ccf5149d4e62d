"""The store against a dictionary, the model's causality, the stories, and the study's wiring."""

import subprocess
import sys
from random import Random

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nnassay
from nnassay.data import bank_prose
from nnassay.studies.store import _claims, _study, _texts
from nnassay.studies.store._claims import StoreConfig
from nnassay.studies.store._model import PointerHeads, StoreModel, read
from nnassay.studies.store._texts import IDS, NOTHING, WORDS, FromFile, Generated, fine_tuning

shapes = st.tuples(st.integers(1, 4), st.integers(1, 30), st.integers(0, 2**31))


def operations_of(batch, time, seed):
    """Few words, so that keys are overwritten, missed and read as they are written."""
    return torch.randint(4, (batch, time, 3), generator=torch.Generator().manual_seed(seed))


def with_a_dictionary(steps):
    held, found = {}, []
    for key, value, wanted in steps:
        found.append(held.get(wanted, NOTHING))
        if NOTHING not in (key, value):
            held[key] = value
    return found


def model_of(variant):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return StoreModel(6, StoreConfig(width=16), variant).eval()


@given(shapes)
def test_the_store_equals_a_dictionary_loop(shape):
    operations = operations_of(*shape)
    assert read(operations).tolist() == [with_a_dictionary(each) for each in operations.tolist()]


def test_the_store_takes_as_many_operations_for_any_batch_and_length():
    class Counted(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **kwargs or {})

    counts = []
    for operations in (operations_of(1, 2, 0), operations_of(64, 200, 0)):
        with Counted() as counted:
            read(operations)
        counts.append(counted.calls)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("variant", [_claims.STORE, _claims.POINTER], ids=lambda v: v.heads)
@pytest.mark.parametrize("with_oracle", [False, True])
def test_a_later_token_changes_no_earlier_logit(variant, with_oracle):
    model, injected = model_of(variant), []
    model.injection.register_forward_hook(lambda _, __, output: injected.append(output.any()))

    def logits(operations):
        with model.given(operations if with_oracle else None), torch.no_grad():
            return model(operations.sum(dim=2) % 6).logits

    first, second = operations_of(16, 24, 1), operations_of(16, 24, 2)
    whole = logits(first)
    for cut in range(1, 24):
        changed = logits(torch.cat([first[:, :cut], second[:, cut:]], dim=1))
        assert changed[:, :cut].equal(whole[:, :cut]) and not changed.equal(whole)
    assert all(injected)


def test_pointer_heads_give_only_words_of_the_context_so_far():
    tokens = torch.tensor([[5, 9, 5, 7]])
    chances = PointerHeads(8, 12, 4)(torch.randn(1, 4, 8), tokens).exp()[0]
    assert torch.allclose(chances.sum(dim=2), torch.ones(4, 3))
    given_words = [(each > 1e-30).any(dim=0).nonzero().flatten().tolist() for each in chances]
    assert given_words == [[0, 5], [0, 5, 9], [0, 5, 9], [0, 5, 7, 9]]


def test_a_story_too_long_for_the_context_is_an_error(command, tmp_path):
    with pytest.raises(nnassay.InputError, match="41 tokens, and the context holds 40"):
        model_of(_claims.STORE)(torch.ones(1, 41, dtype=torch.long))
    (tmp_path / "short.toml").write_text("context = 36")
    config = ("--config", tmp_path / "short.toml")
    status, _, err = command("study", "store", *config, "--out", tmp_path / "run")
    assert status == 2 and "too long for a context of 36" in err


def test_the_oracle_reads_each_answer_and_counterfactuals_are_counterfactual():
    for name, probes in _study.story_strata(200, Random(0)).items():
        rows, asked = torch.arange(200), probes["asked"]
        answers, objects = probes["tokens"][rows, asked + 1], probes["tokens"][rows, asked - 1]
        assert read(probes["operations"])[rows, asked].equal(answers)
        assert probes["tokens"].shape[1] == _texts.LONGEST_STORY
        pairs = {(WORDS[thing], WORDS[c]) for thing, c in zip(objects, answers, strict=True)}
        known = _texts.HELD_OUT if "held-out" in name else _texts.SEEN
        assert {thing for thing, _ in pairs} == {*(_texts.GENERIC if "normal" in name else known)}
        assert not pairs & _texts.PRIORS.items()


def test_no_training_text_gives_the_held_out_answer_away(tmp_path):
    (tmp_path / "text.txt").write_text(" The Sea and the moon. ".join(bank_prose()))
    from_file, rng = FromFile.read(tmp_path / "text.txt", 40), Random(0)
    held_out = {IDS[name] for name in _texts.HELD_OUT}
    assert held_out <= set(from_file.tokens)
    for corpus in (Generated(), from_file):
        assert not held_out & {t for _ in range(2000) for t in fine_tuning(corpus, rng).tokens}
    words = [WORDS[token] for _ in range(2000) for token in Generated().pretraining(rng).tokens]
    said = set(zip(words, words[2:], strict=False))
    colours = {pair for pair in said if pair[0] in _texts.PRIORS and pair[1] in _texts.COLOURS}
    assert colours == _texts.PRIORS.items()


@pytest.mark.usefixtures("figures")
@pytest.mark.slow
def test_the_smoke_size_reports_every_arm_and_is_invalid_untrained(command, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(bank_prose()))
    (tmp_path / "own.toml").write_text(f"corpus = '{tmp_path / 'text.txt'}'\nstrengths = []")
    run, config = tmp_path / "run", ("--config", tmp_path / "own.toml")
    assert command("study", "store", "--size", "smoke", *config, "--out", run)[0] == 0
    findings = nnassay.load(run).findings
    assert {each.verdict for each in findings[2:]} == {"invalid"}
    levels = pd.read_csv(run / "tables/arms.csv").query("stratum != 'prior'")
    modes = levels.groupby("model")["mode"].agg(set)
    assert modes["store ×8"] == modes["pointer ×8"] == {"on", "off", "oracle", "sham"}
    assert modes["plain"] == modes["no injection"] == modes["pretrained"] == {"on"}
    assert levels["stratum"].nunique() == 4 and len(list(run.glob("figures/*.pdf"))) == 4
    without_torch = f"import sys, nnassay; sys.modules['torch'] = None; nnassay.load('{run}').notes"
    subprocess.run([sys.executable, "-c", without_torch], check=True)
