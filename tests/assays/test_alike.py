"""The assays take the same forms of data and settings, and give one error for one mistake."""

from contextlib import contextmanager
from functools import partial

import pandas as pd
import planted_grafts
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nnassay
from nnassay.models import code_hash

X, Y = planted_grafts.stratum(1, 60)


def mlp():
    return nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


def seeded():
    torch.manual_seed(0)
    return mlp()


def audit(data=(X, Y), model=None, **options):
    return nnassay.audit(model or seeded(), data, progress=False, **options)


def audit_of_rule(data=(X, Y), **options):
    small = {"seeds": 1, "depth": 1, "width": 4, "epochs": 1, "probe": 4}
    return nnassay.audit("bp", data, progress=False, **small | options)


def forecast(data=(X, Y), model=mlp, **options):
    small = {"inits": 2, "draws": 1, "observed": 2, "steps": 3, "predictors": ()}
    return nnassay.forecast(data, model, progress=False, **small | options)


def graft(data=(X, Y), model=None, **options):
    small = {"treatments": (), "strengths": 1, "max_test": 4, "max_select": 2, "site": "1"}
    models, control = (seeded(), model or seeded()), planted_grafts.stratum(0, 60)
    return nnassay.graft_activations(
        *models, target=data, control=control, progress=False, **small | options
    )


def reliance(data=(X, Y), model=None, **options):
    options = {"switch": "2", "progress": False} | options
    return nnassay.reliance(model or seeded(), {"all": data}, **options)


def gradients(model=None, **options):
    return nnassay.check_gradients(model or seeded(), (X[:2],), **options)


ON_DATA = [audit, audit_of_rule, forecast, graft, reliance]


@pytest.mark.parametrize("assay", ON_DATA)
def test_every_form_of_data_gives_the_same_rows(assay):
    expected = assay().evidence
    for form in (
        (X.double().numpy(), Y.numpy()) if assay in (audit, reliance) else (X.numpy(), Y.numpy()),
        TensorDataset(X, Y),
        DataLoader(TensorDataset(X, Y), batch_size=7),
        list(zip(X, Y, strict=True)),
    ):
        pd.testing.assert_frame_equal(assay(form).evidence, expected)


class Named(nn.Sequential):
    """Takes keywords or two arguments, and returns what `form` makes of logits and features."""

    def __init__(self, form):
        super().__init__(*seeded())
        self.form = form

    def forward(self, x, scale=None):
        return self.form(super().forward(x), x)


@pytest.mark.parametrize("assay", [audit, reliance])
def test_several_inputs_and_named_outputs_give_the_same_rows(assay):
    model, expected = Named(lambda logits, x: {"features": x, "logits": logits}), assay().evidence
    for form in ([{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)], ((X, X), Y)):
        pd.testing.assert_frame_equal(assay(form, model).evidence, expected)


@pytest.mark.parametrize("assay", [audit, graft, reliance])
def test_features_are_not_taken_for_logits(assay):
    with pytest.raises(nnassay.InputError, match="logits"):
        assay(model=Named(lambda logits, x: {"features": x, "scores": logits}))


@pytest.mark.parametrize("assay", ON_DATA)
def test_torch_objects_stand_for_names_and_inference_mode_changes_nothing(assay):
    expected = assay(device="cpu", dtype="float32").evidence
    with torch.inference_mode():
        found = assay(device=torch.device("cpu"), dtype=torch.float32).evidence
    pd.testing.assert_frame_equal(found, expected)


def broken(*_):
    raise KeyError("slot")


@pytest.mark.parametrize(
    ("assay", "argument"),
    [
        (audit, "credit"),
        (audit, "frozen"),
        (audit_of_rule, "architecture"),
        (forecast, "model"),
        (graft, "metric"),
        (graft, "seen"),
        (reliance, "metric"),
        (reliance, "heads"),
        (reliance, "switch"),
        (gradients, "model"),
    ],
)
def test_a_function_that_raises_is_named_and_stays_the_cause(assay, argument):
    with pytest.raises(nnassay.InputError, match=r"raised KeyError.*'slot'\. ") as caught:
        assay(**{argument: broken})
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("assay", [audit, forecast, graft, reliance, gradients])
def test_a_folder_that_cannot_serve_is_refused_before_the_model_runs(assay, tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(nnassay.InputError, match="is not empty"):
        assay(model=Named(broken), out=tmp_path)


def test_a_sorted_loader_is_sampled_throughout():
    """Its first examples are all of the one class that the model always names."""
    model = seeded()
    model[4].bias.data[0] = 100
    data = TensorDataset(X.repeat(5, 1), torch.arange(300) // 75)
    for form in (DataLoader(data, batch_size=16), list(data), list(DataLoader(data, 16))):
        result = audit(form, model, examples=70, frozen=0.5)
        pd.testing.assert_frame_equal(
            result.evidence, audit(data, model, examples=70, frozen=0.5).evidence
        )
        assert result.findings[-1].verdict == "refuted"
    assert "the first of the stream" in str(audit(iter(data), model, examples=70))


def test_frozen_takes_any_number_and_no_truth_value():
    assert audit(frozen=torch.tensor(0.5)).findings == audit(frozen=0.5).findings
    for value in (True, False, torch.tensor(False)):
        with pytest.raises(nnassay.InputError, match="its accuracy from 0 to 1"):
            audit(frozen=value)


def test_a_model_that_changes_its_input_in_place_is_measured_as_one_that_does_not():
    class Doubling(nn.Sequential):
        def forward(self, x):
            return super().forward(x.mul_(2))

    options = {"credit": lambda states, error: states, "probe": 4}
    found, expected = audit(model=Doubling(*seeded()), **options), audit((2 * X, Y), **options)
    pd.testing.assert_frame_equal(found.evidence, expected.evidence)


@pytest.mark.slow
def test_a_factory_that_gives_one_initialization_again_is_no_replication():
    with pytest.raises(nnassay.InputError, match="same weights twice"):
        forecast(model=seeded)
    assert "same first weights" in str(audit_of_rule(architecture=seeded, seeds=2))
    assert "same first weights" not in str(audit_of_rule(architecture=mlp, seeds=2))


class Scaled:
    def __call__(self, x):
        return 2 * x


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (torch.no_grad()(lambda x: x + 1), torch.no_grad()(lambda x: x + 2)),
        (contextmanager(lambda: (yield 1)), contextmanager(lambda: (yield 2))),
        (partial(round, ndigits=1), partial(round, ndigits=2)),
        (lambda x, k=1: x * k, lambda x, k=2: x * k),
        (lambda x, *, k=X: x * k, lambda x, *, k=Y: x * k),
        (lambda x: x in {1, 2}, lambda x: x in {1, 3}),
        (nnassay.Site("a", call=0), nnassay.Site("a", call=1)),
        (Scaled(), None),
    ],
)
def test_an_edited_function_is_another_run(first, second):
    assert code_hash(first) != code_hash(second)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("assay", [audit_of_rule, forecast])
def test_the_generator_of_a_gpu_that_is_not_used_comes_back_as_it_was(assay):
    before = torch.cuda.get_rng_state()
    assay(device="cpu")
    assert torch.cuda.get_rng_state().equal(before)
