"""Log-probabilities, greedy text and divergences for many cases, each by its quickest route."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnassay.lm._edit_sets import BatchEdits, Case, EditReader, editing_alone
from nnassay.lm._model import LanguageModel, states_at
from nnassay.lm._prefix_tree import Chunk, PrefixTree, Step
from nnassay.lm._preflight import fast_path_obstacle, logit_error
from nnassay.lm._text import Tokens
from nnassay.sites import Site

_PROBE_TOKENS = 12
_MOST_HEAD_ROWS_ON_CPU = 256


class Prediction(NamedTuple):
    """An answer's summed log-probability, and the likeliest token at each of its positions."""

    log_prob: float
    guesses: list[int]


class PlainPasses:
    """Whole sequences through the whole model, and its wrapper. The features are the logits."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    def logits(self, features: Tensor) -> Tensor:
        return features.float()

    def features(self, cases: Sequence[Case]) -> Iterator[Chunk]:
        for batch, logits in self._batches(cases):
            own = [cases[i] for i in batch]
            parts = [
                each[len(case.prompt) - 1 : len(case.prompt + case.more)]
                for case, each in zip(own, logits, strict=True)
            ]
            ends = pairwise(accumulate(map(len, parts), initial=0))
            yield Chunk(batch, torch.cat(parts), [range(*each) for each in ends])

    def states(self, cases: Sequence[Case]) -> Iterator[tuple[int, Tensor]]:
        for batch in self._model.batches([len(case.prompt + case.more) for case in cases]):
            texts = [
                (prompt + more, range(len(prompt) - 1, len(prompt + more)))
                for prompt, more, _ in (cases[i] for i in batch)
            ]
            parts = states_at(self._model, texts).split([len(each) for _, each in texts], dim=1)
            yield from zip(batch, parts, strict=True)

    def generating(self, cases: Sequence[Case], room: int) -> Iterator[tuple[list[int], Step]]:
        for batch in self._model.batches([len(c.prompt + c.more) + room for c in cases]):
            yield batch, self._step

    def _step(self, cases: Sequence[Case]) -> Tensor:
        last = {
            i: each[len(cases[i].prompt + cases[i].more) - 1].clone()
            for batch, logits in self._batches(cases)
            for i, each in zip(batch, logits, strict=True)
        }
        return torch.stack([last[i] for i in range(len(cases))])

    def _batches(self, cases: Sequence[Case]) -> Iterator[tuple[list[int], Tensor]]:
        model, shared = self._model, []
        for i, case in enumerate(cases):
            if case.edits.route != "alone":
                shared.append(i)
                continue
            with editing_alone(model, case):
                logits = model.plain_logits(model.pad([case.prompt + case.more]))
            yield [i], logits
        lengths = [len(cases[i].prompt + cases[i].more) for i in shared]
        for batch in model.batches(lengths, 8 * max(lengths, default=0) * model.codec.vocabulary):
            own = [cases[shared[k]] for k in batch]
            with BatchEdits([(case, 0) for case in own]).hooks():
                logits = model.plain_logits(model.pad([case.prompt + case.more for case in own]))
            yield [shared[k] for k in batch], logits


class Passes:
    """Runs cases on the prefix tree where a preflight allows it, and otherwise on plain hooks.

    Args:
        sequences: The shortest and the longest that it will see, which the preflight draws on.
    """

    def __init__(self, model: LanguageModel, sequences: Sequence[Tokens], *, fast: bool) -> None:
        self._model, self._sequences, self._fast = model, sequences, fast
        self._plain = PlainPasses(model)
        self._obstacles: dict[bool, str | None] = {}

    @cached_property
    def reader(self) -> EditReader:
        return EditReader(self._model, max(map(len, self._sequences)))

    @cached_property
    def _tree(self) -> PrefixTree:
        return PrefixTree(self._model)

    def clear(self) -> None:
        """Frees the cache. What the preflight found still holds."""
        if "_tree" in vars(self):
            self._tree.clear()

    def obstacle(self, *, edited: bool = False) -> str | None:
        """Why the tree cannot serve the model, unedited or under edits; None if it can."""
        if not self._fast:
            return "it was switched off"
        if edited and (found := self.obstacle()):
            return found
        if edited not in self._obstacles:
            self._obstacles[edited] = self._preflight(edited)
        return self._obstacles[edited]

    @property
    def known_obstacle(self) -> str | None:
        return self.obstacle() or self._obstacles.get(True)

    def predict(self, cases: Sequence[Case], answers: Sequence[Tokens]) -> list[Prediction]:
        """Each case's `more` must be its answer, with or without the last token."""
        found = {}
        for engine, chunk in self._chunks(cases):
            wanted = [
                pair
                for i, places in zip(chunk.members, chunk.places, strict=True)
                for pair in zip(places, answers[i], strict=False)
            ]
            places, tokens = torch.tensor(wanted).T
            picked = torch.empty(len(wanted), device=self._model.device)
            best = []
            for start, logits in self._head(engine, chunk.features):
                here = ((places >= start) & (places < start + len(logits))).nonzero()[:, 0]
                rows = places[here] - start
                own = logits[rows, tokens[here]] - logits.logsumexp(dim=1)[rows]
                picked[here] = own.to(picked.device)
                best.append(logits.argmax(dim=1))
            values, guesses = iter(picked.tolist()), torch.cat(best).tolist()
            for i, own_places in zip(chunk.members, chunk.places, strict=True):
                total = sum(next(values) for _ in answers[i])
                found[i] = Prediction(total, [guesses[place] for place in own_places])
        return [found[i] for i in range(len(cases))]

    def generate(
        self, cases: Sequence[Case], goes_on: Callable[[int, Tokens], bool], room: int
    ) -> list[Tokens | None]:
        """Extends each case's `more` greedily, while `goes_on(index, more)`.

        Args:
            room: About how many tokens each will gain.

        Returns:
            None for a case whose logits were NaN.
        """
        said: list[Tokens | None] = [case.more for case in cases]
        open_cases = [i for i, case in enumerate(cases) if goes_on(i, case.more)]
        for engine, members in self._routes([cases[i] for i in open_cases]):
            indices = [open_cases[k] for k in members]
            for batch, step in engine.generating([cases[i] for i in indices], room):
                going = {indices[k]: cases[indices[k]] for k in batch}
                while going:
                    tops = [
                        each.max(dim=1) for _, each in self._head(engine, step([*going.values()]))
                    ]
                    best = torch.cat([top.indices.where(~top.values.isnan(), -1) for top in tops])
                    for (i, case), token in zip([*going.items()], best.tolist(), strict=True):
                        more = (*case.more, token)
                        said[i], going[i] = None if token < 0 else more, case._replace(more=more)
                        if token < 0 or not goes_on(i, more):
                            del going[i]
        return said

    def states(self, cases: Sequence[Case]) -> Iterator[tuple[int, Tensor]]:
        """Each unedited case's index and [layer, token, width], from the prompt's last token on."""
        return (self._plain if self.obstacle() else self._tree).states(cases)

    def log_probs(self, cases: Sequence[Case]) -> Iterator[tuple[NDArray[np.int64], Tensor]]:
        """Slices of log-probabilities as [row, vocabulary], for every position of every case.

        Each comes with [case, position, row] triples, in which positions count from the prompt's
        last token. Cases that share a position share its row.
        """
        for engine, chunk in self._chunks(cases):
            triples = np.array(
                [
                    (i, position, place)
                    for i, places in zip(chunk.members, chunk.places, strict=True)
                    for position, place in enumerate(places)
                ]
            )
            for start, logits in self._head(engine, chunk.features):
                here = triples[(triples[:, 2] >= start) & (triples[:, 2] < start + len(logits))]
                yield here - [0, 0, start], logits.log_softmax(dim=1)

    def _routes(
        self, cases: Sequence[Case]
    ) -> Iterator[tuple[PrefixTree | PlainPasses, list[int]]]:
        fits = {
            edits: edits.route == "shared" and not self.obstacle(edited=bool(edits.changes))
            for edits in dict.fromkeys(case.edits for case in cases)
        }
        if fast := [i for i, case in enumerate(cases) if fits[case.edits]]:
            yield self._tree, fast
        if slow := [i for i, case in enumerate(cases) if not fits[case.edits]]:
            yield self._plain, slow

    def _chunks(self, cases: Sequence[Case]) -> Iterator[tuple[PrefixTree | PlainPasses, Chunk]]:
        for engine, members in self._routes(cases):
            for chunk in engine.features([cases[i] for i in members]):
                yield engine, chunk._replace(members=[members[k] for k in chunk.members])

    def _head(
        self, engine: PrefixTree | PlainPasses, features: Tensor
    ) -> Iterator[tuple[int, Tensor]]:
        model = self._model
        size = max(1, model.memory // (16 * model.codec.vocabulary))
        size = min(size, _MOST_HEAD_ROWS_ON_CPU) if model.device.type == "cpu" else size
        start = 0
        for part in features.tensor_split(-(-len(features) // size)):
            yield start, engine.logits(part)
            start += len(part)

    def _preflight(self, edited: bool) -> str | None:
        """Compares logits on three short sequences that branch, of which two are items' ends."""
        model = self._model
        shortest, longest = (
            each[:1] + each[1:][-min(_PROBE_TOKENS, model.context - 1) :]
            for each in self._sequences
        )
        branch = longest[: (len(longest) + 1) // 2]
        probes = [longest, branch + shortest[1:][-2:], shortest[: _PROBE_TOKENS // 2]]
        probes = [each[: model.context] for each in probes]
        middle = Site(model.sites[model.depth // 2], positions=-1)
        edits = self.reader.read({middle: _shifted} if edited else None)
        cuts = [max(len(each) - 2, 1) for each in probes]
        cases = [
            Case(each[:cut], each[cut:], edits) for each, cut in zip(probes, cuts, strict=True)
        ]

        def logits(engine: PrefixTree | PlainPasses) -> Tensor:
            found = {}
            for chunk in engine.features(cases):
                whole = engine.logits(chunk.features)
                for i, places in zip(chunk.members, chunk.places, strict=True):
                    found[i] = whole[list(places)]
            return torch.cat([found[i] for i in range(len(cases))])

        expected = logits(self._plain)
        try:
            return fast_path_obstacle(
                model,
                probes,
                lambda: logit_error(logits(self._tree), expected),
                longest=max(map(len, self._sequences)),
            )
        finally:
            self.clear()


def _shifted(states: Tensor) -> Tensor:
    """An edit that any model feels, whatever the size of its states."""
    return states + states.roll(1, -1) / 2
