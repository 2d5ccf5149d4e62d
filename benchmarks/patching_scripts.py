"""Patching a vector into a block, as a user would with plain hooks, nnsight or TransformerLens.

    python benchmarks/patching_scripts.py TOOL < work.json

It imports nothing from nnassay, so that it runs in a peer's environment. Each script runs all
prompts in one batch with no padding and no gradients, compares token ids, and checks that a word
ends only where the word was right.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import transformers
from torch import Tensor

HOOKS = "a hook loop"


class Patch(NamedTuple):
    """Prompts, and what replaces their states at one position."""

    ids: Tensor
    change: Callable[[Tensor], Tensor]


class Script(Protocol):
    def logits(self, layer: int, position: int, patches: list[Patch]) -> list[Tensor]:
        """Each patch's logits at the last position."""


class Hooks:
    """A pass for each patch, with the head at the last position alone."""

    def __init__(self, model: Any, blocks: str = "transformer.h") -> None:
        self.model, self.blocks = model, model.get_submodule(blocks)

    def logits(self, layer: int, position: int, patches: list[Patch]) -> list[Tensor]:
        def one(ids: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
            def patch(module: Any, args: Any, output: Any) -> None:
                state = output[0] if isinstance(output, tuple) else output
                state[:, position] = change(state[:, position])

            with self.blocks[layer].register_forward_hook(patch):
                return self.model(ids, use_cache=False, logits_to_keep=1).logits[:, 0]

        return [one(*each) for each in patches]

    def mean_states(self, ids: Tensor) -> Tensor:
        """[layer, width], at the last position."""
        found = []

        def keep(module: Any, args: Any, output: Any) -> None:
            found.append((output[0] if isinstance(output, tuple) else output)[:, -1].mean(dim=0))

        handles = [block.register_forward_hook(keep) for block in self.blocks]
        self.model(ids, use_cache=False, logits_to_keep=1)
        for handle in handles:
            handle.remove()
        return torch.stack(found)


class Nnsight:
    """A trace for each layer and an invoke for each patch, as in its page on patching.

    Unlike that page, it keeps no cache and applies the head at the last position alone.
    """

    def __init__(self, name: str) -> None:
        import nnsight

        self.model = nnsight.TransformersModel(name, dispatch=True, device="cpu")
        self.save = nnsight.save

    def logits(self, layer: int, position: int, patches: list[Patch]) -> list[Tensor]:
        with self.model.trace(use_cache=False, logits_to_keep=1) as tracer:
            found = self.save([])
            for ids, change in patches:
                with tracer.invoke(ids):
                    state = self.model.transformer.h[layer].output
                    state[:, position] = change(state[:, position])
                    found.append(self.model.output.logits)
        assert all(each.shape[1] == 1 for each in found)
        return [each[:, 0] for each in found]

    def mean_states(self, ids: Tensor) -> Tensor:
        with self.model.trace(ids, use_cache=False, logits_to_keep=1):
            found = self.save([])
            for block in self.model.transformer.h:
                found.append(block.output[:, -1].mean(dim=0))
        return torch.stack(found)


class TransformerLens:
    """A call of `run_with_hooks` for each patch, as in its `patching` module.

    Unlike that module, it applies the head at the last position alone.
    """

    def __init__(self, name: str) -> None:
        from transformer_lens.model_bridge import TransformerBridge

        self.model = TransformerBridge.boot_transformers(name, device="cpu")

    def logits(self, layer: int, position: int, patches: list[Patch]) -> list[Tensor]:
        def one(ids: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
            def patch(state: Tensor, hook: Any) -> Tensor:
                state[:, position] = change(state[:, position])
                return state

            hooks = [(f"blocks.{layer}.hook_out", patch)]
            logits = self.model.run_with_hooks(ids, fwd_hooks=hooks, logits_to_keep=1)
            assert logits.shape[1] == 1
            return logits[:, 0]

        return [one(*each) for each in patches]


def now(device: torch.device) -> float:
    """CPU seconds or, for an accelerator, the time by the clock when its queue is empty."""
    if device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize(device)
    return time.perf_counter()


def scored(script: Script, tokenizer: Any, work: dict[str, Any], device: torch.device) -> Any:
    """Which replies were right under each vector, and the answers' log-probabilities.

    `words` are the seconds for the replies, and `ends` those for seeing that right words end.
    """
    ids, answers, vectors = (
        torch.tensor(work[name], device=device) for name in ("prompts", "answers", "vectors")
    )
    whole, position = torch.cat([ids, answers[:, None]], dim=1), ids.shape[1] - 1
    changes = [v.add if work["adds"] else v.expand_as for v in vectors]
    start = now(device)
    logits = script.logits(work["layer"], position, [Patch(ids, each) for each in changes])
    right = [each.argmax(dim=1) == answers for each in logits]
    middle = now(device)
    if spelled := [(row, each) for row, each in zip(right, changes, strict=True) if row.any()]:
        after = script.logits(work["layer"], position, [Patch(whole[r], c) for r, c in spelled])
        for (row, _), own in zip(spelled, after, strict=True):
            ended = [not tokenizer.decode(t)[:1].isalnum() for t in own.argmax(dim=1).tolist()]
            row[row.clone()] = torch.tensor(ended, device=device)
    seconds = {"words": middle - start, "ends": now(device) - middle}
    log_probs = [each.float().log_softmax(1).gather(1, answers[:, None])[:, 0] for each in logits]
    found = {"right": right, "log_probs": log_probs}
    return seconds | {name: torch.stack(each).tolist() for name, each in found.items()}


@torch.no_grad()
def done(script: Any, tokenizer: Any, device: torch.device, given: dict[str, Any]) -> Any:
    """The results of `given["patches"]`, and the mean states of `given["fit"]` if there is one."""
    first = given["patches"][0]
    few = {name: first[name][:2] for name in ("prompts", "answers", "vectors")}
    scored(script, tokenizer, first | few, device)
    found: dict[str, Any] = {}
    if "fit" in given:
        start = now(device)
        vectors = script.mean_states(torch.tensor(given["fit"], device=device))
        found = {"fit": now(device) - start, "vectors": vectors.tolist()}
    return found | {"patches": [scored(script, tokenizer, e, device) for e in given["patches"]]}


def main(tool: str) -> None:
    given = json.load(sys.stdin)
    name = given["model"]
    if tool == HOOKS:
        script: Script = Hooks(transformers.AutoModelForCausalLM.from_pretrained(name))
    else:
        script = {"nnsight": Nnsight, "transformer-lens": TransformerLens}[tool](name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    print(json.dumps(done(script, tokenizer, torch.device("cpu"), given)))


if __name__ == "__main__":
    main(*sys.argv[1:])
