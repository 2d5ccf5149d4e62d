"""The GPU tests, then the sweep, a whole experiment and `steer` on the GPU, with no network.

    python benchmarks/run.py gpu
    python benchmarks/run.py gpu --device cpu --tiny

The model has random float32 weights in the shape of Llama 3.2 1B, so its verdicts mean nothing.
The baselines are plain hooks on the same model, and must give the same scores. A GPU's times are
by the clock. CUDA_VISIBLE_DEVICES picks the GPU. With `--device cpu`, the tests run on a simulated
device, and those that need a real one are skipped.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import patching_scripts
import steer_peer
import steer_scripts
import sweep
import torch
import transformers
import whole_experiment
from patching import Subject
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from nnassay.data import bank_prose, load_task

TESTS = (
    "tests/test_devices.py",
    "tests/assays/gradients/test_faults.py::test_on_a_gpu",
    "tests/assays/graft/test_planted.py::test_a_gpu_gives_the_same_verdicts",
)
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_FULL = dict(zip(_SIZES, (2048, 8192, 16, 32), strict=True)) | {"num_key_value_heads": 8}
_TINY = dict(zip(_SIZES, (32, 64, 4, 4), strict=True)) | {"num_key_value_heads": 2}
_VOCABULARY, _START = 128_256, "<s>"


def comparisons(name: str, tiny: bool) -> Iterator[dict[str, Any]]:
    if name == "cuda" and not torch.cuda.is_available():
        raise SystemExit(
            f"torch {torch.__version__} finds no CUDA GPU. Use a machine that has one, with a CUDA "
            "build of torch. To try this command without one, add --device cpu --tiny."
        )
    if lacking := [
        each for each in ("pytest", "xdist", "hypothesis", "peft") if not find_spec(each)
    ]:
        raise SystemExit(f"The tests need {lacking[0]}. Run: pip install -e '.[dev]'")
    about = {"device": torch.cuda.get_device_name() if name == "cuda" else name}
    yield about | {"part": "tests"} | (counts := _tested(name))
    yield from (about | each for each in measured(_subject(torch.device(name), tiny)))
    if counts["failed"] or (counts["skipped"] and name == "cuda"):
        raise SystemExit("Some of the GPU tests failed or were skipped. Their output is above.")


def measured(subject: Subject) -> Iterator[dict[str, Any]]:
    model, tokenizer, path = subject
    hooks, name = patching_scripts.Hooks(model, path), patching_scripts.HOOKS
    patches = {name: partial(patching_scripts.done, hooks, tokenizer, model.device)}
    steers = {name: partial(steer_scripts.done, steer_scripts.Hook(*subject))}
    parts = {
        "sweep": sweep.against(patches, subject),
        "whole_experiment": whole_experiment.against(patches, subject),
        "steer": steer_peer.against(steers, subject, list(steer_peer.questions())),
    }
    for part, found in parts.items():
        for each in found:
            if model.device.type == "cuda":
                each["peak_gpu_gb_so_far"] = round(torch.cuda.max_memory_allocated() / 2**30, 2)
            yield {"part": part, "parameters": model.num_parameters()} | each


def _tested(device: str) -> dict[str, int]:
    """How many passed, failed and were skipped."""
    simulate = {"SIMULATE_DEVICE": "" if device == "cuda" else "1"}
    with tempfile.TemporaryDirectory() as home:
        report = Path(home, "tests.xml")
        status = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", f"--junitxml={report}", *TESTS],
            cwd=Path(__file__).parents[1],
            env=os.environ | simulate,
            stdout=sys.stderr,
        ).returncode
        if status not in (0, 1) or not report.exists():
            raise SystemExit("pytest could not run the GPU tests. Its output is above.")
        suite = ElementTree.parse(report).getroot()[0].attrib
    failed, skipped = int(suite["failures"]) + int(suite["errors"]), int(suite["skipped"])
    return {"passed": int(suite["tests"]) - failed - skipped, "failed": failed, "skipped": skipped}


def _subject(device: torch.device, tiny: bool) -> Subject:
    tokenizer = _tokenizer(0 if tiny else _VOCABULARY)
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.bos_token_id)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), tie_word_embeddings=True, **ends, **_TINY if tiny else _FULL
    )
    torch.manual_seed(0)
    with device:
        model = transformers.LlamaForCausalLM(config)
    return Subject(model.eval(), tokenizer, "model.layers")


def _tokenizer(size: int) -> Any:
    """Each word of the benchmarks is one token. Made-up words fill the vocabulary up to `size`."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    texts = [f" {each.input} -> {each.outputs[0]}" for each in load_task("morph").items]
    texts += [each.question for each in steer_peer.questions()] + bank_prose()[:16]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=[_START], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(texts, trainer)
    stored = json.loads(core.to_str())
    vocabulary = stored["model"]["vocab"]
    vocabulary |= {f"Ġword{i}": i for i in range(len(vocabulary), size)}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(stored)), bos_token=_START, eos_token=_START
    )
