"""Models and data as users have them, good and bad."""

import copy

import numpy as np
import planted_grafts as planted
import pytest
import torch
import transformers
from planted_grafts import graft, levels, stratum, verdict
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import nnassay

TARGET = stratum(1)


class Permute(nn.Module):
    def __init__(self, *axes):
        super().__init__()
        self.axes = axes

    def forward(self, x):
        return x.permute(self.axes)


def convolutional(model, dimensions):
    """The same network with its channels first, as far as the head."""
    kind = (nn.Conv1d, nn.Conv2d)[dimensions - 1]
    conv = kind(model[1].in_features, model[1].out_features, 1)
    conv.weight.data = model[1].weight.data.view_as(conv.weight)
    conv.bias.data = model[1].bias.data
    inner = range(1, dimensions + 1)
    last = Permute(0, *(axis + 1 for axis in inner), 1)
    return nn.Sequential(Permute(0, dimensions + 1, *inner), conv, last, model[3])


def time_first(model):
    return nn.Sequential(Permute(1, 0, 2), model[1], Permute(1, 0, 2), model[3])


@pytest.mark.parametrize(
    ("form", "positions", "has_tokens"),
    [
        (lambda model: model, (3,), True),
        (time_first, (3,), True),
        (lambda model: convolutional(model, 1), (3,), False),
        (lambda model: convolutional(model, 2), (2, 3), False),
    ],
)
def test_sequences_and_feature_maps_of_unequal_widths(form, positions, has_tokens):
    models = form(planted.donor()), form(planted.recipient(width=11))
    result = graft(*models, positions=positions, treatments=["identity", "weights-block"])
    assert verdict(result, "transfers") == "supported"
    assert levels(result)["procrustes-task-free"] == 1
    assert ("shuffled-tokens" in levels(result)) == has_tokens
    assert "Not applicable: identity, as the widths differ (8 and 11)." in result.notes
    assert any("weights-block, as the weight 'weight' has the shape" in n for n in result.notes)


def test_the_layer_sweep_passes_over_layers_of_other_sizes():
    def pooling(model):
        return nn.Sequential(*convolutional(model, 1)[:2], nn.AvgPool1d(2), nn.Flatten(), model[3])

    models = pooling(planted.donor()), pooling(planted.recipient())
    inputs = {"control": stratum(0, 60, (2,))[0], "target": stratum(1, 60, (2,))[0]}
    strata = {name: (x, models[0](x).argmax(-1)) for name, x in inputs.items()}
    result = graft(*models, **strata, donor_layers="2", recipient_layers=["2", "3"])
    cells = result.evidence.groupby(["donor_layer", "recipient_layer"])["value"].mean()
    assert list(cells.index) == [("1", "1"), ("2", "2")] and cells.min() > 0.8
    assert "Not applicable: the sweep from 2 into 1, as their positions differ." in result.notes


def test_every_form_of_data_gives_the_same_rows():
    inputs, labels = TARGET
    expected = graft().evidence
    for target in (
        (inputs.double().numpy(), labels.tolist()),
        ({"input": inputs}, labels.int()),
        DataLoader(TensorDataset(inputs, labels), batch_size=7, shuffle=True),
        [{"input": x, "label": y} for x, y in zip(inputs, labels, strict=True)],
    ):
        assert graft(target=target).evidence.equals(expected)


@pytest.mark.usefixtures("figures")
def test_a_metric_of_the_users_own(tmp_path):
    def closeness(output, wanted):
        return -(output - wanted).square().mean(dim=1)

    strata = {
        name: (inputs, planted.donor()(inputs).detach())
        for name, inputs in (("control", stratum(0)[0]), ("target", TARGET[0]))
    }
    result = graft(**strata, metric=closeness, treatments="adapter", adapter_steps=3)
    assert verdict(result, "transfers") == "supported" and "adapter-labels" in levels(result)
    assert set(result.evidence["metric"]) == {"closeness"}
    assert (result.save(tmp_path) / "figures/pareto.png").exists()


def test_padding_stays_out_of_the_maps_of_a_transformers_model():
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    models = [
        transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=20, hidden_size=width, **sizes)
        )
        for width in (8, 12)
    ]
    ids = torch.randint(1, 20, (2, 20, 5))
    mask = (torch.arange(5) < torch.randint(2, 6, (20, 1))).long()

    def fitted(pad):
        target, control = (
            ({"input_ids": each.where(mask > 0, pad), "attention_mask": mask}, labels)
            for each in ids
            for labels in [each.where(mask > 0, -100)]
        )
        result = graft(*models, site="model.layers.0", target=target, control=control)
        assert not any("ran whole" in note for note in result.notes)
        return result._files["artifacts/maps.safetensors"]

    assert fitted(pad=0) == fitted(pad=7)


def test_shuffled_tokens_are_no_null_for_a_recipient_that_pools_them():
    class Mean(nn.Module):
        def forward(self, h):
            return h.mean(dim=1)

    models = [planted.donor(), planted.recipient()]
    strata = {}
    for channel, name in enumerate(("control", "target")):
        models[channel][2], inputs = Mean(), stratum(channel, positions=(3,))[0]
        strata[name] = inputs, models[0](inputs).argmax(-1)
    result = graft(*models, **strata)
    assert verdict(result, "transfers") == "supported"
    assert any("ignores the order of tokens" in note for note in result.notes)


def test_a_padded_torch_encoder_inside_data_parallel():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)
            self.stack = nn.TransformerEncoder(layer, 2)

        def forward(self, x):
            return self.stack(x, src_key_padding_mask=torch.zeros(x.shape[:2], dtype=bool))

    model = nn.DataParallel(Encoder(), device_ids=[0])
    site = "module.stack.layers.0"
    result = graft(model, model, site=site, positions=(2,), treatments="weights-block", max_test=9)
    assert levels(result)["weights-block"] == levels(result)["recipient"]
    assert torch.backends.mha.get_fastpath_enabled()


def snapshot(model):
    return (
        {
            name: (id(t), t.dtype, t.tolist())
            for name, t in model.state_dict(keep_vars=True).items()
        },
        [
            (p.requires_grad, None if p.grad is None else p.grad.tolist())
            for p in model.parameters()
        ],
        [
            (m.training, [*vars(m)], [*m._forward_hooks], [*m._forward_pre_hooks])
            for m in model.modules()
        ],
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("fails_after", [None, 40])
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_both_models_come_back_as_they_were(fails_after, dtype):
    models, calls = [planted.donor(), planted.recipient()], []
    for model in models:
        model[2] = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout())
        model(TARGET[0]).sum().backward()
        model[1].bias.requires_grad_(False)

    def count(*_):
        calls.append(1)
        if len(calls) == fails_after:
            raise KeyboardInterrupt

    models[1][3].register_forward_hook(count)
    before = [snapshot(model) for model in models]
    settings = {"treatments": ["adapter", "weights-block"], "adapter_steps": 20, "dtype": dtype}
    if fails_after:
        with pytest.raises(KeyboardInterrupt):
            graft(*models, site="2", **settings)
    else:
        assert verdict(graft(*models, site="2", **settings), "transfers") == "supported"
    assert [snapshot(model) for model in models] == before


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_rows_and_another_run_is_refused(tmp_path):
    whole = graft(out=tmp_path).evidence
    (tmp_path / "evidence/arms.parquet").unlink()
    with torch.inference_mode():
        assert graft(out=tmp_path).evidence.equals(whole)
    for change, named in (
        ({"target": (TARGET[0] * 2, TARGET[1])}, "the target data changed"),
        ({"site": "2"}, "donor_site was"),
        ({"unrelated": planted.donor()}, "unrelated was False"),
    ):
        with pytest.raises(nnassay.InputError, match=named):
            graft(out=tmp_path, **change)
    with pytest.raises(nnassay.InputError, match="the weights of the donor changed"):
        graft(planted.donor(skilled=False), planted.recipient(), out=tmp_path)


class Idle(nn.Module):
    """Has a module that is never called, and one whose output goes nowhere."""

    def __init__(self):
        super().__init__()
        self.body, self.never, self.aside = planted.recipient(), nn.ReLU(), nn.Linear(16, 8)

    def forward(self, x):
        self.aside(x)
        return self.body(x)


class Noisy(TensorDataset):
    def __getitem__(self, i):
        return TARGET[0][i] + torch.rand(()), TARGET[1][i]


def with_one(tensor, value):
    changed = copy.deepcopy(tensor)
    changed[150] = value
    return changed


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"site": "9"}, "In the donor: No module '9'.*0 to 3"),
        ({"site": 1}, "The site cannot be 1"),
        ({"site": ("1", "never"), "recipient": Idle()}, "In the recipient: .*never fired"),
        ({"site": ("1", "aside"), "recipient": Idle()}, "leaves the recipient's output as it was"),
        ({"recipient": "model.pt"}, "The recipient cannot be a str"),
        ({"target": (TARGET[0][:0], TARGET[1][:0])}, "There are no target items"),
        ({"target": stratum(1, 3)}, "too few items: 0 for fit"),
        ({"control": stratum(0, 20)}, "8 task-free rows to fit on.*width 8"),
        ({"target": TARGET[0]}, "The target items have no labels"),
        ({"target": (*TARGET, TARGET[1])}, "a tuple as several"),
        ({"target": (TARGET[0], TARGET[1][:50])}, r"the lengths \[50, 200\]"),
        ({"target": ([[1, 2], [3]], [0, 1])}, "unequal lengths"),
        ({"target": [(torch.ones(n), 0) for n in range(1, 9)]}, "do not stack"),
        ({"target": (np.array(["a", "b"]), [0, 1])}, "no array of numbers"),
        ({"target": TensorDataset(TARGET[0])}, "have no labels"),
        ({"target": {"train": TARGET, "test": TARGET}}, "splits under 'fit', 'test'"),
        ({"target": Noisy(*TARGET)}, "random augmentation"),
        (
            {"target": DataLoader(TensorDataset(*TARGET), sampler=SubsetRandomSampler([1, 2]))},
            "draws its own items",
        ),
        (
            {"control": (TARGET[0][:, :5], TARGET[1])},
            "The donor raised RuntimeError on the control inputs",
        ),
        ({"target": (with_one(TARGET[0], torch.nan), TARGET[1])}, "not finite"),
        ({"target": (TARGET[0], with_one(TARGET[1], 4))}, "'target 150' has the label 4"),
        ({"target": (TARGET[0], with_one(TARGET[1], -100))}, "'target 150' has no label"),
        ({"target": (TARGET[0], TARGET[1].float())}, "not whole numbers"),
        ({"metric": lambda output, labels: output.mean()}, "one score for each item"),
        ({"metric": lambda output: output}, "The metric raised TypeError on a Tensor"),
        ({"metric": "f1"}, "The metric cannot be 'f1'"),
        ({"seen": lambda inputs, labels: labels >= 0}, "must mark some and leave others"),
        ({"seen": lambda inputs, labels: labels}, "one bool for each item"),
        ({"ablate": "3"}, "nothing to rescue"),
        ({"ablate": "attention"}, "No module 'attention'"),
        ({"skip": "3"}, "cannot skip"),
        ({"skip": "0"}, "does not come after the site"),
        ({"treatments": "weights-mlp", "weights_mlp": "mlp"}, "No module 'mlp'"),
        ({"treatments": "procrustes"}, "Choose among"),
        ({"rank": 9}, "The rank cannot be 9"),
        ({"feature_axis": 0}, "no features on axis 0"),
        ({"alpha": 1}, "no setting 'alpha'"),
    ],
)
def test_bad_input_is_named(given, message):
    models = planted.donor(), given.get("recipient", planted.recipient())
    with pytest.raises(nnassay.InputError, match=message):
        graft(*models, **{name: each for name, each in given.items() if name != "recipient"})


def test_unequal_sequence_lengths_are_refused():
    shorter = planted.recipient()
    shorter[0] = nn.ZeroPad2d((0, 0, 0, -1))
    with pytest.raises(nnassay.InputError, match=r"positions \(3,\).*recipient's \(2,\)"):
        graft(planted.donor(), shorter, positions=(3,))
