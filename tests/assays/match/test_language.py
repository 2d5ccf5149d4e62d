"""A sound language model passes every check, and a planted fault fails the checks that see it."""

import pytest
import tiny
import torch

import nnassay
from nnassay.assays.match import check_model

CHECKS = ["batch", "left-padding", "right-padding", "pad-token", "kv-cache", "causal", "sdpa"]


def failing(model, **options):
    result = check_model((model, tiny.tokenizer()), tokens=6, progress=False, **options)
    maths = [each for each in result.findings if each.claim == "same-maths"]
    assert all("the top token differs at" in each.reason for each in maths), result
    assert all(each.verdict != "refuted" for each in result.findings if each not in maths), result
    return {each.where["check"]: each.reason for each in maths if each.verdict != "supported"}


def ignoring(argument, kind="gpt2"):
    model = tiny.model(kind, num_hidden_layers=1)
    model.base_model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {argument: None}), with_kwargs=True
    )
    return model


@pytest.mark.parametrize(("kind", "dtype"), [("llama", torch.bfloat16), ("mamba", torch.float32)])
def test_a_sound_model_passes_and_comes_back_as_it_was(kind, dtype):
    model = tiny.model(kind, num_hidden_layers=1).to(dtype).train()
    attention = model.config._attn_implementation
    assert failing(model) == {}
    assert model.training and model.config._attn_implementation == attention


def test_a_model_that_ignores_its_mask_or_its_positions_fails_with_padding_on_the_left():
    found = failing(ignoring("attention_mask"))
    assert "does not hide the padding" in found["pad-token"]
    assert set(found) <= {"pad-token", "left-padding"}
    assert list(failing(ignoring("position_ids"))) == ["left-padding"]


def test_a_model_that_looks_ahead_fails_the_causal_check():
    model = tiny.model("gpt2", num_hidden_layers=1)
    model.transformer.h[0].mlp.register_forward_hook(lambda _, __, h: h + 1e-3 * h.mean(1, True))
    found = failing(model)
    assert "batch" not in found and "module transformer.h.0.mlp" in found["causal"]


def test_the_command_checks_a_merged_adapter(command, tmp_path):
    peft = pytest.importorskip("peft")
    model = tiny.model("llama", num_hidden_layers=1)
    model.save_pretrained(tmp_path / "base"), tiny.tokenizer().save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "lora")
    words = ["match", "--model", tmp_path / "base", "--adapter", tmp_path / "lora", "--tokens"]
    required = ["--require", "same-maths", "--require", "as-accurate"]
    assert command(*words, 6, "--dtype", "bfloat16", *required, "--out", tmp_path / "run")[0] == 0
    findings = nnassay.load(tmp_path / "run").findings
    explained = (tmp_path / "run/tables/checks.csv").read_text()
    assert all(f"\n{each.where['check']}," in explained for each in findings)
    assert [each.where["check"] for each in findings[::2]] == [*CHECKS, "merged-adapter"]
    assert "stored values that only one side has" in findings[-2].reason
    status, _, error = command(*words, 9000, "--out", tmp_path / "long")
    assert status == 2 and "Set tokens to" in error


@pytest.mark.download
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model_passes(name):
    findings = check_model(name, tokens=8, progress=False).findings
    assert [each.verdict for each in findings] == ["supported"] * 2 * len(CHECKS)
