"""Every form of switch, stratum and metric; bad ones; and the model's state afterwards."""

from contextlib import contextmanager, nullcontext

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from planted_memory import IDS, LABELS, STRATA, WithMemory, oracle, verdicts
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nnassay
from nnassay import InputError


def run(model, strata=STRATA, metric=None, switch="memory", **options):
    return nnassay.reliance(model, strata, metric, switch, progress=False, **options)


def means(result):
    return result.evidence.dropna(subset="item").groupby("arm")["value"].mean().to_dict()


@pytest.mark.parametrize(
    "switch",
    [
        lambda model: ["mem*"],
        lambda model: nnassay.Site("memory"),
        lambda model: model.memory,
        lambda model: model.disabled,
        lambda model: model.disabled(),
        lambda model: WithMemory.disabled,
    ],
)
def test_every_form_of_switch_turns_the_memory_off(switch):
    model = WithMemory(off=0.3, on=0.9)
    assert means(run(model, switch=switch(model))) == pytest.approx({"off": 0.3, "on": 0.9})
    assert model.enabled and not tiny.hooks_on(model)


def test_a_module_that_is_called_twice_is_silenced_both_times():
    class Twice(WithMemory):
        def forward(self, ids):
            return super().forward(ids) + self.memory(ids)

    assert means(run(Twice(off=0.3, on=0.9)))["off"] == pytest.approx(0.3)


def test_a_model_that_was_compiled_earlier_is_silenced_too():
    model = torch.compile(WithMemory(off=0.3, on=0.9), backend="eager").eval()
    with torch.no_grad():
        model(IDS)
    assert means(run(model, batch_size=len(IDS))) == pytest.approx({"off": 0.3, "on": 0.9})


def right(model, ids):
    ids = torch.as_tensor(np.asarray(ids).copy())
    return model(ids).argmax(dim=1) == LABELS[ids]


@pytest.mark.parametrize(
    ("items", "metric"),
    [
        (TensorDataset(IDS, LABELS), None),
        (list(zip(IDS, LABELS.tolist(), strict=True)), None),
        (IDS.tolist(), lambda model, batch: right(model, batch).tolist()),
        (IDS.numpy(), lambda model, batch: right(model, batch).numpy()),
        ({"ids": IDS}, lambda model, batch: right(model, batch["ids"].tolist())[:, None].half()),
        (pd.DataFrame({"id": IDS}), lambda model, batch: (right(model, batch["id"]), batch["id"])),
    ],
)
def test_every_container_of_items_gives_the_same_scores(items, metric):
    result = run(WithMemory(off=0.3, on=0.9), {"all": items}, metric, batch_size=149)
    assert means(result) == pytest.approx({"off": 0.3, "on": 0.9})


def test_a_metric_that_samples_gets_the_same_draws_in_each_arm():
    def noisy(model, batch):
        return right(model, batch[0].tolist()) + 100 * torch.randn(len(batch[0]))

    result = run(WithMemory(off=0.3, on=0.9), metric=noisy)
    assert result.findings[0].estimate == pytest.approx(0.6, abs=1e-4)
    assert verdicts(result)["helps"] == "supported"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"strata": {"none": (IDS[:0], LABELS[:0])}}, "no none items"),
        ({"strata": {"none": []}}, "no none items"),
        ({"strata": {}}, "0 strata"),
        ({"strata": (IDS, LABELS)}, "must map names to items"),
        ({"strata": {"a": (IDS, LABELS[:5])}}, r"lengths \[5, 300\]"),
        ({"strata": {"a": DataLoader(TensorDataset(IDS))}}, "have no labels"),
        ({"strata": {"a": [IDS, LABELS]}}, "must be a tuple"),
        ({"strata": {"a": iter(IDS)}}, "where items should be"),
        ({"strata": {"a": (IDS, LABELS + 7)}}, "label 7 is not one of"),
        ({"strata": {"a": range(1_000_001)}}, "limit is 1,000,000"),
        ({"metric": lambda model, batch: model(batch[0]).mean()}, "one score for each item"),
        ({"metric": lambda model, batch: 1 / 0}, "metric raised ZeroDivisionError in the arm 'on'"),
        ({"metric": "memory"}, "the switch is the next argument"),
        ({"switch": "memroy"}, "nearest names are memory"),
        ({"switch": None}, "no PEFT adapter"),
        ({"switch": []}, "names no module"),
        ({"switch": 3}, "The switch is a int"),
        ({"switch": nn.ReLU()}, "not a part of the model"),
        ({"switch": lambda model: None}, "returned NoneType"),
        ({"switch": lambda: nullcontext(), "workers": 2}, "take the model as its argument"),
        ({"sham": True}, "needs an oracle"),
        ({"heads": lambda model, batch: batch[0]}, "must return a dictionary"),
        ({"reference": "gpt2"}, "reference is a str"),
        ({"adapter": "folder"}, "would change the model"),
        ({"dtype": "float64"}, "does not convert"),
        ({"shots": 3}, "no setting 'shots'"),
        ({"marign": 0.2}, "no setting 'marign'. Use margin"),
        ({"base": WithMemory(0.3, 0.3)}, "switch and base each name one"),
        ({"keep": STRATA}, "named 'all'"),
        ({"keep": (IDS, LABELS)}, "keep sets must map names"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        run(WithMemory(0.3, 0.9), out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_module_that_never_runs_is_an_error_and_not_no_effect():
    model = WithMemory(0.3, 0.9)
    model.spare = nn.Linear(1, 1)
    with pytest.raises(InputError, match="'spare' never fired"):
        run(model, switch="spare")


def test_a_switch_that_raises_half_way_is_named_and_undone():
    @contextmanager
    def broken(model):
        model.enabled = False
        model.memory.register_forward_hook(lambda *_: None)
        model.own = nn.Identity()
        raise KeyError("slot")
        yield

    model = WithMemory(0.3, 0.9)
    own = model.own
    with pytest.raises(InputError, match="The switch raised KeyError: 'slot'"):
        run(model, switch=broken)
    assert model.enabled and model.own is own and not tiny.hooks_on(model)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_switch_without_finally_ends_when_the_metric_raises(error):
    states = ["on"]

    @contextmanager
    def outside():
        states.append("off")
        yield
        states.append("on")

    def metric(model, batch):
        if states[-1] == "off":
            raise error
        return batch[1]

    with pytest.raises(error):
        run(WithMemory(0.3, 0.9), metric=metric, switch=outside)
    assert states == ["on", "off", "on"]


def test_a_switch_that_does_not_switch_back_is_refused():
    @contextmanager
    def one_way(model):
        model.memory.weight.zero_()
        yield

    with pytest.raises(InputError, match="other outputs after the switch"):
        run(WithMemory(0.3, 0.9), switch=one_way)


def test_the_model_and_the_generator_come_back_as_they_were():
    class Writing(WithMemory):
        def forward(self, ids):
            self.writes += 1
            return self.drop(super().forward(ids))

    model = Writing(0.3, 0.9)
    model.drop = nn.Dropout(0.9)
    model.register_buffer("writes", torch.zeros(()))
    model.own.eval().weight.requires_grad_().grad = torch.ones_like(model.own.weight)
    state = torch.get_rng_state()
    assert means(run(model))["on"] == pytest.approx(0.9)
    assert (model.training, model.own.training, model.writes) == (True, False, 0)
    assert model.own.weight.grad.all() and torch.get_rng_state().equal(state)


def test_a_run_resumes_and_refuses_other_weights_items_or_code(tmp_path):
    model = WithMemory(0.3, 0.9)
    whole = run(model, out=tmp_path)
    next((tmp_path / "evidence").glob("*-off-*")).unlink()
    pd.testing.assert_frame_equal(run(model, out=tmp_path).evidence, whole.evidence)
    for changed, options, words in (
        (WithMemory(0.3, 0.8), {}, "weights of the arm on changed"),
        (model, {"strata": {"all": (IDS, LABELS.flip(0))}}, "items of the stratum all changed"),
        (model, {"switch": ["own"]}, "code of the switch changed"),
    ):
        with pytest.raises(InputError, match=words):
            run(changed, out=tmp_path, **options)


@pytest.mark.parametrize(
    ("changed", "arm"),
    [
        ("metric", "on"),
        ("attribute", "on"),
        ("switch", "off"),
        ("oracle", "oracle"),
        ("heads", "oracle"),
    ],
)
def test_a_change_that_no_hash_sees_is_refused_by_the_name_of_its_arm(changed, arm, tmp_path):
    """Each change reaches only the last items of the last stratum."""
    model, broken = WithMemory(1, 1), set()

    def spoiled(name, ids):
        return (ids >= 290) & (name in broken)

    def metric(model, batch):
        return right(model, batch[0]) & ~spoiled("metric", batch[0])

    def switch(model, batch):
        return nullcontext() if spoiled("switch", batch[0]).any() else model.disabled()

    def addressed(model, batch):
        return oracle(model, (batch[0] - spoiled("oracle", batch[0]).long(),))

    def heads(model, batch):
        return {"key": (batch[1] + spoiled("heads", batch[0]), batch[1])}

    strata = {"first": (IDS[:100], LABELS[:100]), "rest": (IDS[100:], LABELS[100:])}
    options = {"oracle": addressed, "heads": heads, "out": tmp_path}
    first = run(model, strata, metric, switch, **options)
    assert run(model, strata, metric, switch, **options).findings == first.findings
    broken.add(changed)
    model.enabled = 2 if changed == "attribute" else True
    with pytest.raises(InputError, match=f"behaviour of the arm {arm} changed"):
        run(model, strata, metric, switch, **options)
    assert nnassay.load(tmp_path).findings == first.findings


def test_a_switch_may_change_the_batch_that_the_metric_then_gets():
    def blanked(model, batch):
        batch["hint"].zero_()
        return nullcontext()

    strata = {"all": {"hint": torch.ones(20, 1)}}
    result = run(nn.Identity(), strata, lambda model, batch: model(batch["hint"]), blanked)
    assert means(result) == {"off": 0, "on": 1} and strata["all"]["hint"].all()


def test_workers_change_no_row():
    model = WithMemory(0.3, 0.6, 0.9)
    options = {"switch": model.disabled, "oracle": oracle, "sham": True}
    alone, shared = (run(model, workers=n, **options).evidence for n in (1, 2))
    pd.testing.assert_frame_equal(alone, shared)
