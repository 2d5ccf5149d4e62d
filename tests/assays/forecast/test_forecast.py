"""`nnassay.forecast`, as a user meets it."""

import copy

import forecasts as plain
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import nnassay
from nnassay.training import MlpState

DATA = plain.gaussian(12, 5, 2, torch.float32)


def forecast(model=None, data=DATA, **settings):
    small = {"steps": 12, "observed": 4, "draws": 2} | ({} if model else {"widths": 24, "inits": 2})
    return nnassay.forecast(data, model, progress=False, **small | settings)


def values(result, metric="gap", arm="lookahead_gap"):
    rows = result.evidence
    return rows[(rows["metric"] == metric) & (rows["arm"] == arm)]["value"].to_numpy()


class Functional(nn.Module):
    """An MLP as people write it, with a reshape, functions, dropout and an optional argument."""

    def __init__(self, last=lambda self, h, x: self.out(h)):
        super().__init__()
        self.out, self.drop, self.last = nn.Linear(5, 2), nn.Dropout(0.5), last
        self.first, self.second = nn.Linear(5, 8), nn.Linear(8, 5, bias=False)

    def forward(self, x, hidden=False):
        x = x.view(x.size(0), -1)
        z = self.second(self.drop(nn.functional.relu(self.first(x), inplace=True)))
        h = z * torch.sigmoid(z)
        return h if hidden else self.last(self, h, x)


@pytest.mark.parametrize("rule", ["fa", "dfa"])
def test_the_measured_gap_is_that_of_training_by_autograd(rule, monkeypatch):
    model, (x, y) = plain.network((5, 9, 7, 2), nn.GELU, bias=True), plain.gaussian(12, 5, 2)
    used, after = [], MlpState.after
    monkeypatch.setattr(MlpState, "after", lambda s, *a: used.append(s.feedback) or after(s, *a))
    result = forecast(model, (x, y), rule=rule, rate=0.1, draws=1, measure=True)

    def final_loss(feedback):
        p = plain.weights(model)
        for _ in range(12):
            p = plain.updated(model, p, x, plain.outputs(model, p, x) - y, 0.1, feedback)
        return (plain.outputs(model, p, x) - y).square().sum() / 24

    expected = final_loss(used[-1]) - final_loss(None)
    assert used[-1].direct == (rule == "dfa")
    assert values(result, arm="empirical_gap") == pytest.approx([float(expected)], rel=1e-10)


def test_nothing_after_step_s_changes_a_forecast(monkeypatch):
    def sabotaged(start, rate, steps):
        for step, state in enumerate(descent(start, rate, steps)):
            yield (
                state
                if step <= 4
                else MlpState(state.mlp, state.inputs[0], -state.y, state.feedback)
            )

    unmeasured, honest, descent = forecast(), forecast(measure=True), MlpState.descent
    monkeypatch.setattr(MlpState, "descent", sabotaged)
    changed = forecast(measure=True)
    assert (values(changed, arm="empirical_gap") != values(honest, arm="empirical_gap")).all()
    for result in (honest, changed):
        rows = result.evidence[result.evidence["arm"] != "empirical_gap"]
        pd.testing.assert_frame_equal(rows, unmeasured.evidence)


def test_forecasts_are_stored_before_any_truth_and_a_run_resumes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("nnassay.assays.forecast._measure.Initialization.measure", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            forecast(measure=True, out=tmp_path)
    assert [path.name[:8] for path in (tmp_path / "evidence").iterdir()] == ["forecast"] * 2
    resumed = forecast(measure=True, out=tmp_path)
    assert resumed.findings == forecast(measure=True).findings == nnassay.load(tmp_path).findings


def test_a_model_written_with_functions_is_read_and_comes_back_as_it_was():
    model = Functional()
    chain = nn.Sequential(model.first, nn.ReLU(), model.second, nn.SiLU(), model.out)
    before, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        result = forecast(model, (DATA[0][:, None].clone(), DATA[1]), dtype="float64")
    assert values(result) == pytest.approx(values(forecast(chain, dtype="float64")), rel=1e-9)
    assert "Dropout was off" in str(result) and "hold for it only" in str(result)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and rng.equal(torch.get_rng_state())
    assert all(each.requires_grad and each.grad is None for each in model.parameters())


def test_a_factory_gives_seeded_initializations():
    first, again, other = (forecast(Functional, inits=3, seed=seed) for seed in (0, 0, 1))
    assert len(set(values(first, "rate"))) == first.findings[0].n == 3
    assert (values(first) == values(again)).all() and (values(first) != values(other)).all()


def test_another_activation_is_another_run(tmp_path):
    forecast(plain.network((5, 4, 2), lambda: nn.LeakyReLU(0.1)), out=tmp_path)
    with pytest.raises(nnassay.InputError, match="the model changed"):
        forecast(plain.network((5, 4, 2), lambda: nn.LeakyReLU(0.2)), out=tmp_path)


def test_a_step_past_the_horizon_is_invalid():
    data, narrow = plain.gaussian(32, 8, 2), {"depths": 4, "widths": 24, "predictors": ()}
    assert forecast(data=data, **narrow).findings[0].verdict == "supported"
    far = forecast(data=data, steps=400, **narrow)
    assert far.findings[0].verdict == "invalid"
    horizon = 400 - np.sort(values(far, "past-horizon"))[2]
    assert f"past the forecast's horizon, step {horizon:.0f}." in far.findings[0].reason


def test_a_rate_that_diverges_is_explained_wherever_a_figure_is_missing(tmp_path):
    result = forecast(rate=500, measure=True, out=tmp_path)
    assert result.findings[0].verdict == "invalid"
    assert all("backprop diverged by step" in each.reason for each in result.findings[:2])
    assert all("undefined" in each.reason for each in result.findings[2:])
    rows = pd.read_csv(tmp_path / "tables/finite_time_rows.csv")
    assert rows["note"].str.contains("diverged").all()
    assert not any("nan" in path.read_text().lower() for path in (tmp_path / "tables").iterdir())


@pytest.mark.usefixtures("figures")
def test_one_run_that_diverges_later_is_never_dropped_from_a_mean(monkeypatch):
    def descent_of_one_bad_draw(start, rate, steps):
        bad = steps > 4 and start.feedback and not spoilt
        spoilt.extend([start] * bool(bad))
        return descent(start, rate * (1e4 if bad else 1), steps)

    descent, spoilt = MlpState.descent, []
    monkeypatch.setattr(MlpState, "descent", descent_of_one_bad_draw)
    result = forecast(measure=True)
    assert result.findings[0] == forecast().findings[0]
    assert all(each.estimate is None for each in result.findings[1:])
    assert "A gap is missing in 1 of 4 runs. In the first, FA diverged" in result._repr_html_()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_dtype_is_used(dtype):
    found, exact = values(forecast(dtype=dtype)), values(forecast(dtype="float64"))
    assert 0 < np.abs(found - exact).max() < 20 * torch.finfo(getattr(torch, dtype)).eps


def chain(*middle):
    return nn.Sequential(nn.Linear(5, 5), *middle, nn.Linear(5, 2))


def hooked():
    model = chain()
    model[0].register_forward_hook(lambda module, given, output: 2 * output)
    return model


def test_a_wrapped_model_is_the_model():
    model = chain(nn.ReLU())
    assert forecast(nn.DataParallel(model)).findings == forecast(model).findings


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (chain(nn.LayerNorm(5)), {}, "'1.weight' is not of a plain nn.Linear"),
        (chain(nn.Softmax(dim=1)), {}, "follows the layer '0' is not elementwise"),
        (chain(nn.LayerNorm(5, elementwise_affine=False)), {}, "not elementwise"),
        (chain(nn.BatchNorm1d(5, affine=False)), {}, "'1' mixes examples"),
        (hooked(), {}, "Remove any hooks"),
        (chain(*[nn.Linear(5, 5)] * 2), {}, "used twice"),
        (chain().requires_grad_(False), {}, "frozen"),
        (chain().append(nn.Sigmoid()), {}, "Remove the final activation"),
        (nn.Linear(5, 2), {}, "no hidden layer"),
        (Functional(lambda self, h, x: self.out(h + x)), {}, "skip connection"),
        (Functional(lambda self, h, x: (self.out(h), h)), {}, "returns more"),
        (Functional(lambda self, h, x: self.out(h if h.sum() > 0 else -h)), {}, "be traced"),
        (plain.network((4, 3, 2)), {}, r"inputs of shape \(12, 5\)"),
        (plain.network((5, 3, 3)), {}, "3 output"),
        (chain(), {"widths": 3}, "sets its own widths"),
        (chain(), {"inits": 3}, "one initialization"),
        (lambda: 3, {}, "gave 3"),
        (None, {"calibration_only": True}, "Add measure=True"),
        (None, {"width": 3}, "no setting 'width'. Use widths"),
        (None, {"observed": 12}, "past the 12 observed"),
        (None, {"rate": 1, "relative_rate": 1}, "Give one of them"),
        (None, {"widths": 10**6}, "limit"),
        (None, {"examples": 13}, "has 12 example"),
        (None, {"data": (DATA[0] * 0, DATA[1])}, "no rate suits it"),
        (None, {"data": (DATA[0] / 0, DATA[1])}, "example 0 holds NaN"),
        (None, {"data": chain()}, "a model goes second"),
    ],
)
def test_bad_input_is_refused_before_a_folder_is_made(model, settings, message, tmp_path):
    with pytest.raises(nnassay.InputError, match=message):
        forecast(model, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_the_command(command, tmp_path):
    np.savez(tmp_path / "mine.npz", x=np.arange(60).reshape(20, 3) % 7, y=np.arange(20) % 2)
    (tmp_path / "settings.toml").write_text("inits = 2\ndraws = 1\nmargin = 9\n")
    words = ["forecast", "--data", tmp_path / "mine.npz", "--config", tmp_path / "settings.toml"]
    words += ["--rule", "dfa", "--bias", "--activation", "tanh", "--width", 8, "--examples", 16]
    status, said, _ = command(*words, "--out", tmp_path / "run", "--require", "costs-loss")
    assert status == 1 and "costs-loss (rule dfa, depth 2, width 8)" in said
    assert "16 of 20 examples" in said and "one-hot" in said and "variance 1" in said
    assert command(*words, "--out", tmp_path / "run", "--require", "beats-baseline")[0] == 2


@pytest.mark.slow
def test_the_command_takes_a_factory_and_workers_change_no_row(command, tmp_path):
    np.savez(tmp_path / "mine.npz", x=DATA[0], y=DATA[1])
    factory = ["--model", f"{__file__}:Functional", "--inits", 2, "--draws", 2, "--workers", 2]
    words = ["--data", tmp_path / "mine.npz", "--steps", 12, "--observed", 4, *factory]
    assert command("forecast", *words, "--out", tmp_path / "run")[0] == 0
    serial = forecast(Functional, inits=2)
    pd.testing.assert_frame_equal(nnassay.load(tmp_path / "run").evidence, serial.evidence)


def test_a_folder_is_not_resumed_after_a_factorys_closure_changed(tmp_path):
    knobs = {"floor": torch.zeros(5)}

    class Floor(nn.Module):
        def forward(self, z):
            return z.maximum(knobs["floor"])

    def again():
        return forecast(lambda: chain(Floor()), inits=2, out=tmp_path).findings

    assert again() == again()
    knobs["floor"] = torch.full((5,), -0.1)
    with pytest.raises(nnassay.InputError, match="behaviour of model changed"):
        again()


class Root(nn.Module):
    def forward(self, z):
        return z.sqrt()


def test_outputs_that_are_not_finite_are_named_and_give_no_verdict():
    broken = chain(nn.ReLU())
    broken[2].bias.data[1] = torch.nan
    for model in (broken, chain(Root())):
        with pytest.raises(nnassay.InputError, match=r"output on example \d+ is NaN"):
            forecast(model, rate=0.1)
    overflows = forecast(data=(DATA[0], DATA[1] * 1e6), dtype="float16", rate=0.1).findings[0]
    assert overflows.verdict == "invalid" and "before any step" in overflows.reason


def test_an_activation_that_takes_only_a_few_examples_is_named():
    class Eight(nn.Module):
        def forward(self, z):
            return z.view(8, -1)

    with pytest.raises(nnassay.InputError, match="raised RuntimeError on all examples"):
        forecast(chain(Eight()))


def test_more_steps_wait_no_more_often_for_the_device():
    class Waits(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("cpu", "item", "tolist", "__float__", "__bool__")
            return function(*args, **(kwargs or {}))

    counts = []
    for observed, steps in ((2, 5), (8, 30)):
        with Waits() as waits:
            forecast(rate=0.01, observed=observed, steps=steps, draws=1, measure=True)
        counts.append(waits.count)
    assert 0 < counts[0] == counts[1]
