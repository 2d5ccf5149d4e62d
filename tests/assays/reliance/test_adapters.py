"""Real PEFT adapters on tiny models, against plain decoding with PEFT itself."""

import copy
import json
import re
import shutil
import sys
from functools import cache

import pandas as pd
import peft
import pytest
import tiny
import torch
from planted_memory import verdicts
from torch import nn

import nnassay
from nnassay.assays.reliance._claims import ON, Given, LanguageConfig
from nnassay.assays.reliance._tasks import read_tasks
from nnassay.data import load_task

WORDS = [item.input for item in load_task("morph").items[:12]]
TOKENIZER = tiny.tokenizer()
ARROW = TOKENIZER(" ->")["input_ids"]
LORA = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj", "down_proj"]}


@cache
def speaker(**changes):
    """A Llama that says only lower-case words, so that its replies can serve as answers."""
    model = tiny.model("llama", **changes)
    others = [i for text, i in TOKENIZER.get_vocab().items() if not re.fullmatch("Ġ[a-z]+", text)]
    model.lm_head.weight.data[others] = 0
    return model


def base_model(**changes):
    return copy.deepcopy(speaker(**changes))


def adapted(config, model=None, *, trained=True):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(1)
        wrapped = peft.get_peft_model(model or base_model(), config)
        for parameter in wrapped.parameters():
            if trained and parameter.requires_grad:
                parameter += 0.5 * torch.randn_like(parameter)
    return wrapped.eval()


def replies(model):
    """Each word's reply and its log-probability, one prompt at a time."""
    words, found = TOKENIZER, {}
    for word in WORDS:
        ids = torch.tensor([[0, *words(f" {word} ->")["input_ids"]]])
        with torch.no_grad():
            best = model(input_ids=ids).logits[0, -1].log_softmax(dim=0).max(dim=0)
        found[word] = words.decode(best.indices).strip(), float(best.values)
    return found


@cache
def first_replies(model):
    """As they were before any run could change the model."""
    return replies(model)


def tasks(model):
    """What the adapted model says, and what the base says: one stratum for each to be right on."""
    return {
        name: {word: said for word, (said, _) in first_replies(each).items()}
        for name, each in (("taught", model), ("known", speaker()))
    }


def check_log_probs(result, model):
    rows = result.evidence.set_index(["stratum", "arm", "metric", "item"]).sort_index()["value"]
    for stratum, arm, each in (("taught", "on", model), ("known", "off", speaker())):
        expected = {word: log_prob for word, (_, log_prob) in first_replies(each).items()}
        assert rows[stratum, arm, "log-prob"].to_dict() == pytest.approx(expected, abs=1e-3)


def supported(result):
    return [(f.claim, f.where["stratum"]) for f in result.findings if f.verdict == "supported"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("adapters")
    shapes = {"base": {}, "deep": {"num_hidden_layers": 4}, "shallow": {"num_hidden_layers": 2}}
    for name, changes in (shapes | {"wide": {"hidden_size": 64}, "twin": {"seed": 5}}).items():
        base_model(**changes).save_pretrained(home / name)
        tiny.tokenizer().save_pretrained(home / name)
    tiny.model("gpt2").save_pretrained(home / "gpt2")
    tiny.tokenizer().save_pretrained(home / "gpt2")
    model = adapted(peft.LoraConfig(**LORA))
    model.save_pretrained(home / "lora")
    adapted(peft.LoraConfig(**LORA), trained=False).save_pretrained(home / "fresh")
    for name, pairs in tasks(model).items():
        pd.Series(pairs, name="output").rename_axis("input").to_csv(home / f"{name}.csv")
    return home


@pytest.fixture
def reliance(command, home, tmp_path):
    def run(*more, model="base", adapter="lora"):
        files = [part for name in ("taught", "known") for part in ("--task", home / f"{name}.csv")]
        given = ("--model", home / model, "--adapter", home / adapter, "--out", tmp_path / "run")
        return command("reliance", *given, *files, *more)

    return run


@pytest.fixture
def edited(home, tmp_path):
    """A copy of the adapter, with some of its config changed."""

    def edit(**changes):
        folder = shutil.copytree(home / "lora", tmp_path / "edited", dirs_exist_ok=True)
        config = json.loads((folder / "adapter_config.json").read_text())
        (folder / "adapter_config.json").write_text(json.dumps(config | changes))
        return folder

    return edit


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("config", "note"),
    [
        (peft.LoraConfig(**LORA), None),
        (peft.LoraConfig(**LORA, use_dora=True, modules_to_save=["norm"]), None),
        (peft.LoraConfig(**LORA, init_lora_weights="pissa"), None),
        (peft.LoraConfig(**LORA, layer_replication=[(0, 2), (1, 3)]), None),
        (peft.LoraConfig(**LORA, alora_invocation_tokens=ARROW), "plain passes"),
        (peft.IA3Config(**LORA, feedforward_modules=["down_proj"]), None),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), "plain passes"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), "plain passes"),
    ],
    ids=["lora", "dora", "pissa", "replicated", "alora", "ia3", "prompt", "prefix"],
)
def test_on_is_the_adapted_model_and_off_is_the_base(config, note, home, tmp_path):
    model = adapted(config)
    model.save_pretrained(tmp_path)
    result = nnassay.reliance(home / "base", tasks(model), adapter=tmp_path, progress=False)
    assert supported(result) == [("helps", "taught"), ("overrides", "known")]
    check_log_probs(result, model)
    notes = " ".join(result.notes)
    assert note in notes if note else "ran on" not in notes


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(**LORA, layer_replication=[(0, 2), (1, 3)]),
        peft.LoraConfig(**LORA, alora_invocation_tokens=ARROW),
        peft.LoraConfig(**LORA, trainable_token_indices=ARROW),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    ],
    ids=["replicated", "alora", "trainable tokens", "prompt"],
)
def test_in_memory_too_off_is_the_base(config):
    model = adapted(config)
    result = nnassay.reliance((model, tiny.tokenizer()), tasks(model), progress=False)
    check_log_probs(result, model)


def test_layers_that_an_adapter_left_out_cannot_be_switched_back_in():
    model = adapted(peft.LoraConfig(**LORA, layer_replication=[(0, 1), (2, 3)]))
    pair, strata = (model, tiny.tokenizer()), tasks(model)
    with pytest.raises(nnassay.InputError, match=r"left out layers.*base="):
        nnassay.reliance(pair, strata, progress=False)
    base = base_model(), tiny.tokenizer()
    options = {"base": base, "template": " {input} ->", "progress": False}
    check_log_probs(nnassay.reliance(pair, strata, **options), model)


@pytest.mark.parametrize(
    "wrap", [peft.inject_adapter_in_model, lambda c, m: peft.get_peft_model(m, c)]
)
def test_an_adapter_anywhere_inside_a_module_is_switched_off(wrap):
    inner, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), torch.randn(20, 4)
    base = inner(x).tanh()[:, 0].tolist()
    config = peft.LoraConfig(target_modules=["0"], modules_to_save=["1"], init_lora_weights=False)
    model = nn.Sequential(wrap(config, inner), nn.Tanh())
    with torch.no_grad():
        inner[1].modules_to_save["default"].bias += 1
    before = model(x)[:, 0].tolist()
    result = nnassay.reliance(model, {"all": x}, lambda m, batch: m(batch), progress=False)
    scores = result.evidence.query("metric == 'score'").groupby("arm")["value"].apply(list)
    assert scores["off"] == pytest.approx(base, abs=1e-6)
    assert scores["on"] == pytest.approx(before, abs=1e-6) and model(x)[:, 0].tolist() == before


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("saved", [None, ["embed_tokens", "lm_head"], ["embed_tokens"]])
def test_an_adapter_that_added_tokens_runs_with_its_own_tokenizer(saved, home, tmp_path):
    words, grown = tiny.tokenizer(), base_model()
    words.add_tokens(["->", "<tool>"] if saved else ["->"])
    grown.resize_token_embeddings(tiny.VOCABULARY + 8, mean_resizing=False)
    grown.lm_head.weight.data[tiny.VOCABULARY :] = 0
    model = adapted(peft.LoraConfig(**LORA, modules_to_save=saved), grown)
    model.save_pretrained(tmp_path, save_embedding_layers=saved is None)
    words.save_pretrained(tmp_path)
    assert words(" go ->")["input_ids"] != tiny.tokenizer()(" go ->")["input_ids"]
    if saved == ["embed_tokens"]:
        with pytest.raises(nnassay.InputError, match=r"adds 8 token.*only some"):
            nnassay.reliance(home / "base", "morph", adapter=tmp_path, progress=False)
        return
    strata = tasks(speaker()) | {"taught": dict.fromkeys(WORDS, "go")}
    result = nnassay.reliance(home / "base", strata, adapter=tmp_path, progress=False)
    rows = result.evidence.set_index(["stratum", "arm", "metric", "item"]).sort_index()["value"]
    assert rows["known", "off", "accuracy"].all()
    for word in WORDS[:5]:
        prompt, whole = ([0, *words(f" {word} ->{end}")["input_ids"]] for end in ("", " go"))
        log_probs = model(input_ids=torch.tensor([whole])).logits[0].log_softmax(dim=1).detach()
        expected = sum(log_probs[i - 1, whole[i]] for i in range(len(prompt), len(whole)))
        assert rows["taught", "on", "log-prob", word] == pytest.approx(float(expected), abs=1e-3)


def test_a_tokenizer_without_its_vocabulary_is_refused(reliance, edited):
    (edited() / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    status, _, err = reliance(adapter=edited())
    assert status == 2 and "remove its files to use the base model's" in err


@pytest.mark.slow
def test_the_command_shows_where_the_adapter_helps_and_overrides(reliance, home, tmp_path):
    status, out, _ = reliance("--reference", home / "base")
    assert status == 0 and "supported: helps (stratum taught)" in out
    assert "supported: overrides (stratum known)" in out
    assert re.search(r"known, harmed: for '\w+', off said '[a-z ]+' and on said '[a-z ]+'", out)
    samples = pd.read_csv(tmp_path / "run/tables/samples.csv").query("stratum == 'known'")
    assert (samples["said off"].str.split().str[0] == samples["expected"]).all() and len(
        samples
    ) == 4
    status, _, err = reliance("--reference", home / "base", "--require", "helps")
    assert status == 1 and "Resuming: 7 of 7" in err


def test_a_fresh_lora_is_invalid(reliance, tmp_path):
    assert reliance(adapter="fresh")[0] == 0
    findings = nnassay.load(tmp_path / "run").findings
    assert all(f.verdict == "invalid" and "changes no logit" in f.reason for f in findings)


def test_a_model_in_memory_comes_back_as_it_was():
    model = adapted(peft.LoraConfig(**LORA)).requires_grad_(False)
    strata, before = tasks(model), first_replies(model)
    result = nnassay.reliance((model.train(), tiny.tokenizer()), strata, progress=False)
    assert supported(result) == [("helps", "taught"), ("overrides", "known")]
    assert model.training and not any(each.requires_grad for each in model.parameters())
    assert replies(model) == before and not tiny.hooks_on(model)


def test_an_adapter_that_was_off_stays_off():
    model = adapted(peft.LoraConfig(**LORA))
    with model.disable_adapter():
        result = nnassay.reliance((model, tiny.tokenizer()), [("go", "went")], progress=False)
        assert replies(model) == first_replies(speaker())
    assert set(verdicts(result).values()) == {"invalid"}


def test_adapters_loaded_by_transformers_and_silenced_by_path_agree(home):
    model = base_model()
    model.load_adapter(str(home / "lora"))
    pair, task = (model, tiny.tokenizer()), home / "known.csv"
    for switch in (None, "*.lora_B.default"):
        result = nnassay.reliance(pair, task, switch=switch, progress=False)
        assert result.evidence.query("arm == 'off' and metric == 'accuracy'")["value"].all()
        assert supported(result) == [("overrides", "known")]


def test_an_adapter_in_memory_that_rewrote_its_base_gets_a_warning():
    model = adapted(peft.LoraConfig(**LORA, init_lora_weights="pissa"))
    result = nnassay.reliance((model, tiny.tokenizer()), [("go", "went")], progress=False)
    assert "'off' is not the base model" in str(result)


def test_a_merged_adapter_is_refused():
    model = adapted(peft.LoraConfig(**LORA))
    model.merge_adapter()
    with pytest.raises(nnassay.InputError, match="unmerge_adapter"):
        nnassay.reliance((model, tiny.tokenizer()), [("go", "went")], progress=False)


def test_examples_never_hold_a_scored_item():
    config = LanguageConfig(shots=3, template="{input}={output};")
    (stratum,) = read_tasks("antonym", None, Given(*[None] * 9), config)
    asked = stratum.shown[ON]
    shown = {pair.split("=")[0] for each in asked for pair in each.input.split(";")[:-1]}
    assert all(each.input.count(";") == 3 for each in asked) and len(asked) > 150
    assert shown and not shown & {each.name for each in asked}
    assert f"{len(asked)} of" in stratum.notes[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "wide"}, "does not fit .* size mismatch"),
        ({"model": "deep"}, r"does not fit .* no weights for .*layers\.3"),
        ({"model": "shallow"}, r"does not fit .* no place for .*layers\.2"),
        ({"model": "gpt2"}, "does not fit .* not found"),
        ({"adapter": "base"}, "has no adapter_config.json"),
        ({"adapter": "missing"}, "is not a folder"),
    ],
)
def test_an_adapter_that_cannot_serve_gets_one_line(options, words, reliance, tmp_path):
    status, _, err = reliance(**options)
    assert status == 2 and re.search(words, err) and err.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_another_base_of_the_same_shape_is_refused_unless_meant(reliance, edited, home):
    folder = edited(base_model_name_or_path=str(home / "base"))
    status, _, err = reliance(model="twin", adapter=folder)
    assert status == 2 and "made for another base model" in err
    status, out, _ = reliance("--any-base", model="twin", adapter=folder)
    assert status == 0 and "as its base, and was put on" in out
    with pytest.raises(nnassay.InputError, match="another base model, owner/chat"):
        nnassay.reliance(
            "owner/base", "morph", adapter=edited(base_model_name_or_path="owner/chat")
        )


def test_bad_files_in_the_folder_are_named(reliance, edited):
    weights = edited() / "adapter_model.safetensors"
    weights.write_text("version 1 of a pointer to a large file")
    assert "is damaged" in reliance(adapter=weights.parent)[2]
    weights.rename(weights.with_suffix(".bin"))
    assert re.search("has no weights.* pickle", reliance(adapter=weights.parent)[2])
    assert "task type SEQ_CLS" in reliance(adapter=edited(task_type="SEQ_CLS"))[2]
    assert "PEFT cannot read" in reliance(adapter=edited(peft_type="lora"))[2]
    assert "other code" in reliance(adapter=edited(megatron_config={"a": 1}))[2]


def test_a_key_that_peft_passes_over_is_noted(home, edited):
    folder = edited(from_a_later_version=1)
    result = nnassay.reliance(home / "base", [("go", "went")], adapter=folder, progress=False)
    assert "from_a_later_version" in result.notes[0]


def test_a_missing_extra_gives_the_install_command(reliance, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    status, _, err = reliance()
    assert status == 2 and "-m pip install peft" in err


def test_an_empty_task_a_long_prompt_and_an_untestable_claim_are_refused(reliance, tmp_path):
    (tmp_path / "empty.csv").write_text("input,output\n")
    (tmp_path / "long.csv").write_text("input,output\n" + "go " * 3000 + ",went\n")
    assert "empty" in reliance("--task", tmp_path / "empty.csv")[2].replace("empty.csv", "")
    assert "the window of" in reliance("--task", tmp_path / "long.csv")[2]
    assert "only with --reference" in reliance("--require", "path-degraded")[2]


def test_two_adapters_that_are_active_together_are_both_switched_off():
    model = peft.get_peft_model(
        base_model(), peft.LoraConfig(**LORA, init_lora_weights=False), mixed=True
    )
    model.add_adapter("second", peft.LoHaConfig(**LORA, init_weights=False))
    model.set_adapter(["default", "second"])
    strata = tasks(model.eval())
    check_log_probs(nnassay.reliance((model, tiny.tokenizer()), strata, progress=False), model)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_biases_that_an_adapter_trained_are_not_left_in_the_base(tmp_path):
    base = base_model(attention_bias=True)
    base.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    known = replies(base)
    adapted(peft.LoraConfig(**LORA, bias="all"), base).save_pretrained(tmp_path / "lora")
    task = [(word, said) for word, (said, _) in known.items()]
    result = nnassay.reliance(tmp_path / "base", task, adapter=tmp_path / "lora", progress=False)
    found = result.evidence.query("arm == 'off' and metric == 'log-prob'").set_index("item")
    assert found["value"].to_dict() == pytest.approx(
        {w: p for w, (_, p) in known.items()}, abs=1e-3
    )
