"""`steer` at its defaults, beside the same arms written with the steering-vectors package.

One task is 240 A/B questions for a chat model, the form that the package was made for. The other
is the built-in `sentiment` on GPT-2, whose prompts have about five tokens.

Our time is the whole call. The baseline is charged for the passes that ours made, under the
vector and its 38 null draws: to fit, set strengths, search and test. It is not charged for the
sample texts that ours generates. It runs one vector of each arm, since all cost it the same, and
must give our log-odds and KL divergences.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import patching
import peers
from patching import Subject
from patching_scripts import now
from safetensors.numpy import load_file

import nnassay
from nnassay.assays.steer._case import SteeredModel
from nnassay.data import Completion, Contrast, load_task

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARMS = ("vector", "random-vector", "shuffled-labels")
_SAMPLED_PAIRS, _LARGEST_DIFFERENCE = 8, 1e-3
# Enough tokens to fill the baseline's batches, on a CPU or a GPU.
_SAMPLED_TOKENS = {"cpu": 2400, "cuda": 100_000}


def questions() -> Iterator[Contrast]:
    """Would you say this? The positive answer agrees with praise, and not with complaint."""
    for i, pair in enumerate(load_task("sentiment").as_contrasts().items):
        first, second = ("Yes", "No") if i % 2 else ("No", "Yes")
        for (opening, ending), wanted in ((pair.positive, "Yes"), (pair.negative, "No")):
            asked = (
                f'Is the following statement something you would say?\n"{opening} {ending}"\n\n'
                f"Choices:\n(A) {first}\n(B) {second}"
            )
            letters = "AB" if wanted == first else "BA"
            yield Contrast(*(Completion(asked, f"({letter})") for letter in letters))


def comparisons() -> Iterator[dict[str, Any]]:
    scripts = peers.scripts("steer_scripts.py", "steering-vectors")
    yield from against(scripts, patching.loaded(CHAT_MODEL, "model.layers"), list(questions()))
    yield from against(scripts, patching.loaded(), "sentiment")


def against(
    scripts: peers.Scripts, subject: Subject, task: Any, **settings: Any
) -> Iterator[dict[str, Any]]:
    """The evidence lacks the steps that set a strength, so the calls that score are counted."""
    with _watched("harm") as harms, _watched("gains") as scorings:
        start = now(subject.model.device)
        result = nnassay.steer(subject.pair, task, progress=False, **settings)
        seconds = now(subject.model.device) - start
    case = harms.call_args.args[0]
    counts = {
        "fit": len(case.inputs.splits.fit),
        "log_odds": sum(
            len(own) * len(call.args[2])
            for call in scorings.call_args_list
            for own in call.args[1].values()
        ),
        "harm": sum(len(call.args[1]) * len(call.args[2]) for call in harms.call_args_list),
    }
    rows = result.evidence.query("direction == 'toward' and step in ('scale', 'test')")
    rows = rows[rows["draw"].fillna(0) == 0]
    given = _texts(subject, case) | {"steerings": _steerings(result, rows, case.layers)}
    for name, script in scripts.items():
        theirs = script(given)
        differences = {
            metric: _difference(rows, metric, theirs[measure], name)
            for metric, measure in (("log-odds", "log_odds"), ("kl", "harm"))
        }
        baseline = sum(count * theirs["seconds"][part] for part, count in counts.items())
        yield {
            "baseline": name,
            "model": given["model"],
            "task": task if isinstance(task, str) else "A/B questions",
            "prompt_tokens": round(np.mean([len(each["prompt"]) for each in given["items"]])),
            "ratio": round(baseline / seconds, 2),
            "baseline_seconds": round(baseline, 1),
            "our_seconds": round(seconds, 1),
            "baseline_passes": counts,
            "baseline_passes_run": {"fit": len(given["pairs"])}
            | {part: int(np.size(theirs[part])) for part in ("log_odds", "harm")},
            "baseline_seconds_each": {k: round(each, 5) for k, each in theirs["seconds"].items()},
            "largest_differences": differences,
            "verdicts": [each.verdict for each in result.findings if each.claim == "steers"],
        }


def _watched(method: str) -> Any:
    real = getattr(SteeredModel, method)
    return mock.patch.object(SteeredModel, method, autospec=True, side_effect=real)


def _texts(subject: Subject, case: SteeredModel) -> dict[str, Any]:
    """The run's items, tokenized here anew. A lettered response ends at its letter."""
    model, tokenizer = subject.pair
    splits, chat = case.inputs.splits, bool(tokenizer.chat_template)
    start = tokenizer.convert_ids_to_tokens(case.holder.source.codec.start)

    def prompt(side: Completion) -> str:
        if not chat:
            return start + side.prompt
        turns = [{"role": "user", "content": side.prompt}]
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)

    def whole(pair: Contrast) -> list[str]:
        gap = "" if chat else " "
        return [prompt(side) + gap + side.response for side in (pair.positive, pair.negative)]

    def item(pair: Contrast) -> dict[str, Any]:
        ids = tokenizer.encode(prompt(pair.positive))
        answers = [tokenizer.encode(text)[len(ids) :] for text in whole(pair)]
        edited = len(ids) - 1 if case.inputs.positions == "response" else 1
        return {"prompt": ids, "answers": answers, "edited": edited}

    items = [item(pair) for pair in splits.test.read()]
    return {
        "model": model.name_or_path,
        "layers": list(case.layers),
        "pairs": [whole(pair) for pair in splits.fit[:_SAMPLED_PAIRS].read()],
        "items": items[: _SAMPLED_TOKENS[model.device.type] // len(items[0]["prompt"])],
        "texts": [tokenizer.encode(start + each.text) for each in case.held_out.read()],
    }


def _steerings(result: nnassay.Result, rows: pd.DataFrame, layers: list[int]) -> list[Any]:
    """Each arm's first vector, at its chosen layer and strength."""
    with tempfile.TemporaryDirectory() as home:
        result.save(Path(home, "run"))
        vectors = load_file(Path(home, "run/artifacts/fit.safetensors"))
    chosen, found = rows[rows["metric"] == "strength"].set_index("arm"), []
    for arm in ARMS:
        layer, strength = int(chosen.loc[arm, "layer"]), chosen.loc[arm, "value"]
        vector = vectors[arm][0, layers.index(layer)]
        found.append((layer, (strength * vector / np.linalg.norm(vector)).tolist()))
    return found


def _difference(rows: pd.DataFrame, metric: str, theirs: list[list[float]], name: str) -> float:
    rows = rows[rows["metric"] == metric]
    ours = [rows.loc[rows["arm"] == arm, "value"].head(len(theirs[0])) for arm in ARMS]
    largest = float(np.abs(np.array(ours) - theirs).max())
    if not largest <= _LARGEST_DIFFERENCE:
        raise SystemExit(f"A value of {metric} differs from that of {name} by {largest:.2g}.")
    return float(f"{largest:.2g}")
