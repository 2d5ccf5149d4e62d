"""The passes of a steering run, as a user would write them with steering-vectors or a plain hook.

    python benchmarks/steer_scripts.py < work.json

It imports nothing from nnassay, so that it runs in the peer's environment. The package fits and
applies a vector, and leaves scoring to its user. This script runs two answers that differ only in
their last token in one sequence, applies the head only where it is needed, and tries several
sizes of batch, sorted by length, to report the quickest.
"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from patching_scripts import now
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_BATCH_SIZES = (8, 32, 256)


class Package:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        import steering_vectors

        self.model, self.tokenizer, self.package = model, tokenizer, steering_vectors

    def applied(self, layer: int, vector: Tensor, mask: Tensor) -> Any:
        own = self.package.SteeringVector({layer: vector})
        return own.apply(self.model, min_token_index=None, token_indices=mask)

    def fit(self, pairs: list[list[str]], layers: list[int]) -> None:
        """One pass serves the true labels and every draw of shuffled ones."""
        self.package.extract_activations(
            self.model, self.tokenizer, [*map(tuple, pairs)], layers, batch_size=len(pairs)
        )


class Hook:
    def __init__(self, model: Any, tokenizer: Any, blocks: str) -> None:
        self.model, self.tokenizer, self.blocks = model, tokenizer, model.get_submodule(blocks)

    @contextmanager
    def applied(self, layer: int, vector: Tensor, mask: Tensor) -> Iterator[None]:
        def add(module: Any, args: Any, output: Any) -> None:
            (output[0] if isinstance(output, tuple) else output).add_(mask[..., None] * vector)

        with self.blocks[layer].register_forward_hook(add):
            yield

    def fit(self, pairs: list[list[str]], layers: list[int]) -> None:
        rows = [torch.tensor(self.tokenizer.encode(text)) for pair in pairs for text in pair]
        ids = pad_sequence(rows, batch_first=True).to(self.model.device)
        self.model.base_model(ids, use_cache=False, output_hidden_states=True)


class Row(NamedTuple):
    """A sequence, its first position that is edited, and its first that is scored."""

    ids: tuple[int, ...]
    edited: int
    scored: int


def log_probs(tool: Any, steering: Any, rows: list[Row], size: int) -> Iterator[tuple[Row, Tensor]]:
    """Each row's, as [scored position, vocabulary]."""
    model, rows = tool.model, sorted(rows, key=lambda row: len(row.ids))
    for start in range(0, len(rows), size):
        batch = rows[start : start + size]
        ids = pad_sequence([torch.tensor(row.ids) for row in batch], batch_first=True)
        bounds = torch.tensor([(r.edited, r.scored, len(r.ids)) for r in batch]).to(model.device)
        edited, scored, end = bounds.T[..., None]
        at = torch.arange(ids.shape[1], device=model.device)
        with tool.applied(*steering, at >= edited) if steering else nullcontext():
            states = model.base_model(ids.to(model.device), use_cache=False).last_hidden_state
        found = model.lm_head(states[(at >= scored) & (at < end)]).log_softmax(dim=1)
        yield from zip(batch, found.split([len(r.ids) - r.scored for r in batch]), strict=True)


def log_odds(tool: Any, steering: Any, items: list[Any], size: int) -> list[float]:
    """Of each item's first answer against its second."""
    sides = [
        (Row((*item["prompt"], *answer[:-1]), item["edited"], len(item["prompt"]) - 1), answer)
        for item in items
        for answer in item["answers"]
    ]
    found = dict(log_probs(tool, steering, list({row for row, _ in sides}), size))
    sums = torch.stack([found[row][range(len(ids)), ids].sum() for row, ids in sides])
    return (sums[::2] - sums[1::2]).tolist()


def harm(tool: Any, steering: Any, plain: dict[Row, Tensor], size: int) -> list[float]:
    """The KL divergence from the untouched model's `plain`, for each edited token of each text."""
    found = dict(log_probs(tool, steering, list(plain), size))
    each = [(own.exp() * (own - found[row])).sum(dim=1).mean() for row, own in plain.items()]
    return torch.stack(each).tolist()


@torch.no_grad()
def done(tool: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Each vector's scores, and the seconds for one pair to fit, one item and one neutral text.

    The vectors take the batch sizes in turn, so there must be as many of them.
    """
    device = tool.model.device

    def timed(work: Callable[[], Any], count: int) -> tuple[Any, float]:
        start = now(device)
        return work(), (now(device) - start) / count

    texts = [Row(tuple(ids[:-1]), 1, 1) for ids in given["texts"]]
    plain = dict(log_probs(tool, None, texts, len(texts)))
    found: dict[str, Any] = {"log_odds": [], "harm": []}
    seconds: dict[str, list[float]] = {"log_odds": [], "harm": []}
    for (layer, vector), size in zip(given["steerings"], _BATCH_SIZES, strict=True):
        steering = layer, torch.tensor(vector, device=device)
        for measure, on in ((log_odds, given["items"]), (harm, plain)):
            scores, each = timed(partial(measure, tool, steering, on, size), len(on))
            found[measure.__name__].append(scores)
            seconds[measure.__name__].append(each)
    _, fit = timed(partial(tool.fit, given["pairs"], given["layers"]), len(given["pairs"]))
    return found | {"seconds": {"fit": fit} | {name: min(own) for name, own in seconds.items()}}


def main() -> None:
    given = json.load(sys.stdin)
    model = transformers.AutoModelForCausalLM.from_pretrained(given["model"], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given["model"])
    print(json.dumps(done(Package(model.eval(), tokenizer), given)))


if __name__ == "__main__":
    main()
