"""Positions count real tokens. The reference is each prompt alone, with no positions given."""

import dataclasses
import json
import pickle

import peft
import pytest
import tiny
import torch
import transformers as tf
from torch import nn
from torch.testing import assert_close

from nnassay import InputError, Site, capture, edit

PROMPTS = [[5, 6, 7, 8, 9], [3, 4, 2], [11, 12, 13, 14]]
POSITIONS = [-1, 1, [0, -2], slice(1, None), slice(-1, None), slice(None, -1)]
GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 1}
PUSH = torch.linspace(-9, 9, 32)
SMALL = {"vocab_size": 20, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def quick():
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def batch(side, width=6):
    pads = [[1] * (width - len(each)) for each in PROMPTS]
    rows = [p + q if side == "right" else q + p for p, q in zip(PROMPTS, pads, strict=True)]
    return {"input_ids": torch.tensor(rows), "attention_mask": (torch.tensor(rows) != 1).long()}


def captured(model, site, *args, run=None, given=None, **kwargs):
    with capture(model, [site], mask=given) as seen:
        (run or model)(*args, **kwargs)
    return seen[site]


def assert_rows(found, expected):
    """Each row begins with what is expected, and is NaN from there on."""
    for row, own in zip(found, expected, strict=True):
        assert_close(row[: len(own)], own, atol=1e-4, rtol=1e-4)
        assert row[len(own) :].isnan().all()


def opt():
    return tf.OPTForCausalLM(tf.OPTConfig(**SMALL, ffn_dim=8, word_embed_proj_dim=32)).eval()


def experts():
    sizes = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 4}
    config = tf.Qwen2MoeConfig(**SMALL, **sizes, num_key_value_heads=2, num_experts_per_tok=2)
    return tf.Qwen2MoeForCausalLM(config).eval()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda: tiny.model("llama"), "model.layers.1"),
        (lambda: tiny.model("llama"), "lm_head"),
        (opt, "model.decoder.layers.0.fc2"),
        (experts, "model.layers.0.mlp.shared_expert"),
        (experts, "model.layers.0.mlp.experts"),
    ],
)
def test_a_padded_batch_gives_each_prompts_own_tokens(make, path, side):
    model, inputs = make(), batch(side)
    alone = [captured(model, path, torch.tensor([p])).reshape(len(p), -1) for p in PROMPTS]
    for positions in POSITIONS:
        site = Site(path, positions=positions)
        assert_rows(captured(model, site, **inputs), [own[positions] for own in alone])
        with edit(model, {site: lambda h: h + 1}):
            after = captured(model, path, **inputs)
        moved = (after != captured(model, path, **inputs)).reshape(3, 6, -1).any(-1)
        for row, real in zip(moved, inputs["attention_mask"], strict=True):
            named = real.nonzero()[:, 0][positions].flatten().tolist()
            assert row.nonzero()[:, 0].tolist() == sorted(named)


@pytest.mark.parametrize("positions", [5, [5, -1], slice(-1, None)], ids=str)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"use_cache": False}),
        ("llama", {"cache_implementation": "static"}),
        ("llama", {"prefill_chunk_size": 4}),
        ("mamba", {}),
    ],
    ids=str,
)
def test_generation_in_a_padded_batch_equals_whole_passes(kind, options, positions):
    model = tiny.model(kind)
    path = "model.layers.0" if kind == "llama" else "backbone.layers.0"
    site = Site(path, positions=positions)
    with edit(model, {site: lambda h: h + PUSH}), capture(model, [site]) as seen:
        made = model.generate(**batch("left"), **GREEDY, **options)[:, 6:]
    expected = []
    for prompt, new in zip(PROMPTS, made.tolist(), strict=True):
        ids = torch.tensor([prompt + new[:-1]])
        named = site.tokens(len(prompt), ids.shape[1])
        push = torch.zeros(ids.shape[1], 32).index_fill(0, torch.tensor(named), 1) * PUSH
        with edit(model, {path: push.add}), capture(model, [path]) as whole:
            logits = model(ids).logits[0, len(prompt) - 1 :]
        logits[:, 1] = -torch.inf
        assert logits.argmax(-1).tolist() == new
        expected.append(whole[path][0, named[0] if isinstance(positions, int) else named])
    assert_rows(seen[site], expected)
    assert "generate" not in vars(model)


def test_guessed_tokens_are_not_taken_for_the_prompt():
    model, ids = tiny.model("llama"), torch.tensor([[5, 6, 7, 8, 5, 6]])
    site = Site("model.layers.0", positions=-1)
    with capture(model, [site]) as seen:
        model.generate(ids, prompt_lookup_num_tokens=2, **GREEDY)
    assert_close(seen[site], captured(model, site, ids))


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_loop_of_ones_own_keeps_the_prompts_end():
    model, ids = tiny.model("llama"), torch.tensor([[5, 6, 7, 8, 9]])
    site, cache = Site("model.layers.0", positions=slice(-1, None)), tf.DynamicCache()
    with capture(model, [site]) as seen:
        for part in ids.split([3, 1, 1], dim=1):
            model(part, past_key_values=cache)
    assert_close(seen[site], captured(model, site.path, ids)[:, 2:])


def test_beams_are_edited_and_their_generated_tokens_are_not_captured():
    model, site = tiny.model("llama"), Site("model.layers.0", positions=slice(-1, None))
    options = GREEDY | {"num_beams": 2}
    with edit(model, {site: lambda h: h + PUSH}):
        together = model.generate(**batch("left"), **options)[1, 6:]
        assert together.equal(model.generate(torch.tensor(PROMPTS[1:2]), **options)[0, 3:])
    with pytest.raises(InputError, match="Beam search"), capture(model, [site]):
        model.generate(**batch("left"), **options)


def test_an_encoder_and_its_decoder_count_their_own_tokens():
    config = tf.T5Config(vocab_size=20, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2)
    model, inputs = tf.T5ForConditionalGeneration(config).eval(), batch("right")
    inputs["decoder_input_ids"] = torch.randint(2, 20, (3, 6))
    for path, ends in (("encoder.block.0", [4, 2, 3]), ("decoder.block.0", 5), ("lm_head", 5)):
        found = captured(model, Site(path, positions=-1), **inputs)
        assert found.equal(captured(model, path, **inputs)[[0, 1, 2], ends])


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize(("batch_first", "nested"), [(True, True), (True, False), (False, False)])
def test_torchs_encoder_gives_real_tokens_in_each_of_its_layouts(batch_first, nested):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested).eval()
    x, lengths = torch.randn(2, 6, 8), [5, 3]
    padding = {"src_key_padding_mask": torch.arange(6) >= torch.tensor(lengths)[:, None]}
    turn = (lambda h: h) if batch_first else (lambda h: h.transpose(0, 1))
    site = Site("layers.0", positions=-1)
    with capture(model, [site]) as seen, edit(model, {site: torch.neg, "layers.1": torch.tanh}):
        out = turn(model(turn(x), **padding))
    for i, length in enumerate(lengths):
        state = model.layers[0](x[i, :length])
        assert_close(seen[site][i], state[-1])
        state[-1] *= -1
        assert_close(out[i, :length], model.layers[1](state).tanh())


def test_a_jagged_tensor_is_edited_in_its_own_layout():
    rows = [torch.ones(3, 2), torch.ones(1, 2)]
    model, x = nn.Sequential(nn.Identity()), torch.nested.nested_tensor(rows, layout=torch.jagged)
    with edit(model, {Site("0", positions=-1): torch.neg}):
        assert [row[:, 0].tolist() for row in (x + model(x)).unbind()] == [[2, 2, 0], [0]]


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.flat = nn.Embedding(20, 4), nn.Identity()
        self.experts = nn.ModuleList([nn.Identity()])

    def forward(self, ids, mask=None, lengths=None):
        return self.experts[0](self.flat(self.embed(ids).flatten(0, 1)).flip(0))


@pytest.mark.parametrize("path", ["embed", "flat"])
@pytest.mark.parametrize("hint", ["mask", "lengths"])
def test_a_model_of_ones_own_raises_until_it_is_given_the_mask(path, hint):
    model, (ids, mask), site = Own(), batch("right").values(), Site(path, positions=-1)
    hints = {hint: mask if hint == "mask" else mask.sum(1)}
    with pytest.raises(InputError, match="mask="):
        captured(model, site, ids, **hints)
    found = captured(model, site, ids, given=mask, **hints)
    assert found.equal(model.embed(torch.tensor([9, 2, 14])))


def test_what_has_no_tokens_on_axis_1_raises():
    ids, mask = batch("right").values()
    with pytest.raises(InputError, match="routed to one expert"):
        captured(Own(), Site("experts.0", positions=0), ids, given=mask)
    bert = tf.BertModel(tf.BertConfig(**SMALL, intermediate_size=8))
    with pytest.raises(InputError, match="is not the 6 tokens"):
        captured(bert, Site("pooler", positions=0), ids)
    model = Own()
    with pytest.raises(InputError, match="one token after a longer"):
        captured(model, Site("embed", positions=-1), run=lambda: [model(ids), model(ids[:, :1])])


def test_heads_are_not_taken_for_as_many_tokens():
    sizes = SMALL | {"num_key_value_heads": 2, "head_dim": 8, "attn_implementation": "eager"}
    gemma = tf.Gemma3ForCausalLM(tf.Gemma3TextConfig(**sizes, intermediate_size=8))
    qwen = tf.Qwen3ForCausalLM(tf.Qwen3Config(**sizes, intermediate_size=8))
    ids, attention = torch.tensor([[5, 6]]), "model.layers.0.self_attn"
    queries = Site(f"{attention}.q_norm", positions=-1)
    assert captured(qwen, queries, ids).equal(captured(qwen, queries.path, ids)[:, -1])
    for model, site in ((gemma, queries), (qwen, Site(attention, element=1, positions=-1))):
        with pytest.raises(InputError, match="is not the 2 tokens"):
            captured(model, site, ids)


def test_padding_with_no_mask_and_packed_sequences_raise():
    model, site = opt(), Site("model.decoder.layers.0", positions=-1)
    with pytest.raises(InputError, match=r"may hold padding.*attention_mask"):
        captured(model, site, batch("right")["input_ids"])
    for ids in (batch("left")["input_ids"], torch.tensor([[5, 6, 1], [1, 6, 7]])):
        assert captured(model, site, ids).equal(captured(model, site.path, ids)[:, -1])
    with pytest.raises(InputError, match="packed into one"):
        captured(model, site, ids, position_ids=torch.tensor([[0, 1, 0], [0, 1, 2]]))


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_learned_prompts_virtual_tokens_are_not_counted(kind):
    config, path = kind(task_type="CAUSAL_LM", num_virtual_tokens=3), "model.layers.0"
    model, site = (
        peft.get_peft_model(tiny.model("llama"), config).eval(),
        Site(path, positions=[0, -1]),
    )
    alone = [captured(model, path, torch.tensor([p]))[0, [-len(p), -1]] for p in PROMPTS]
    assert_rows(captured(model, site, **batch("right")), alone)
    first = {name: each[:1] for name, each in batch("left", width=5).items()}
    assert_rows(captured(model, site, first["input_ids"]), alone[:1])
    assert_rows(captured(model, site, run=model.generate, **first, **GREEDY), alone[:1])
    with model.disable_adapter():
        assert captured(model, site, **first).equal(captured(model, path, **first)[:, [0, -1]])
    assert "generate" not in vars(model)


def test_a_model_inside_the_users_module_brings_its_mask():
    class Holder(nn.Module):
        def __init__(self):
            super().__init__()
            self.lm = tiny.model("gpt2")

        def forward(self, pair):
            return self.lm(pair[0], attention_mask=pair[1])

    model, pair, path = Holder(), list(batch("right").values()), "lm.transformer.h.0"
    found = captured(model, Site(path, positions=-1), pair)
    assert found.equal(captured(model, path, pair)[[0, 1, 2], [4, 2, 3]])


@pytest.mark.parametrize("positions", [3, slice(9, None)], ids=str)
def test_a_position_that_only_padding_has_raises(positions):
    with pytest.raises(InputError, match="never fired"):
        captured(tiny.model(), Site("transformer.h.0", positions=positions), **batch("right"))


def test_hidden_states_show_an_edit_and_hooks_keep_their_order():
    model, ids = tiny.model("llama"), torch.tensor(PROMPTS[:1])
    before = model(ids, output_hidden_states=True).hidden_states[1]
    model.model.layers[0].register_forward_hook(lambda *_: None)
    order = list(model.model.layers[0]._forward_hooks)
    with edit(model, {"model.layers.0": torch.neg}), edit(model, {"model.layers.0": PUSH.add}):
        assert model(ids, output_hidden_states=True).hidden_states[1].equal(PUSH - before)
    assert list(model.model.layers[0]._forward_hooks) == order


def test_a_site_with_a_slice_can_be_hashed_pickled_and_written_as_json():
    site = Site("h.0", positions=slice(1, None))
    again = Site(**json.loads(json.dumps(dataclasses.asdict(site))))
    assert {site} == {again, pickle.loads(pickle.dumps(site)), eval(repr(site))}


@pytest.mark.parametrize("positions", [slice(0, 4, 2), [], [True, False], 1.5, "last", [[1]]])
def test_positions_that_name_no_tokens_are_refused(positions):
    with pytest.raises(InputError, match="positions cannot be"):
        Site("h.0", positions=positions)
