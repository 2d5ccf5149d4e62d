"""Log-probabilities, greedy text and divergences for many cases, each by its quickest route."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnassay.lm._edit_sets import BatchEdits, Case, Edit, EditReader, Edits, editing_alone
from nnassay.lm._model import LanguageModel, columns_of, states_at
from nnassay.lm._prefix_tree import Chunk, PrefixTree, Step, chunk_of
from nnassay.lm._preflight import fast_path_obstacle, logit_error, logits_alone
from nnassay.lm._text import Tokens
from nnassay.sites import Site

_PROBE_TOKENS = 12
# At 50,000 tokens, more rows would pass the 32 MB above which malloc maps fresh pages each time.
_MOST_HEAD_ROWS_ON_CPU = 144


class Prediction(NamedTuple):
    """An answer's summed log-probability, and the likeliest token at each of its positions.

    That token is -1 where the logits are NaN.
    """

    log_prob: float
    guesses: list[int]


class PlainPasses:
    """Whole sequences through the whole model, and its wrapper. The features are the logits."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    def logits(self, features: Tensor, among: Tensor | None = None) -> Tensor:
        return (features if among is None else features[:, among]).float()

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


Engine = PrefixTree | PlainPasses


class Passes:
    """Runs cases on the prefix tree where a preflight allows it, and otherwise on plain hooks.

    Args:
        sequences: The shortest and the longest that it will see, which the preflight draws on.
        checked: Whether a preflight has already allowed the tree.
    """

    def __init__(
        self, model: LanguageModel, sequences: Sequence[Tokens], *, fast: bool, checked: bool
    ) -> None:
        self._model, self._sequences, self._fast = model, sequences, fast
        self._plain = PlainPasses(model)
        self._obstacles: dict[bool, str | None] = {False: None, True: None} if checked else {}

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

    def forget_edits(self) -> None:
        if "_tree" in vars(self):
            self._tree.forget_edits()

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

    def hold(self, cases: Sequence[Case]) -> None:
        """As `PrefixTree.hold`."""
        if not self.obstacle(edited=True):
            self._tree.hold(cases)

    def groups(self, cases: Sequence[Case], room: int) -> Iterator[list[int]]:
        """Cases whose prompts can stay cached together, while each gains `room` tokens."""
        if cases:
            yield from [[*range(len(cases))]] if self.obstacle() else self._tree.groups(cases, room)

    def reruns_cheaply(self, case: Case) -> bool:
        """Whether running it again costs only its tokens from the prompt's last on."""
        prompt, _, edits = case
        return self._on_tree(edits) and edits.first(len(prompt)) == len(prompt) - 1

    def predict(
        self, cases: Sequence[Case], answers: Sequence[Tokens], among: Tensor | None = None
    ) -> list[Prediction]:
        """Each case's `more` must be its answer, with or without the last token.

        Args:
            among: Tokens, in ascending order, that stand for the whole vocabulary.
        """
        found = {}
        for engine, chunk in self._chunks(cases):
            wanted = [
                pair
                for i, places in zip(chunk.members, chunk.places, strict=True)
                for pair in zip(places, answers[i], strict=False)
            ]
            places, tokens = columns_of(wanted, 2)
            tokens = tokens if among is None else torch.searchsorted(among, tokens)
            picked = torch.empty(len(wanted), device=self._model.device)
            best = []
            for start, logits in self._head(engine, chunk.features, among):
                here = ((places >= start) & (places < start + len(logits))).nonzero()[:, 0]
                best.append(_likeliest(logits, among))
                own = _log_softmax(logits)[places[here] - start, tokens[here]]
                picked[here] = own.to(picked.device)
            values, guesses = iter(picked.tolist()), torch.cat(best).tolist()
            for i, own_places in zip(chunk.members, chunk.places, strict=True):
                total = sum(next(values) for _ in answers[i])
                found[i] = Prediction(total, [guesses[place] for place in own_places])
        return [found[i] for i in range(len(cases))]

    def guesses(
        self, cases: Sequence[Case], known: Sequence[int], among: Tensor | None = None
    ) -> list[list[int]]:
        """Each case's `Prediction.guesses`, but for the first `known` of them."""
        found: dict[int, list[int]] = {}
        for engine, (members, features, places) in self._chunks(cases):
            new = [own[known[i] :] for i, own in zip(members, places, strict=True)]
            _, features, places = chunk_of(members, features, new)
            best = self._best(engine, features, among)
            found |= {i: [best[p] for p in own] for i, own in zip(members, places, strict=True)}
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
                    best = self._best(engine, step([*going.values()]))
                    for (i, case), token in zip([*going.items()], best, strict=True):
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
                yield here - [0, 0, start], _log_softmax(logits)

    def _on_tree(self, edits: Edits) -> bool:
        return edits.route == "shared" and not self.obstacle(edited=bool(edits.changes))

    def _routes(self, cases: Sequence[Case]) -> Iterator[tuple[Engine, list[int]]]:
        fits = {edits: self._on_tree(edits) for edits in dict.fromkeys(c.edits for c in cases)}
        if fast := [i for i, case in enumerate(cases) if fits[case.edits]]:
            yield self._tree, fast
        if slow := [i for i, case in enumerate(cases) if not fits[case.edits]]:
            yield self._plain, slow

    def _chunks(self, cases: Sequence[Case]) -> Iterator[tuple[Engine, Chunk]]:
        """Equal cases, such as the choices of one token each, run once."""
        equal = defaultdict(list)
        for i, case in enumerate(cases):
            equal[case].append(i)
        distinct = list(equal)
        for engine, own in self._routes(distinct):
            for members, features, places in engine.features([distinct[k] for k in own]):
                copies = [equal[distinct[own[k]]] for k in members]
                places = [p for p, each in zip(places, copies, strict=True) for _ in each]
                yield engine, Chunk([i for each in copies for i in each], features, places)

    def _best(self, engine: Engine, features: Tensor, among: Tensor | None = None) -> list[int]:
        slices = self._head(engine, features, among)
        return torch.cat([_likeliest(logits, among) for _, logits in slices]).tolist()

    def _head(
        self, engine: Engine, features: Tensor, among: Tensor | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """Slices of logits, each with the row that it starts at."""
        model = self._model
        size = max(1, model.memory // (16 * model.codec.vocabulary))
        if model.device.type == "cpu" and among is None:
            size = min(size, _MOST_HEAD_ROWS_ON_CPU)
        start = 0
        for part in features.tensor_split(-(-len(features) // size)):
            yield start, engine.logits(part, among)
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

        expected = _logits(self._plain, cases)

        def error() -> float:
            return logit_error(_logits(self._tree, cases), expected)

        try:
            return fast_path_obstacle(model, probes, error, longest=max(map(len, self._sequences)))
        finally:
            self.clear()


@dataclass(frozen=True)
class Preflight:
    """What `preflight` found.

    Attributes:
        no_op_error: How far edits that change nothing moved the logits, on the path chosen, from
            those of the untouched model on each prompt alone. `tolerance_of` gives its limit.
        obstacle: Why the fast path cannot serve the model; None if it can.
    """

    no_op_error: float
    obstacle: str | None


def preflight(
    model: LanguageModel, prompts: Sequence[Tokens], draft: Tokens, *, try_fast: bool = True
) -> Preflight:
    """Runs these prompts, which should differ in length, under real vectors and idle ones."""
    layers = sorted({0, model.depth // 2, model.depth - 1})
    own = states_at(model, [(prompt, [len(prompt) - 1]) for prompt in prompts])
    real = [Edit(layer, own[layer].roll(1, 0), i % 2 == 0) for i, layer in enumerate(layers)]
    idle = [Edit(layer, own[layer], True) for layer in layers]
    idle.append(Edit(0, torch.zeros(model.width), False))
    sequences = [prompt + draft for prompt in prompts]
    untouched, longest = logits_alone(model, sequences, len(draft) + 1), max(map(len, sequences))
    reader, plain, fast_errors = EditReader(model, longest), PlainPasses(model), []

    def logits(engine: Engine, edit: Edit, among: Tensor | None = None) -> Tensor:
        read = reader.for_items(edit, range(len(prompts)), len(prompts))
        cases = [Case(prompt, draft, edits) for prompt, edits in zip(prompts, read, strict=True)]
        return _logits(engine, cases, among)

    def no_op_error(engine: Engine) -> float:
        return max(logit_error(logits(engine, edit), untouched) for edit in idle)

    def fast_error() -> float:
        tree, expected = PrefixTree(model), [logits(plain, edit) for edit in real]
        errors = [logit_error(logits(tree, e), x) for e, x in zip(real, expected, strict=True)]
        some = torch.arange(0, model.codec.vocabulary, 2)
        errors.append(logit_error(logits(tree, real[-1], some), expected[-1][:, some]))
        fast_errors.append(no_op_error(tree))
        return max(*errors, *fast_errors)

    obstacle: str | None = "it was switched off"
    if try_fast:
        obstacle = fast_path_obstacle(model, sequences, fast_error, longest=longest)
    return Preflight(no_op_error(plain) if obstacle else fast_errors[0], obstacle)


def _logits(engine: Engine, cases: Sequence[Case], among: Tensor | None = None) -> Tensor:
    """Those of a few cases, from each prompt's last token on."""
    found: dict[int, Tensor] = {}
    for members, features, places in engine.features(cases):
        whole = engine.logits(features, among)
        found |= {i: whole[list(own)] for i, own in zip(members, places, strict=True)}
    return torch.cat([found[i] for i in range(len(cases))])


def _log_softmax(logits: Tensor) -> Tensor:
    """On a CPU in place, as fresh memory costs more there than the arithmetic."""
    return torch.log_softmax(logits, 1, out=logits if logits.is_cpu else None)


def _likeliest(logits: Tensor, among: Tensor | None) -> Tensor:
    """Each row's likeliest token, or -1 if it holds NaN, which an argmax takes for the largest."""
    # On a CPU, numpy's argmax is vectorized and torch's is not.
    best = torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(dim=1)
    broken = logits.gather(1, best[:, None])[:, 0].isnan()
    return (best if among is None else among.to(best.device)[best]).masked_fill(broken, -1)


def _shifted(states: Tensor) -> Tensor:
    """An edit that any model feels, whatever the size of its states."""
    return states + states.roll(1, -1) / 2
