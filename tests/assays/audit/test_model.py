"""The audit of a trained model: planted truths, the forms that models and data take, bad input."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import nnassay
from nnassay.assays.audit._diagnostics import cosines, drift

WIDTH, CLASSES = 12, 3


class Block(nn.Module):
    def __init__(self, gain=1.0, skip=True):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True))
        self.gain, self.skip = gain, skip

    def forward(self, state):
        return self.gain * (self.skip * state + self.inner(state))


class Net(nn.Module):
    def __init__(self, gains=(1, 1, 1), join=lambda state, block: block(state), skip=True):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(2, WIDTH)
        self.blocks = nn.ModuleList(Block(gain, skip) for gain in gains)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES))
        self.join = join

    def forward(self, x):
        state = self.stem(x)
        for block in self.blocks:
            state = self.join(state, block)
        return self.head(state)


def examples(count=200):
    """Only a network that is not linear can tell these classes apart."""
    x = torch.randn(count, 2, generator=torch.Generator().manual_seed(count))
    return x, (x[:, 0] * x[:, 1] > 0).long()


def audit(model, data=None, **options):
    return nnassay.audit(model, examples() if data is None else data, progress=False, **options)


def verdicts(result):
    return {f.claim: f.verdict for f in result.findings}


def values(result, metric):
    rows = result.evidence.query("metric == @metric and split == 'test' and role == 'treatment'")
    return torch.tensor(rows["value"].to_numpy())


def train(model, steps=80):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.03)
    x, y = examples(300)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def test_the_figures_equal_a_plain_computation_whatever_the_batch_size():
    model, (x, y) = Net().double(), examples()
    states = [model.stem(x.double())]
    for block in model.blocks:
        states.append(block(states[-1]))
    (gradient,) = torch.autograd.grad(F.cross_entropy(model.head(states[-1]), y), states[-1])
    norms = gradient.norm(dim=1) * len(y) / 128
    medians = torch.stack([state.norm(dim=1).quantile(0.5) for state in states])
    whole, split = audit(model), audit(model, batch_size=7)
    for result in (whole, split):
        assert result.findings[2].estimate == pytest.approx(norms.mean().item())
        assert values(result, "gradient-median").item() == pytest.approx(norms.quantile(0.5).item())
        torch.testing.assert_close(values(result, "state-norm"), medians.detach())
    assert whole.findings[1].low < (medians[1:] / medians[:-1]).max() < whole.findings[1].high
    torch.testing.assert_close(values(whole, "drift"), values(split, "drift"))


def test_a_planted_explosion_is_refuted_and_the_thresholds_can_be_moved():
    healthy, exploding = audit(Net()), audit(Net((1, 1e7, 1)))
    assert verdicts(healthy)["scale-stable"] == verdicts(healthy)["reference-valid"] == "supported"
    assert (
        verdicts(exploding)["scale-stable"] == verdicts(exploding)["reference-valid"] == "refuted"
    )
    assert "depth-useful" not in verdicts(healthy)
    assert "`frozen=` adds it" in str(healthy) and "`credit=` adds them" in str(healthy)
    lenient = verdicts(audit(Net((1, 1e7, 1)), max_growth=1e9, min_gradient=1e-12))
    assert lenient["scale-stable"] == lenient["reference-valid"] == "supported"


def test_a_confident_model_raises_no_false_alarm_though_its_median_would():
    model, (x, _) = Net(), examples()
    model.head[1].weight.data *= 300
    y = model(x).argmax(dim=1)
    y[:2] = (y[:2] + 1) % CLASSES
    result = audit(model, (x, y))
    assert values(result, "gradient-median").item() < 1e-7
    assert verdicts(result)["reference-valid"] == "supported"


@pytest.mark.usefixtures("figures")
def test_nan_is_a_finding_that_names_the_block(tmp_path):
    result = audit(Net((1, float("nan"), 1)), frozen=0.5, credit=lambda states, error: states)
    assert result.findings[0].verdict == "refuted" and "'blocks.1'" in result.findings[0].reason
    assert {finding.verdict for finding in result.findings[1:]} == {"invalid"}
    assert (result.save(tmp_path) / "figures/audit.png").exists()


def test_drift_is_the_mean_over_pairs_and_cosines_survive_collapse():
    gradients = torch.randn(10, 6, dtype=torch.float64) + 0.5
    pairs = [F.cosine_similarity(a, b, 0) for i, a in enumerate(gradients) for b in gradients[:i]]
    assert drift(1e-30 * gradients).mean() == pytest.approx(torch.stack(pairs).mean())
    assert cosines(1e-30 * gradients.float(), gradients).tolist() == pytest.approx([1] * 10)


def gradient_as_credit(model, sign=1):
    def credit(states, error):
        state = states[0].requires_grad_()
        inner = [state]
        for block in model.blocks:
            inner.append(model.join(inner[-1], block))
        return [sign * g for g in torch.autograd.grad(model.head(inner[-1]), inner, error)]

    return credit


@pytest.mark.parametrize("outside", [False, True])
def test_the_true_gradient_passes_every_layer_wherever_the_skip_is_added(outside):
    model = Net(join=lambda state, block: state + block(state), skip=False) if outside else Net()
    result = audit(model, credit=gradient_as_credit(model), probe=16)
    assert [f.verdict for f in result.findings[4:]] == ["supported"] * 4
    assert values(result, "cosine").min() > 0.9999 and values(result, "correlation").min() > 0.9
    assert values(result, "nudge").max() < 0
    torch.testing.assert_close(values(result, "state-norm"), values(audit(Net()), "state-norm"))


def test_a_reversed_credit_is_refuted_and_a_layer_may_have_none():
    model = Net()
    credit = gradient_as_credit(model, -1)
    found = audit(model, credit=lambda *seen: [None, None, *credit(*seen)[2:]]).findings[4:]
    assert [(f.where["layer"], f.verdict) for f in found] == [("2", "refuted"), ("3", "refuted")]


def test_a_fixed_random_credit_is_seldom_supported():
    """Its mean cosine over examples is far from 0, so only the null's draws can expose it."""
    model, found = Net((1,) * 7), []
    for seed in range(4):
        matrices = torch.randn(8, CLASSES, WIDTH, generator=torch.Generator().manual_seed(seed))
        result = audit(model, credit=lambda _, error, b=matrices: error @ b, seed=seed, probe=32)
        found += [f.verdict for f in result.findings[4:]]
    assert len(found) == 32 and found.count("supported") <= 4


def test_depth_is_useful_only_where_training_the_blocks_helps():
    def narrow():
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2)) for _ in range(2))
        return nn.Sequential(*blocks, nn.Linear(2, 2))

    model = narrow()
    train(model)
    assert verdicts(audit(model, frozen=train))["depth-useful"] == "supported"
    assert verdicts(audit(narrow(), frozen=model))["depth-useful"] == "refuted"
    assert verdicts(audit(model, frozen=0.6))["depth-useful"] == "supported"


@pytest.mark.usefixtures("figures")
def test_the_history_says_when_a_run_went_bad(tmp_path):
    result = None
    for step, gain in ((10, 1), (20, 10), (30, 100), (40, 1000)):
        result = audit(Net((1, gain, 1)), step=step, earlier=result)
    assert "growth first passed 50 at step 30" in str(nnassay.load(result.save(tmp_path)))
    assert (tmp_path / "figures/history.png").exists()
    with pytest.raises(nnassay.InputError, match="above 40"):
        audit(Net(), step=40, earlier=result)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_comes_back_as_it_was(fails):
    model = Net()
    model.stem = nn.Sequential(model.stem, nn.BatchNorm1d(WIDTH), nn.Dropout())
    train(model, 1)
    model.blocks[1].requires_grad_(False).eval()

    def state():
        own = [(p.detach().clone(), p.grad.clone(), p.requires_grad) for p in model.parameters()]
        modes = [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
        ]
        return own, modes, copy.deepcopy(list(model.buffers())), torch.get_rng_state()

    before = state()
    with torch.inference_mode():
        if fails:
            with pytest.raises(nnassay.InputError, match="returned 1 credits"):
                audit(model, credit=lambda states, error: [error])
        else:
            audit(model, frozen=lambda twin: train(twin, 1))
            audit(model, dtype="float64")
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_every_form_of_data_gives_the_same_findings():
    x, y = examples(40)
    forms = [
        (x.double().numpy(), y.tolist()),
        (x, F.one_hot(y)),
        TensorDataset(x, y),
        DataLoader(TensorDataset(x, y), batch_size=7),
        [{"x": a, "labels": b} for a, b in zip(x.split(20), y.split(20), strict=True)],
        list(zip(x, y.tolist(), strict=True)),
    ]
    expected = audit(Net(), (x, y)).findings
    for form in forms:
        assert audit(Net(), form).findings == expected
    assert "Only 20 of the examples" in str(audit(Net(), forms[3], examples=20))


@pytest.mark.parametrize("kind", ["ViT", "ResNet"])
def test_a_transformers_classifier_needs_no_arguments(kind):
    import transformers

    sizes = {
        "ViT": dict.fromkeys(["hidden_size", "intermediate_size", "image_size"], 8)
        | {"num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4},
        "ResNet": {"embedding_size": 4, "hidden_sizes": [4, 8, 8], "depths": [1, 2, 1]},
    }
    config = getattr(transformers, f"{kind}Config")(**sizes[kind], num_labels=CLASSES)
    model = getattr(transformers, f"{kind}ForImageClassification")(config)
    result = audit(model, (torch.randn(8, 3, 8, 8), torch.arange(8) % CLASSES))
    assert "The 3 blocks" in result.notes[0]
    assert verdicts(result)["scale-stable"] == "supported"


def test_the_head_of_a_plain_mlp_is_not_taken_for_a_block():
    model = nn.Sequential(nn.Linear(2, 5), nn.ReLU(), nn.Linear(5, 5), nn.ReLU(), nn.Linear(5, 2))
    assert "The 2 blocks '0' to '2'" in audit(model).notes[0]


def tokens_first(state, block):
    return block(state[None])[0]


def side_by_side(state, block):
    return state + 0.5 * block(state)


X, Y = examples(20)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Net(), {"blocks": ["blocks.1", "blocks.0"]}, "'blocks.0' does not take .* 'blocks.1'"),
        (Net(), {"blocks": ["blocks.0", "blocks.2"]}, "'blocks.1.inner.0' runs between"),
        (Net(), {"blocks": ["blocks.0", "blocks.0.inner"]}, "not a chain: 'blocks.0.inner'"),
        (Net(), {"blocks": ["blocks.0", "blocks.0"]}, "'blocks.0' is named twice"),
        (Net(), {"blocks": ["blocks.7"]}, "its blocks are blocks.0 to blocks.2"),
        (Net(), {"blocks": []}, "is empty"),
        (Net(join=tokens_first), {}, "first axis runs over the examples"),
        (Net(join=side_by_side), {}, "reaches 'blocks.2' around 'blocks.1'"),
        (Net(join=lambda h, block: block(block(h))), {}, "'blocks.0' is called more than once"),
        (Net(join=lambda h, block: h), {}, "'blocks.0' never fired"),
        (nn.Linear(2, 3), {}, "no list of blocks in Linear"),
        (Net(), {"data": (X, Y + 2)}, "has the label 3, and the classes are 0 to 2"),
        (Net(), {"data": (X, Y[1:])}, "the lengths .19, 20."),
        (Net(), {"data": (X[:3], Y[:3])}, "has 3 examples"),
        (Net(), {"data": (X.log(), Y)}, "holds NaN"),
        (Net(), {"data": (X[:, :1], Y)}, "Net raised RuntimeError on the examples"),
        (Net(), {"data": [(X, Y), (X[:, :1], Y)]}, r"Batch 1 has inputs of shape \(1,\)"),
        (Net(), {"data": X}, "no labels"),
        (Net(), {"data": "digits"}, "prepared as it takes them"),
        (nn.Sequential(Net(), nn.Softmax(1)), {}, "returns probabilities"),
        (Net(), {"credit": [X]}, "must be a function"),
        (Net(), {"frozen": nn.Linear(5, 3)}, "Linear raised RuntimeError"),
        (Net(), {"frozen": 85}, "its accuracy from 0 to 1"),
        (Net(), {"frozen": lambda twin: None}, "changed none of its parameters"),
        (Net(), {"frozen": lambda twin: train(twin.requires_grad_(), 1)}, "block 'blocks.0'"),
        (Net(), {"epochs": 3}, "`epochs` is for the audit of rules"),
        (Net(), {"exampels": 3}, "no setting 'exampels'. Use examples"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(nnassay.InputError, match=message):
        audit(model, **options)


def test_a_folder_is_not_resumed_after_a_closure_or_an_attribute_changed(tmp_path):
    knobs, model, baseline = {"sign": 1}, Net(), Net()
    options = {"credit": lambda states, _: [knobs["sign"] * h for h in states], "probe": 2}

    def again():
        return audit(model, (X, Y), frozen=baseline, out=tmp_path, **options).findings

    first = again()
    for holder, key, name in [
        (vars(baseline.blocks[1]), "gain", "frozen baseline"),
        (knobs, "sign", "credit"),
        (vars(model.blocks[1]), "gain", "model"),
    ]:
        holder[key] *= 2
        with pytest.raises(nnassay.InputError, match=f"behaviour of {name} changed"):
            again()
        holder[key] = 1
    assert again() == first


def test_a_baseline_that_a_function_trains_is_never_taken_from_the_folder(tmp_path):
    answers = [0, 2]

    def trains(fresh):
        fresh.head[1].bias.data[answers.pop(0)] = 100

    for accuracy in (float((Y == 0).double().mean()), 0):
        audit(Net(), (X, Y), frozen=trains, out=tmp_path)
        rows = nnassay.load(tmp_path).evidence.query("role == 'baseline'")
        assert rows["value"].mean() == pytest.approx(accuracy)
    with pytest.raises(nnassay.InputError, match="the data changed"):
        audit(Net(), (-X, Y), frozen=trains, out=tmp_path)


def test_a_baseline_with_nan_logits_is_not_an_easy_one_to_beat():
    def diverges(fresh):
        fresh.head[1].bias.data[2] = torch.nan

    model = Net()
    train(model, 30)
    for frozen in (diverges, Net((1, float("nan"), 1))):
        assert verdicts(audit(model, frozen=frozen))["depth-useful"] == "invalid"


def test_a_credit_or_a_gradient_that_is_nan_gives_no_verdict():
    def spoilt(states, error):
        return [None, None, None, states[3].index_fill(0, torch.tensor([1]), torch.nan)]

    assert verdicts(audit(Net(), (X, Y), credit=spoilt))["credit-aligned"] == "invalid"
    model = Net()
    model.head.register_forward_pre_hook(lambda _, given: given[0] + (0 * given[0]).sqrt())
    found = verdicts(audit(model, (X, Y)))
    assert (found["stays-finite"], found["reference-valid"]) == ("supported", "invalid")


def test_examples_that_hold_lists_of_numbers_are_read_and_text_is_refused():
    records = [{"x": x.tolist(), "label": int(y)} for x, y in zip(X, Y, strict=True)]
    assert audit(Net(), records).findings == audit(Net(), (X, Y)).findings
    with pytest.raises(nnassay.InputError, match="class's number"):
        audit(Net(), [(x, "cat") for x in X])
