"""Full replies: what the model said, and how likely it found a right answer."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from nnassay.lm._decoder import Decoder, agreed
from nnassay.lm._engine import Edit, Row
from nnassay.lm._matching import Status
from nnassay.lm._text import Tokens


@dataclass(frozen=True)
class Reply:
    """`log_prob` is summed over an answer's tokens, and pools all right answers."""

    right: bool
    log_prob: float
    said: str


def replies(decoder: Decoder, edits: Sequence[Edit | None], *, whole_words: bool) -> list[Reply]:
    """Each edit's reply to each question, edit by edit."""
    cases = [Row(q, (), edit) for edit, q in product(edits, range(len(decoder.questions)))]
    # Answers that differ only in their last token share a row.
    endings = defaultdict(list)
    for c, case in enumerate(cases):
        for tokens in decoder.questions[case.prompt].spellings:
            endings[c, tokens[:-1]].append(tokens[-1])
    keys = list(endings)
    log_probs = np.full(len(cases), -np.inf)
    said: list[Tokens] = [()] * len(cases)
    for batch, logits in decoder.logits([cases[c]._replace(draft=draft) for c, draft in keys]):
        guesses, totals = logits.argmax(dim=2).tolist(), logits.logsumexp(dim=2).sum(dim=1)
        for i, guess, scores, total in zip(batch, guesses, logits, totals, strict=True):
            c, draft = keys[i]
            along = sum(scores[step, token] for step, token in enumerate(draft))
            last = scores[-1, endings[keys[i]]].logsumexp(dim=0)
            log_probs[c] = np.logaddexp(log_probs[c], float(along + last - total))
            said[c] = max(said[c], agreed(draft, guess), key=len)
    said = decoder.finish(cases, said, whole_words=whole_words)
    return [
        Reply(decoder.status(case.prompt, tokens) == Status.RIGHT, log_prob, decoder.text(tokens))
        for case, tokens, log_prob in zip(cases, said, log_probs.tolist(), strict=True)
    ]
