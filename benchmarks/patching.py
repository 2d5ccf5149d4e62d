"""What the benchmarks that patch in vectors share: a model, words, and the check of scores."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import nnassay
from nnassay.data import Item, load_task

GPT2 = "openai-community/gpt2"
Pair = tuple[str, str]

_LARGEST_DIFFERENCE = 1e-2


class Subject(NamedTuple):
    """A model, its tokenizer, and the path of its list of blocks."""

    model: Any
    tokenizer: Any
    path: str

    @property
    def pair(self) -> tuple[Any, Any]:
        return self.model, self.tokenizer

    @property
    def blocks(self) -> list[str]:
        return [f"{self.path}.{i}" for i in range(self.model.config.num_hidden_layers)]


def loaded(name: str = GPT2, path: str = "transformer.h") -> Subject:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return Subject(model.eval(), AutoTokenizer.from_pretrained(name), path)


def past_tenses(tokenizer: Any) -> list[Pair]:
    """Verbs in a random order. Each form is one token, so that no baseline pays for padding."""
    verbs = [(each.input, *each.outputs) for each in load_task("morph").items]
    pairs = [each for each in verbs if len(tokenizer.encode(" " + " ".join(each))) == 2]
    return [pairs[i] for i in np.random.default_rng(0).permutation(len(pairs))]


def ids_of(tokenizer: Any, prompts: list[str]) -> list[list[int]]:
    """With the start token that nnassay gives a prompt."""
    return [[tokenizer.bos_token_id, *tokenizer.encode(prompt)] for prompt in prompts]


def for_scripts(tokenizer: Any, template: str, pairs: list[Pair]) -> dict[str, Any]:
    return {
        "prompts": ids_of(tokenizer, [template.format(input=x) for x, _ in pairs]),
        "answers": [tokenizer.encode(f" {y}")[0] for _, y in pairs],
    }


@torch.no_grad()
def mean_states(model: Any, blocks: list[str], ids: list[list[int]]) -> Tensor:
    """Task vectors: each block's mean output at the prompts' last token, as [layer, width]."""
    sites = [nnassay.Site(block, positions=-1) for block in blocks]
    with nnassay.capture(model, sites) as seen:
        model(torch.tensor(ids, device=model.device), use_cache=False, logits_to_keep=1)
    return torch.stack([seen[site].mean(dim=0) for site in sites])


def in_order(rows: pd.DataFrame, pairs: list[Pair], vector: str) -> pd.DataFrame:
    """The rows of these pairs, as a script has them: by the column `vector`, and then by pair."""
    places = {Item(x, (y,)).name: i for i, (x, y) in enumerate(pairs)}
    placed = rows.assign(place=rows["item"].map(places)).dropna(subset="place")
    return placed.sort_values([vector, "place"])


def difference(rows: pd.DataFrame, right: Any, log_probs: Any, name: str) -> float:
    """The largest between these rows' log-probabilities and a script's. All answers must agree."""
    ours = {metric: own["value"].to_numpy() for metric, own in rows.groupby("metric")}
    if differ := (ours["accuracy"] != np.ravel(right)).sum():
        raise SystemExit(f"nnassay and {name} disagree on {differ} answers.")
    largest = float(np.abs(ours["log-prob"] - np.ravel(log_probs)).max())
    if not largest <= _LARGEST_DIFFERENCE:
        raise SystemExit(f"A log-probability differs from that of {name} by {largest:.2g}.")
    return largest
