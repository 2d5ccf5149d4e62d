"""Writes logs with the real lm-evaluation-harness and Inspect, on tiny models.

`python tests/eval_logs.py` renews the harness's logs that the other tests read.
"""

import json
import sys
import tarfile
import tempfile
from contextlib import chdir
from functools import partialmethod
from pathlib import Path
from unittest import mock

STORED = Path(__file__).parent / "assays/compare/harness-logs.tar.xz"

# The first document comes twice, as it does in some real tasks.
DOCS = [
    {"question": f"{n} and {n % 3}?", "options": ["no", "yes"], "label": n % 2, "passage": n // 4}
    for n in (0, *range(23))
]
_ANSWERS = {"function": "regex", "regex_pattern": "([a-z])", "fallback": "e"}
TASKS = {
    "pick_one": {
        "output_type": "multiple_choice",
        "doc_to_choice": "options",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "f1"}],
    },
    "cloze": {
        "output_type": "loglikelihood",
        "doc_to_target": " yes",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "e",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 1},
        "metric_list": [{"metric": "exact_match"}, {"metric": "bleu"}],
        "filter_list": [
            {"name": "strict", "filter": [{"function": "take_first"}]},
            {"name": "loose", "filter": [_ANSWERS, {"function": "take_first"}]},
        ],
    },
}


def harness(folder):
    """Makes `base` and `tuned` in the folder, and `short`, which is `tuned` with a limit."""
    import tiny
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.tasks import TaskManager

    # Its index of built-in tasks, and its bootstrap of F1 and BLEU, would take minutes.
    ours_only = partialmethod(TaskManager.__init__, include_defaults=False)
    with (
        chdir(folder),
        mock.patch.object(TaskManager, "__init__", ours_only),
        mock.patch("lm_eval.api.metrics.bootstrap_stderr", return_value=0.0),
    ):
        Path("docs.jsonl").write_text("\n".join(map(json.dumps, DOCS)))
        Path("tasks").mkdir()
        shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "docs.jsonl"}}}
        for name, own in TASKS.items():
            task = {"task": name, "test_split": "test", "doc_to_text": "question"} | shared | own
            Path(f"tasks/{name}.yaml").write_text(json.dumps(task))
        for out, seed, more in (("base", 0, ""), ("tuned", 1, ""), ("short", 1, "--limit 20")):
            tiny.model(seed=seed, initializer_range=1.0).save_pretrained(f"tiny-{seed}")
            tiny.tokenizer().save_pretrained(f"tiny-{seed}")
            words = (
                f"lm_eval --model hf --model_args pretrained=tiny-{seed} --device cpu "
                f"--batch_size 8 --include_path tasks --tasks {','.join(TASKS)} --log_samples "
                f"--output_path {out} {more}"
            )
            with mock.patch.object(sys, "argv", words.split()):
                cli_evaluate()


def inspect(folder, name, answers, *, scorer=None, task="sums", question="Question", **options):
    """The path of a log in which `answers[item][epoch]` is given. `yes` is right; None fails."""
    import inspect_ai
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ModelOutput
    from inspect_ai.scorer import match
    from inspect_ai.solver import solver

    @solver
    def recite():
        async def solve(state, generate):
            if (answer := answers[state.sample_id - 1][state.epoch - 1]) is None:
                raise RuntimeError("The model timed out.")
            state.output = ModelOutput.from_content("mockllm/model", answer)
            return state

        return solve

    samples = [
        Sample(f"{question} {n}", target="yes", metadata={"passage": n // 4})
        for n in range(len(answers))
    ]
    (log,) = inspect_ai.eval(
        inspect_ai.Task(samples, solver=recite(), scorer=scorer or match(), name=task),
        model="mockllm/model",
        epochs=len(answers[0]),
        log_dir=str(Path(folder, name)),
        display="none",
        **{"fail_on_error": False} | options,
    )
    return Path(log.location)


def _store():
    with tempfile.TemporaryDirectory() as folder, tarfile.open(STORED, "w:xz") as stored:
        harness(folder)
        for path in sorted(Path(folder).glob("*/*/*_2*.json*")):
            if path.suffix == ".json":  # It describes the machine too.
                held = json.loads(path.read_text().replace(f"{folder}/", ""))
                path.write_text(json.dumps(held | {"pretty_env_info": ""}, indent=2))
            stored.add(path, path.relative_to(folder))


if __name__ == "__main__":
    _store()
