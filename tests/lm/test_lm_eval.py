"""lm-evaluation-harness as the oracle for choices, on one local file."""

import json

import pytest

from nnassay.data import load_task
from nnassay.lm import ItemScorer, Prompting, source_of

pytestmark = [pytest.mark.peer, pytest.mark.download]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("name", "chat", "system", "start"),
    [
        ("openai-community/gpt2", False, None, ""),
        ("openai-community/gpt2", False, None, "<|endoftext|>"),
        (CHAT_MODEL, False, None, ""),
        (CHAT_MODEL, True, None, ""),
        (CHAT_MODEL, True, "Answer with a city.", ""),
    ],
)
def test_each_choice_has_the_log_probability_that_lm_eval_gives(
    name, chat, system, start, tmp_path
):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM

    pairs, path = load_task("capital").items[::25], tmp_path / "capitals.jsonl"
    rows = [
        {
            "prompt": f"Question: What is the capital of {pair.input}?\nAnswer:",
            "choices": [pairs[(i - i % 3 + k) % len(pairs)].outputs[0] for k in range(3)],
            "answer": i % 3,
        }
        for i, pair in enumerate(pairs)
    ]
    path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    model = source_of(name, "model", "cpu", None).load(2**29)
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        # lm_eval adds a start token only where the tokenizer does, and neither of these does.
        "doc_to_text": start + "{{prompt}}",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    }
    theirs = lm_eval.simple_evaluate(
        HFLM(model.module, tokenizer=model.codec.tokenizer, batch_size=8),
        tasks=[task],
        apply_chat_template=chat,
        system_instruction=system,
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
    )["samples"]["capitals"]
    by_prompt = {sample["doc"]["prompt"]: sample for sample in theirs}

    items = load_task(path).items
    prompting = Prompting(chat=chat, system=system, start_token=bool(start))
    scorer = ItemScorer(model, items, prompting)
    for item, found in zip(items, scorer.log_probs([None])[0], strict=True):
        expected = [log_prob for log_prob, _ in by_prompt[item.prompt]["filtered_resps"]]
        assert found == pytest.approx(expected, abs=1e-3)
    divided = ItemScorer(model, items, prompting, per_length=True)
    for own, metric in ((scorer, "acc"), (divided, "acc_norm")):
        assert own.scores([None])[0].values == [by_prompt[item.prompt][metric] for item in items]
    assert len(items) == len(rows) and not scorer.notes
