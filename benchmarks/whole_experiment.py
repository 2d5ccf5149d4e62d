"""A task vector and 19 random ones on GPT-2, each with its search and test, beside nnsight.

The vector is a block's mean output at the end of 10-shot prompts for the past tense. It is added
at the last token of prompts that do not teach the task: one with no examples, and one with ten
whose answers are shuffled. Each vector searches every second layer at three strengths on the
select split, and is scored at its best setting on the test split.

Our time is the whole call. The baseline searches the whole grid. It fits the vector and runs a
sample of the scores, since all cost it the same, and must give our answers and log-probabilities.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import patching
import peers
import torch
from patching import Pair, Subject
from patching_scripts import now
from torch import Tensor

import nnassay

TEMPLATE, SHOTS, DRAWS, STRENGTHS = "Q: {input}\nA:", 10, 19, (0.5, 1, 2)
FIT_PROMPTS, ITEMS = 16, 32
# On a CPU, a larger batch only makes the baseline slower.
_TOKENS_A_PASS = {"cpu": 1536, "cuda": 32_768}
_CELL = ["arm", "draw", "layer", "strength", "item"]


class Experiment:
    """
    Args:
        shots: How many examples with shuffled answers stand before each question.
        items: How many there are in each of select and test.

    Attributes:
        vectors: Those that `apply` has met, by draw, for the baseline to use too.
    """

    def __init__(self, subject: Subject, shots: int, items: int = ITEMS) -> None:
        self.subject, self.shots = subject, shots
        self.layers = range(0, len(subject.blocks), 2)
        self.vectors: dict[int | None, Tensor] = {}
        pairs, rng = patching.past_tenses(subject.tokenizer), np.random.default_rng(0)
        fit, rest = pairs[: -2 * items], pairs[-2 * items :]

        def asked(word: str, shots: int, *, shuffled: bool) -> str:
            others = [each for each in fit if each[0] != word]
            shown = [others[i] for i in rng.permutation(len(others))[:shots]]
            answers = rng.permutation([y for _, y in shown]) if shuffled else [y for _, y in shown]
            lines = (f"{x}\nA: {y}\n\nQ: " for (x, _), y in zip(shown, answers, strict=True))
            return "".join(lines) + word

        taught = [(asked(x, SHOTS, shuffled=False), y) for x, y in fit[: min(FIT_PROMPTS, items)]]
        rest = [(asked(x, shots, shuffled=True), y) for x, y in rest]
        self.data: dict[str, list[Pair]] = {"fit": taught}
        self.data |= {"select": rest[:items], "test": rest[items:]}

    def run(self, *, halving: bool, draws: int = DRAWS) -> nnassay.Result:
        """The experiment as a user writes it."""
        blocks, vectors = self.subject.blocks, self.vectors

        def fit(trial: Any) -> dict[str, Tensor]:
            prompts = [TEMPLATE.format(input=item.input) for item in trial.fit]
            ids = patching.ids_of(trial.tokenizer, prompts)
            return {"vectors": patching.mean_states(trial.model, blocks, ids)}

        def add(trial: Any) -> dict[Any, Any]:
            layer, vectors[trial.draw] = trial.setting["layer"], trial.fitted["vectors"]
            vector = trial.setting["strength"] * vectors[trial.draw][layer]
            return {nnassay.Site(blocks[layer], positions=-1): vector.add}

        ours = nnassay.Arm("task-vector", "treatment", fit=fit, apply=add)
        return nnassay.experiment(
            self.subject.pair,
            self.data,
            [ours, ours.randomized(draws=draws)],
            search={"layer": self.layers, "strength": STRENGTHS},
            template=TEMPLATE,
            halving=halving,
            progress=False,
        )


def comparisons() -> Iterator[dict[str, Any]]:
    return against(peers.scripts("patching_scripts.py", "nnsight"), patching.loaded())


def against(scripts: peers.Scripts, subject: Subject) -> Iterator[dict[str, Any]]:
    # The first call pays for imports, and on a GPU for loading kernels.
    Experiment(subject, 0, items=2).run(halving=False, draws=1)
    for shots in (SHOTS, 0):
        yield from compared(Experiment(subject, shots), scripts)


def compared(experiment: Experiment, scripts: peers.Scripts) -> Iterator[dict[str, Any]]:
    results, seconds, device = {}, {}, experiment.subject.model.device
    for halving in (True, False):
        start = now(device)
        results[halving] = experiment.run(halving=halving)
        seconds[halving] = now(device) - start
    whole = results[False].evidence
    for name, script in scripts.items():
        baseline, facts = _baseline(experiment, whole, name, script)
        for halving, result in results.items():
            rows = result.evidence.query("metric == 'accuracy'")
            tested = rows.query("split == 'test'").groupby("arm")["value"].mean()
            yield {
                "baseline": name,
                "examples_in_a_prompt": experiment.shots,
                "halving": halving,
                "ratio": round(baseline / seconds[halving], 2),
                "baseline_seconds": round(baseline, 1),
                "our_seconds": round(seconds[halving], 1),
                "our_scores": len(rows.drop_duplicates(_CELL)),
                **facts,
                "test_accuracy": tested.round(3).to_dict(),
                "verdict": result.findings[0].verdict,
            }


def _baseline(
    experiment: Experiment, rows: pd.DataFrame, name: str, script: Any
) -> tuple[float, dict[str, Any]]:
    """Its seconds for every score in these rows, from a sample that it must reproduce."""
    model, tokenizer = experiment.subject.pair
    texts = {s: patching.for_scripts(tokenizer, TEMPLATE, p) for s, p in experiment.data.items()}
    tokens = len(texts["test"]["prompts"][0])
    work, expected = [], []
    for split, draw, own in _sample(experiment, rows):
        layer, strengths = int(own["layer"].iloc[0]), sorted(own["strength"].unique())
        count = _TOKENS_A_PASS[model.device.type] // (tokens * len(strengths))
        vectors = [(float(each) * experiment.vectors[draw][layer]).tolist() for each in strengths]
        work.append(
            {part: each[:count] for part, each in texts[split].items()}
            | {"layer": layer, "vectors": vectors, "adds": True}
        )
        expected.append(patching.in_order(own, experiment.data[split][:count], "strength"))
    theirs = script({"model": model.name_or_path, "fit": texts["fit"]["prompts"], "patches": work})
    fitted = experiment.vectors[None].cpu()
    torch.testing.assert_close(torch.tensor(theirs["vectors"]), fitted, atol=1e-2, rtol=1e-3)
    differences = [
        patching.difference(own, found["right"], found["log_probs"], name)
        for own, found in zip(expected, theirs["patches"], strict=True)
    ]
    scores = int((rows["metric"] == "accuracy").sum())
    sampled = sum(np.size(each["right"]) for each in theirs["patches"])
    # The checks that right words end are not scaled, since most vectors get few words right.
    seconds = sum(each["words"] * scores / sampled + each["ends"] for each in theirs["patches"])
    return theirs["fit"] + seconds, {
        "prompt_tokens": tokens,
        "baseline_scores": scores,
        "baseline_scores_run": int(sampled),
        "largest_difference": float(f"{max(differences):.2g}"),
    }


def _sample(experiment: Experiment, rows: pd.DataFrame) -> Iterator[tuple[str, Any, pd.DataFrame]]:
    """The treatment's test, and on select each layer under another draw."""
    rows = rows[(rows["arm"] != "untouched") & rows["item"].notna()]
    yield "test", None, rows[(rows["split"] == "test") & rows["draw"].isna()]
    for i, layer in enumerate(experiment.layers):
        draw = 3 * i % DRAWS
        yield "select", draw, rows.query(f"split == 'select' & draw == {draw} & layer == {layer}")
