"""The cost of checking a healthy language model, against a training step and against gradcheck.

A training step is one forward and one backward pass, with no optimizer, in the dtype checked.
gradcheck runs in its fast mode, on a float64 copy with dropout off, as it needs.
Times are CPU time. Set OMP_NUM_THREADS=1, or threads that wait count too.
"""

import copy
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

import nnassay

# A CPU without bfloat16 instructions is tens of times slower in it, so those batches are small.
DISTILGPT2 = (
    ("float32", (1, 16), torch.float32, None),
    ("float32", (1, 64), torch.float32, None),
    ("float32", (4, 64), torch.float32, None),
    ("bfloat16", (1, 16), torch.bfloat16, None),
    ("autocast", (1, 16), torch.float32, torch.bfloat16),
)


def comparisons() -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": 128, "n_embd": 64, "n_layer": 2, "n_head": 4}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    small = GPT2LMHeadModel(config).eval()
    for shape in ((4, 32), (8, 64), (8, 128)):
        ids = torch.randint(256, shape)
        ours, step, theirs = _medians(
            5, _check(small, ids), _step(small, ids), _gradcheck(small, ids)
        )
        case = {"model": "2-layer GPT-2", "tokens": ids.numel(), "precision": "float32"}
        yield case | _figures("gradcheck(fast_mode=True)", theirs, ours, step)
    for precision, shape, dtype, autocast in DISTILGPT2:
        ids = torch.randint(50_000, shape)
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=dtype).train()
        ours, step = _medians(1, _check(model, ids, autocast), _step(model, ids, autocast))
        case = {"model": "distilgpt2", "tokens": ids.numel(), "precision": precision}
        yield case | _figures("12 training steps", 12 * step, ours, step)


def _figures(baseline: str, theirs: float, ours: float, step: float) -> dict[str, Any]:
    return {
        "baseline": baseline,
        "baseline_seconds": round(theirs, 3),
        "seconds": round(ours, 3),
        "training_steps": round(ours / step, 1),
        "peak_gigabytes_so_far": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 1),
        "ratio": round(theirs / ours, 2),
    }


def _check(model: Any, ids: torch.Tensor, autocast: Any = None) -> Callable[[], Any]:
    return lambda: nnassay.assert_gradients(
        model, {"input_ids": ids, "labels": ids}, autocast=autocast
    )


def _step(model: Any, ids: torch.Tensor, autocast: Any = None) -> Callable[[], Any]:
    def step() -> None:
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = model(ids, labels=ids).loss
        loss.backward()
        model.zero_grad()

    return step


def _gradcheck(model: Any, ids: torch.Tensor) -> Callable[[], Any]:
    double = copy.deepcopy(model).double()
    names, weights = zip(*double.named_parameters(), strict=True)

    def loss(*values: torch.Tensor) -> torch.Tensor:
        # The model's own loss casts to float32, which gradcheck would take for a fault.
        logits = torch.func.functional_call(
            double, dict(zip(names, values, strict=True)), ids
        ).logits
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    return lambda: torch.autograd.gradcheck(loss, weights, fast_mode=True)


def _medians(rounds: int, *calls: Callable[[], Any]) -> list[float]:
    """Taken in turns, after one round to warm up, so that drift favours none."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, own in zip(calls, times, strict=True):
            start = time.process_time()
            call()
            own.append(time.process_time() - start)
    return [statistics.median(own[1:]) for own in times]
