"""Models as users have them: by name, in wrappers, quantized, with a vision tower, or too large."""

import gc
import json
import warnings
import weakref
from dataclasses import replace
from itertools import cycle

import huggingface_hub.constants
import peft
import pytest
import tiny
import torch
import transformers as tf

from nnassay import InputError
from nnassay.data import Choice
from nnassay.lm import (
    Edit,
    ItemScorer,
    Question,
    preflight,
    source_of,
    states_at,
    tolerance_of,
)

ITEMS = [Choice("The old man saw a", ("boat", "dog in the house"), 0), Choice("Go", ("on",), 0)]
PROMPTS = [(0, 40, 41), (0, *range(50, 66)), (0, 7, 8, 9, 10, 11)]
EDIT = Edit(1, torch.linspace(-1, 1, 32), False)
OLD, NEW = "a" * 40, "b" * 40


def own_log_probs(module):
    """From the module's own forward pass."""
    words, found = tiny.tokenizer(), []
    for item in ITEMS:
        for choice in item.choices:
            ids = torch.tensor([[0, *words(f"{item.prompt} {choice}")["input_ids"]]])
            with torch.no_grad():
                scores = module(input_ids=ids).logits[0, :-1].log_softmax(1)
            each = scores[range(len(scores)), ids[0, 1:]]
            found.append(float(each[len(words(item.prompt)["input_ids"]) :].sum()))
    return found


def scored(model, edit=None, **settings):
    scorer = ItemScorer(model, ITEMS, **settings)
    return [each for item in scorer.log_probs([edit])[0] for each in item], scorer.notes


def load(name):
    source = source_of(name, "model", "cpu", None)
    return source, source.load(2**28)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub's cache, offline, with two commits of owner/model."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--owner--model"
    (repository / "refs").mkdir(parents=True)
    for seed, (ref, commit) in enumerate({"main": NEW, "step1": OLD}.items()):
        (repository / "refs" / ref).write_text(commit)
        tiny.model("llama", seed).save_pretrained(repository / "snapshots" / commit)
        tiny.tokenizer().save_pretrained(repository / "snapshots" / commit)
    tiny.model("llama", 2).save_pretrained(repository / "snapshots" / OLD / "runs/last")
    return repository / "snapshots"


def test_a_name_takes_a_revision_and_a_subfolder(hub):
    for name, seed, commit in [
        ("owner/model", 0, NEW),
        ("owner/model@step1", 1, OLD),
        (f"owner/model@{OLD}:runs/last", 2, OLD),
    ]:
        source, model = load(name)
        assert model.module.lm_head.weight.equal(tiny.model("llama", seed).lm_head.weight)
        assert (source.name, source.hashes(model)["commit"]) == (name, commit)
    with pytest.raises(InputError, match="Cannot load the model 'owner/model@step2'"):
        load("owner/model@step2")


def test_a_folder_takes_a_subfolder_and_may_have_either_sign_in_its_name(tmp_path):
    for folder in ("run@1:a", "run/last"):
        tiny.model().save_pretrained(tmp_path / folder)
        tiny.tokenizer().save_pretrained(tmp_path / folder)
    for name, folder in [("run@1:a", "run@1:a"), ("run:last", "run/last")]:
        source, _ = load(f"{tmp_path}/{name}")
        assert source.name == str(tmp_path / folder) and "commit" not in source.identity
    with pytest.raises(InputError, match="only a hub name takes @main"):
        load(f"{tmp_path}/run@main")


def test_no_pickle_is_read_and_the_hub_is_not_asked_to_convert_one(hub, monkeypatch):
    folder, asked = hub / NEW, []
    weights = (folder / "model.safetensors").rename(hub / "weights")
    torch.save(tiny.model("llama").state_dict(), folder / "pytorch_model.bin")
    monkeypatch.setattr("transformers.modeling_utils.is_offline_mode", lambda: False)
    monkeypatch.setattr(
        "transformers.modeling_utils.auto_conversion", lambda *a, **k: asked.append(a)
    )
    monkeypatch.setattr(torch, "load", lambda *a, **k: asked.append(a))
    for name in ("owner/model", folder):
        with pytest.raises(InputError, match="pickles are refused"):
            load(name)
    weights.rename(folder / "model.safetensors")
    peft.LoraConfig(target_modules=["q_proj"]).save_pretrained(folder)
    (folder / "pytorch_model.bin").rename(folder / "adapter_model.bin")
    for name in ("owner/model", folder):
        with pytest.raises(InputError, match="pickles are refused"):
            load(name)
    (folder / "adapter_config.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    config["transformers_weights"] = "adapter_model.bin"
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="pickles are refused"):
        load(folder)
    assert not asked


def test_a_safetensors_index_that_names_a_pickle_is_refused(tmp_path):
    module = tiny.model("llama")
    module.config.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    torch.save(module.state_dict(), tmp_path / "shard.bin")
    index = {"metadata": {}, "weight_map": dict.fromkeys(module.state_dict(), "shard.bin")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="pickles are refused"):
        load(tmp_path)


def test_a_model_that_is_let_go_is_freed_before_the_next_one_loads(hub, monkeypatch):
    gc.disable()
    try:
        _, model = load("owner/model")
        scored(model, EDIT)
        model.module.itself = [model.module]
        weight, alive = weakref.ref(model.module.lm_head.weight), []
        del model
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: not alive)
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: alive.append(weight() is not None))
        load("owner/model@step1")
    finally:
        gc.enable()
    assert alive == [False]


def with_a_vision_tower(kind):
    """The tower has as many blocks as the text side, and more weights."""
    vision = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    text = tiny.model("llama").config.to_dict()
    if kind == "llava":
        config = tf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=599)
    else:
        text |= {"model_type": "gemma3_text", "head_dim": 8, "sliding_window": 4}
        del text["rope_parameters"]
        config = tf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return tf.AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize("kind", ["llava", "gemma3"])
def test_the_text_side_of_a_vision_language_model_is_scored(kind, tmp_path):
    module = with_a_vision_tower(kind)
    module.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    for model in (tiny.wrap(module), load(tmp_path)[1]):
        assert scored(model) == (pytest.approx(own_log_probs(module), abs=1e-3), [])
        assert "language_model" in model.sites[0]
        assert scored(model, EDIT) == (pytest.approx(scored(model, EDIT, fast=False)[0], 1e-4), [])


@pytest.mark.parametrize("kept_by", ["tokenizer", "processor", "chat_template.json"])
def test_a_vision_language_models_chat_template_gets_the_text(kept_by, tmp_path):
    """Such a template reads a turn as a list of parts, and writes nothing for a string."""
    template = (
        "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %};{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    module = with_a_vision_tower("llava")
    words = tiny.tokenizer(chat_template=template if kept_by == "tokenizer" else None)
    if kept_by == "processor":
        words = object.__new__(tf.LlavaProcessor)
        words.tokenizer, words.chat_template = tiny.tokenizer(), template
    if kept_by.endswith(".json"):
        module.save_pretrained(tmp_path), words.save_pretrained(tmp_path)
        (tmp_path / kept_by).write_text(json.dumps({"chat_template": template}))
    model = load(tmp_path)[1] if kept_by.endswith(".json") else tiny.wrap(module, words)
    (shown,) = ItemScorer(model, ITEMS).shown(1)
    assert "".join(token["text"] for token in shown) == "user: Go;assistant: on"


def test_a_model_with_offloaded_blocks_is_scored_on_the_fast_path(tmp_path):
    module = tiny.model("llama")
    module.save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.rotary_emb"], "cpu")
    places |= dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm", "lm_head"], "disk")
    spread = tf.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "disk"
    )
    model, expected = tiny.wrap(spread), scored(tiny.wrap(module), EDIT)[0]
    assert scored(model, EDIT) == (pytest.approx(expected, abs=1e-3), [])
    with model.running():
        assert preflight(model, PROMPTS, (21, 22)).obstacle is None


def test_a_quantized_model_gets_the_tolerance_of_its_own_noise():
    """Its activations are scaled by the batch, so no two batch shapes agree."""
    with warnings.catch_warnings(action="ignore"):
        module = torch.ao.quantization.quantize_dynamic(tiny.model("llama", initializer_range=0.05))
    model = tiny.wrap(module)
    assert scored(model) == (pytest.approx(own_log_probs(module), abs=0.1), [])
    with model.running():
        checked = preflight(model, PROMPTS, (21, 22))
    assert 1e-3 < checked.no_op_error < tolerance_of(model, [(*p, 21, 22) for p in PROMPTS])


def test_autocast_and_tf32_widen_the_tolerance_and_randomness_does_not():
    model = tiny.wrap(tiny.model("llama"))
    assert tolerance_of(model, PROMPTS) == 1e-3
    with torch.autocast("cpu", torch.bfloat16), model.running():
        checked = preflight(model, PROMPTS, (21, 22))
        assert scored(model, EDIT)[1] == []
        assert (
            checked.obstacle is None and checked.no_op_error <= tolerance_of(model, PROMPTS) == 0.3
        )
    with model.blocks[2].mlp.register_forward_hook(lambda m, a, out: out + torch.randn_like(out)):
        assert tolerance_of(model, PROMPTS) == 1e-3
    before = torch.backends.mkldnn.matmul.fp32_precision
    try:
        torch.backends.mkldnn.matmul.fp32_precision = "tf32"
        assert tolerance_of(model, PROMPTS) == 0.05
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before


def test_experts_in_bfloat16_pass_the_idle_edit_check():
    shape = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"vocab_size": 600, "num_hidden_layers": 3, "intermediate_size": 48}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = tf.MixtralForCausalLM(tf.MixtralConfig(initializer_range=0.2, **shape))
    model = tiny.wrap(module.to(torch.bfloat16))
    with model.running():
        assert preflight(model, PROMPTS, (21, 22)).no_op_error <= tolerance_of(model, PROMPTS)


def adapted(**settings):
    config = peft.LoraConfig(
        target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM", **settings
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return peft.get_peft_model(tiny.model("llama"), config).eval()


@pytest.mark.parametrize("kind", ["lora", "alora", "hooked"])
def test_no_work_of_a_wrapper_is_dropped(kind):
    invocation = tiny.tokenizer()(" man")["input_ids"] if kind == "alora" else None
    wrapper = adapted(alora_invocation_tokens=invocation)
    if kind == "hooked":
        wrapper.register_forward_hook(lambda m, a, out: replace(out, logits=2 * out.logits))
    model, hooks = tiny.wrap(wrapper), tiny.hooks_on(wrapper)
    found, notes = scored(model)
    assert found == pytest.approx(own_log_probs(wrapper), abs=1e-3)
    assert (found == pytest.approx(own_log_probs(model.module), abs=0.01)) == (kind == "lora")
    ids = model.codec.prompt(ITEMS[0].prompt)
    with model.running():
        obstacle = preflight(model, PROMPTS, (21, 22)).obstacle
        states = states_at(model, [(ids, [len(ids) - 1])])
        own = wrapper(input_ids=torch.tensor([ids]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(states[1], own[2][:, -1], atol=1e-4, rtol=0)
    assert bool(notes) == bool(obstacle) == (kind != "lora")
    with pytest.raises(ZeroDivisionError):
        scored(model, {model.sites[0]: lambda h: 1 / 0})
    assert tiny.hooks_on(wrapper) == hooks


@pytest.mark.parametrize(
    "settings", [{"modules_to_save": ["lm_head"]}, {"layer_replication": [(0, 2), (1, 3)]}]
)
def test_an_adapter_with_a_head_or_blocks_of_its_own_is_applied_whole(settings):
    wrapper = adapted(**settings)
    with torch.no_grad():
        for name, parameter in wrapper.named_parameters():
            if "modules_to_save" in name:
                parameter.mul_(2)
    model = tiny.wrap(wrapper)
    assert scored(model) == (pytest.approx(own_log_probs(wrapper), abs=1e-3), [])
    with model.running():
        assert preflight(model, PROMPTS, (21, 22)).obstacle is None


def test_a_batch_is_never_wider_than_the_window():
    """GPT-Neo's mask is a table of that size. One row has a long past, and one many new tokens."""
    shape = {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "vocab_size": 600}
    kinds = [[["global", "local"], 1]]
    config = tf.GPTNeoConfig(max_position_embeddings=24, attention_types=kinds, **shape)
    model = tiny.wrap(tf.GPTNeoForCausalLM(config))
    items = [Choice(" the" * 20, ("the the the", "a a"), 0), Choice(" a" * 18, ("a",), 0)]
    fast, plain = (ItemScorer(model, items, fast=on).log_probs([None])[0] for on in (True, False))
    assert [*fast[0], *fast[1]] == pytest.approx([*plain[0], *plain[1]], abs=1e-4)


def test_a_hybrid_model_falls_back_with_a_note_in_words():
    shape = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    kinds = ["conv", "full_attention", "conv"]
    config = tf.Lfm2Config(vocab_size=600, num_hidden_layers=3, layer_types=kinds, **shape)
    module = tf.AutoModelForCausalLM.from_config(config).eval()
    model = tiny.wrap(module)
    found, (note,) = scored(model)
    with model.running():
        obstacle = preflight(model, PROMPTS, (21, 22)).obstacle
    assert found == pytest.approx(own_log_probs(module), abs=1e-3)
    assert "keep a state other than" in obstacle and obstacle in note


def test_running_out_of_memory_halves_the_batch(monkeypatch):
    monkeypatch.setattr("nnassay.lm._model.free_memory", lambda: None)
    module, limit = tiny.model("llama"), [10**6]
    items = [Choice(f"{number} is a", ("boat",), 0) for number in range(20, 60)]
    errors = cycle([torch.OutOfMemoryError("CUDA"), RuntimeError("MPS backend out of memory")])

    def allocate(_, args):
        if args[0].shape[:2].numel() > limit[0]:
            raise next(errors)

    def by_items(model):
        return ItemScorer(model, items).scores([EDIT])[0].others["log-prob"]

    def by_divergence(model):
        return ItemScorer(model, items).kl([EDIT])[0].tolist()

    def by_pairs(model):
        questions = [Question.of(model.codec, item.prompt, ["boat"]) for item in items]
        scorer = ItemScorer(model, questions, repeatable=True)
        scorer.screen([EDIT])
        return scorer.scores([EDIT])[0].others["log-prob"]

    module.model.layers[2].register_forward_pre_hook(allocate)
    log_probs, divergences = by_items(tiny.wrap(module)), by_divergence(tiny.wrap(module))
    limit[0] = 60
    for score, expected in {
        by_items: log_probs,
        by_pairs: log_probs,
        by_divergence: divergences,
    }.items():
        model = tiny.wrap(module)
        assert score(model) == pytest.approx(expected, abs=1e-3) and model.memory < 2**28


def test_a_sequence_that_never_fits_is_explained(monkeypatch):
    monkeypatch.setattr("nnassay.lm._model.free_memory", lambda: None)
    model = tiny.wrap(tiny.model("llama"))
    model.blocks[0].register_forward_pre_hook(lambda m, a: torch.empty(2**60, dtype=torch.int8))
    with pytest.raises(InputError, match="even one sequence at a time"):
        scored(model)


def test_the_count_of_waits_for_the_device_does_not_grow_with_the_rows(monkeypatch):
    def waits(count):
        model, seen = tiny.wrap(tiny.model("llama")), []
        items = [Choice(f"{number} is a", ("boat", "dog"), 0) for number in range(20, 20 + count)]
        questions = [Question.of(model.codec, item.prompt, ["boat"]) for item in items]
        with monkeypatch.context() as patch, model.running():
            for name in ("item", "tolist", "cpu", "__float__", "__int__", "__bool__"):
                real = getattr(torch.Tensor, name)
                patch.setattr(torch.Tensor, name, lambda t, real=real: seen.append(1) or real(t))
            pairs = ItemScorer(model, questions)
            pairs.scores([EDIT], whole_words=False), pairs.screen([EDIT])
            scorer = ItemScorer(model, items)
            scorer.scores([EDIT]), scorer.kl([EDIT]), scorer.states()
        return len(seen)

    assert waits(256) - waits(64) < 30


@pytest.mark.parametrize("kind", ["llama4_text", "phi3"])
def test_what_only_long_sequences_show_keeps_them_off_the_fast_path(kind):
    """In both, something changes past 32 tokens, which is beyond the preflight's probes."""
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_type": "longrope"}
    own = {
        "llama4_text": {"floor_scale": 32, "no_rope_layer_interval": 2, "head_dim": 8}
        | {"intermediate_size_mlp": 48, "num_local_experts": 2},
        "phi3": {"original_max_position_embeddings": 32, "rope_parameters": factors},
    }
    shape = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"vocab_size": 600, "num_hidden_layers": 3, "intermediate_size": 48}
    config = tf.AutoConfig.for_model(kind, pad_token_id=None, **shape, **own[kind])
    model = tiny.wrap(tf.AutoModelForCausalLM.from_config(config))
    assert not ItemScorer(model, [Choice(" the" * 10, ("boat",), 0)]).notes
    assert "plain passes" in ItemScorer(model, [Choice(" the" * 40, ("boat",), 0)]).notes[0]
