import copy
import gc
import weakref
from collections import namedtuple

import numpy as np
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

from nnassay import InputError, Site, capture, edit
from nnassay.sites import preserved

X = torch.linspace(-2, 2, 24).reshape(2, 3, 4)
IDS = torch.tensor([[0, 50, 61, 72, 83]])
Pair = namedtuple("Pair", "first second")


class Chain(nn.Module):
    def __init__(self, calls=1):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(4, 4), nn.ReLU(inplace=True)])
        self.idle, self.calls = nn.Linear(4, 4), calls

    def forward(self, x):
        for _ in range(self.calls):
            x = self.blocks[1](self.blocks[0](x))
        return x


class Boxed(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.pack = pack

    def forward(self, x):
        return self.pack(x)


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda h: h, lambda out: out),
        (lambda h: (h, "rest"), lambda out: out[0]),
        (lambda h: [None, h], lambda out: out[1]),
        (lambda h: Pair(h, 1), lambda out: out.first),
        (lambda h: {"n": 1, "hidden": h}, lambda out: out["hidden"]),
        (lambda h: BaseModelOutput(last_hidden_state=h), lambda out: out.last_hidden_state),
        (lambda h: BaseModelOutput(last_hidden_state=h), lambda out: out[0]),
    ],
)
def test_one_edit_works_on_any_container(pack, unpack):
    model, x = nn.Sequential(Boxed(pack)), X.clone()
    with capture(model, ["0"]) as seen, edit(model, {"0": lambda h: h.add_(1)}):
        out = model(x)
    assert type(out) is type(pack(x))
    assert unpack(out).equal(X + 1) and seen["0"].equal(X) and x.equal(X)


def test_a_site_can_name_an_element_an_input_and_positions():
    model = nn.Sequential(Boxed(lambda h: (h, 2 * h)))
    second, entering = Site("0", element=1, positions=[0, -1]), Site("0", side="input", positions=1)
    with capture(model, [second, entering]) as seen, edit(model, {entering: lambda h: h * 0}):
        out = model(X)[0]
    assert seen[second].equal(2 * X[:, [0, 2]]) and seen[entering].equal(X[:, 1])
    assert out.equal(X * torch.tensor([1, 0, 1])[:, None])


def test_a_capture_keeps_its_values_before_an_in_place_operation():
    model = Chain()
    with capture(model, ["blocks.0"]) as seen:
        model(X)
    assert seen["blocks.0"].equal(model.blocks[0](X)) and seen["blocks.0"].min() < 0


def test_a_module_called_twice_raises_unless_the_call_is_named():
    model = Chain(calls=2)
    with pytest.raises(InputError, match="call=0"), capture(model, ["blocks.0"]):
        model(X)
    first = model.blocks[0]
    with edit(model, {Site("blocks.0", call=1): lambda h: h + 1}):
        outs = [model(X), model(X)]
    assert all(out.equal((first(first(X).relu()) + 1).relu()) for out in outs)


@pytest.mark.parametrize(
    "site", ["idle", "blocks", Site("blocks.0", call=1), Site("blocks.0", positions=[0, 3])]
)
def test_a_site_that_never_fires_raises(site):
    model = Chain()
    with pytest.raises(InputError, match="never fired"), edit(model, {site: lambda h: h}):
        model(X)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"blocks.0": torch.neg, "blocks.2": torch.neg}, "its blocks are blocks.0 to blocks.1"),
        ({"idel": torch.neg}, "nearest names are idle"),
        ({"blocks.0": lambda h: None}, "returned NoneType"),
        ({"blocks.0": lambda h: h[..., :3]}, r"shape \(2, 3, 3\)"),
        ({Site("blocks.0", element=2): torch.neg}, "no tensor at 2"),
        ({"blocks.0": lambda h: 1 / 0}, "division"),
    ],
)
def test_an_error_leaves_the_users_hook_and_none_of_ours(edits, message):
    model, fired = Chain(), []
    model.blocks[0].register_forward_hook(lambda *_: fired.append(1))
    with pytest.raises((InputError, ZeroDivisionError), match=message), edit(model, edits):
        model(X)
    fired.clear()
    model(X)
    assert (tiny.hooks_on(model), fired) == (1, [1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_edit_keeps_the_models_dtype(dtype):
    model = Chain().to(dtype)
    with edit(model, {"blocks.0": lambda h: h + torch.ones(4)}):
        assert model(X.to(dtype)).dtype == dtype


def test_gradients_flow_through_an_edit():
    model, shift = nn.Sequential(nn.Identity()), torch.zeros(4, requires_grad=True)
    with edit(model, {Site("0", positions=-1): lambda h: h + shift}):
        model(X).sum().backward()
    assert shift.grad.equal(torch.full((4,), 2.0))


@pytest.mark.parametrize("positions", [None, -1, [1, 6], 2])
def test_generation_is_the_same_with_the_cache_on_and_off(positions):
    model, push = tiny.model("llama"), torch.linspace(-9, 9, 32)
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 1}
    with edit(model, {Site("model.layers.0", positions=positions): lambda h: h + push}):
        cached, plain = (model.generate(IDS, use_cache=on, **options) for on in (True, False))
    assert cached.equal(plain)
    assert not cached.equal(model.generate(IDS, **options))


def test_a_new_prompt_has_a_last_position_of_its_own():
    model, last = tiny.model("llama"), Site("model.layers.0", positions=-1)
    with capture(model, [last, "model.layers.0"]) as seen:
        for ids in (IDS[:, :3], IDS[:, :4], IDS.flip(1), IDS):
            model(ids)
            assert seen[last].equal(seen["model.layers.0"][:, -1])


def test_generation_from_embeddings_edits_the_prompts_last_token_only():
    model, push = tiny.model("llama"), torch.linspace(-9, 9, 32)
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 1}
    with edit(model, {Site("model.layers.0", positions=np.int64(-1)): lambda h: h + push}):
        embedded = model.generate(inputs_embeds=model.model.embed_tokens(IDS), **options)
        assert embedded.equal(model.generate(IDS, use_cache=False, **options)[:, 5:])


def test_each_run_of_the_model_without_its_head_is_a_pass():
    model = tiny.model("llama")
    with edit(model, {"model.layers.0": torch.neg}):
        first, second = (model.model(IDS).last_hidden_state for _ in range(2))
    assert first.equal(second) and not first.equal(model.model(IDS).last_hidden_state)


@pytest.mark.parametrize("lengths", [(5, 3), (3, 5)])
def test_a_position_that_one_input_lacks_raises(lengths):
    model, edits = tiny.model("llama"), {Site("model.layers.0", positions=4): torch.neg}
    with pytest.raises(InputError, match="had 3 positions"), edit(model, edits):
        for length in lengths:
            model(IDS[:, :length])


def test_an_edit_that_backward_would_miss_is_refused():
    model = tiny.model("llama").train()
    model.model.layers[0].gradient_checkpointing = True
    with pytest.raises(InputError, match="checkpointing"):
        edit(model, {"model.layers.0": torch.neg})


def test_captures_leave_no_live_tensor_with_the_collector_off():
    model, alive = Chain(), []
    gc.disable()
    try:
        for _ in range(200):
            with capture(model, ["blocks.0"]) as seen:
                model(X)
            alive.append(weakref.ref(seen["blocks.0"]))
        del seen
        assert not any(each() is not None for each in alive)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="eager"),
        nn.DataParallel,
        lambda model: get_peft_model(model, LoraConfig(target_modules=["q_proj"])),
    ],
)
def test_an_edit_under_a_wrapper_equals_the_plain_models(wrap):
    model, edits = tiny.model("llama"), {Site("model.layers.1", positions=-1): torch.neg}
    wrapped = wrap(copy.deepcopy(model))
    with torch.no_grad():
        untouched = wrapped(input_ids=IDS).logits
        with edit(model, edits), edit(wrapped, edits):
            for _ in range(2):
                torch.testing.assert_close(wrapped(input_ids=IDS).logits, model(IDS).logits)
        assert wrapped(input_ids=IDS).logits.equal(untouched)


def test_preserved_restores_modes_buffers_and_the_rng():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout().eval(), nn.Dropout())
    buffer, rng = model[0].running_mean, torch.get_rng_state()
    with pytest.raises(KeyError), preserved(model):
        model.train()(X)
        raise KeyError
    assert [each.training for each in model] == [True, False, True]
    assert model[0].running_mean is buffer and not buffer.any()
    assert torch.get_rng_state().equal(rng)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_preserved_but_has_no_sites():
    model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(2)))
    with preserved(model):
        model(torch.randn(3, 2))
    assert not model.state_dict()["0.running_mean"].any()
    with pytest.raises(InputError, match="TorchScript"), capture(model, ["0"]):
        pass
