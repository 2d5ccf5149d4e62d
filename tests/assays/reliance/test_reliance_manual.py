"""The manual's Python blocks and the LoRA example run as they are written."""

import runpy
from pathlib import Path

import peft
import tiny
from test_docs import run_examples

import nnassay

EXAMPLE = Path(__file__).parents[3] / "examples/lora_overrides.py"


def test_the_manual():
    model = peft.get_peft_model(tiny.model("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))
    result = run_examples("reliance.md", peft_model=model, tokenizer=tiny.tokenizer())["result"]
    moved = {f.claim for f in result.findings if f.verdict == "supported" and "moved" in f.subject}
    assert moved == {"overrides", "interface-fails"}
    assert any("disagree on the head 'recall'" in note for note in result.notes)


def test_the_example_trains_an_adapter_that_the_assay_can_test(tmp_path):
    tiny.model("gpt2").save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    runpy.run_path(str(EXAMPLE))["main"](tmp_path, tmp_path / "base")
    tasks = [tmp_path / f"{name}.csv" for name in ("past", "capitals", "counting")]
    options = {"adapter": tmp_path / "adapter", "template": "{input} {output}", "max_test": 50}
    result = nnassay.reliance(tmp_path / "base", tasks, progress=False, **options)
    assert [each.verdict == "invalid" for each in result.findings] == [False] * 6
