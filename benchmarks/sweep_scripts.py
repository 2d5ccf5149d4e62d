"""The layer sweep as a user would write it: with plain hooks, nnsight or TransformerLens.

    python benchmarks/sweep_scripts.py TOOL MODEL < sweeps.json

It imports nothing from nnassay, so that it runs in the peers' environment. Each script runs all
prompts in one batch with no padding and no gradients, compares token ids, and checks that a word
ends only where the word was right.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

Script = Callable[[int, int, list[tuple[Tensor, Tensor]]], list[Tensor]]
"""From a layer, a position and (prompts, vector) pairs to each pair's next tokens."""


def with_hooks(name: str) -> Script:
    """A careful hook loop, which applies the head at the last position alone."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name)

    def one(layer: int, position: int, ids: Tensor, vector: Tensor) -> Tensor:
        def patch(module: Any, args: Any, output: Any) -> None:
            (output[0] if isinstance(output, tuple) else output)[:, position] = vector

        with model.transformer.h[layer].register_forward_hook(patch):
            return model(ids, use_cache=False, logits_to_keep=1).logits[:, 0].argmax(dim=1)

    return lambda layer, position, pairs: [one(layer, position, *pair) for pair in pairs]


def with_nnsight(name: str) -> Script:
    """A trace for each layer and an invoke for each vector, as in its page on patching."""
    import nnsight

    model = nnsight.TransformersModel(name, dispatch=True, device="cpu")

    def script(layer: int, position: int, pairs: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
        with model.trace() as tracer:
            found = nnsight.save([])
            for ids, vector in pairs:
                with tracer.invoke(ids):
                    model.transformer.h[layer].output[:, position] = vector
                    found.append(model.output.logits[:, -1].argmax(dim=1))
        return found

    return script


def with_transformer_lens(name: str) -> Script:
    """A call of `run_with_hooks` for each condition, as in its `patching` module."""
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(name, device="cpu")

    def one(layer: int, position: int, ids: Tensor, vector: Tensor) -> Tensor:
        def patch(state: Tensor, hook: Any) -> Tensor:
            state[:, position] = vector
            return state

        logits = model.run_with_hooks(ids, fwd_hooks=[(f"blocks.{layer}.hook_out", patch)])
        return logits[:, -1].argmax(dim=1)

    return lambda layer, position, pairs: [one(layer, position, *pair) for pair in pairs]


SCRIPTS = {"hooks": with_hooks, "nnsight": with_nnsight, "transformer-lens": with_transformer_lens}


def timed(script: Script, tokenizer: Any, sweep: dict[str, Any]) -> dict[str, Any]:
    """Which replies were right, and the CPU seconds for their words and for the words' ends."""
    ids, answers = torch.tensor(sweep["prompts"]), torch.tensor(sweep["answers"])
    whole, position = torch.cat([ids, answers[:, None]], dim=1), ids.shape[1] - 1
    layers = torch.tensor(sweep["vectors"])
    script(0, position, [(ids[:2], layers[0, 0])])
    rows, words, ends = [], 0.0, 0.0
    for layer, vectors in enumerate(layers):
        start = time.process_time()
        right = [said == answers for said in script(layer, position, [(ids, v) for v in vectors])]
        middle = time.process_time()
        if spelled := [(row, v) for row, v in zip(right, vectors, strict=True) if row.any()]:
            after = script(layer, position, [(whole[row], v) for row, v in spelled])
            for (row, _), tokens in zip(spelled, after, strict=True):
                ended = [not tokenizer.decode(token)[:1].isalnum() for token in tokens.tolist()]
                row[row.clone()] = torch.tensor(ended)
        words, ends = words + middle - start, ends + time.process_time() - middle
        rows += [row.tolist() for row in right]
    return {"right": rows, "words": words, "ends": ends}


def main(tool: str, name: str) -> None:
    script, tokenizer = SCRIPTS[tool](name), transformers.AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        print(json.dumps([timed(script, tokenizer, sweep) for sweep in json.load(sys.stdin)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
