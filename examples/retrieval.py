"""Builds a small retrieval system, for `nnassay reliance --context` to diagnose.

    python examples/retrieval.py rag-demo
    nnassay reliance --model openai-community/gpt2 --context --task rag-demo/good.jsonl \
      --task rag-demo/weak.jsonl --task rag-demo/irrelevant.jsonl --out rag-demo/run

The towns are made up, so no model knows them. The retriever is BM25, in three states: as it should
be; with a stemmer that cuts every word to four letters; and searching the wrong collection.
"""

import json
import re
import sys
from itertools import product
from pathlib import Path
from random import Random

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

STARTS = (
    "Alder Bram Cold Dun Elm Fern Glen Hart Iver Kirk Lang Marl Nor Oak Pen Rush Stan Thorn Wyn Yar"
)
ENDS = "avon by combe dale ford holm"
WARES = "cheese wool glass honey copper salt timber pottery silk apples leather paper boats clocks"
WEATHER = "mild wet dry cold windy foggy"


def bm25(passages, questions, letters=None, k1=1.5, b=0.75):
    """The best passage for each question, going by the first `letters` of each word."""
    terms = CountVectorizer(analyzer=lambda t: [w[:letters] for w in re.findall(r"\w+", t.lower())])
    counts = terms.fit_transform(passages).toarray()
    holding, lengths = (counts > 0).sum(axis=0), counts.sum(axis=1, keepdims=True)
    rarity = np.log(1 + (len(passages) - holding + 0.5) / (holding + 0.5))
    weights = rarity * counts * (k1 + 1) / (counts + k1 * (1 - b + b * lengths / lengths.mean()))
    return [passages[best] for best in (terms.transform(questions) @ weights.T).argmax(axis=1)]


def main(folder):
    rng = Random(0)
    towns = [start + end for start, end in product(STARTS.split(), ENDS.split())]
    wares = [rng.choice(WARES.split()) for _ in towns]
    guide = [f"The town of {t} is famous for its {w}." for t, w in zip(towns, wares, strict=True)]
    almanac = [f"Winters in {town} are {rng.choice(WEATHER.split())}." for town in towns]
    questions = [f"Visitors say that {town} is famous for its" for town in towns]

    folder.mkdir(parents=True, exist_ok=True)
    retrieved = {
        "good": bm25(guide, questions),
        "weak": bm25(guide, questions, letters=4),
        "irrelevant": bm25(almanac, questions),
    }
    for name, contexts in retrieved.items():
        fields = ("question", "answer", "context", "gold_context")
        rows = zip(questions, wares, contexts, guide, strict=True)
        lines = (json.dumps(dict(zip(fields, row, strict=True))) + "\n" for row in rows)
        (folder / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
