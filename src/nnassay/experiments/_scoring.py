"""Scores any model under what an arm's `apply` returns, by the quickest route that is exact."""

from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.data.items import Items, examples_in
from nnassay.experiments._case import TAGS, Case, Strata, Trial
from nnassay.models import (
    Holder,
    Replay,
    SavedStructure,
    SavedWeights,
    Scores,
    Sites,
    accuracy,
    broken_items,
    differ,
    evaluating,
    on_outputs,
    output_of,
    scores_of,
    watched,
    within,
)
from nnassay.runs import Job, Needs
from nnassay.sites import Site, edit, place_of

Metric = Callable[[Any, Any], Any]
"""`metric(model, batch)` gives a score for each item."""

Edits = Mapping[Any, Callable[[Tensor], Tensor]]

_REPLAY_BYTES = 512 << 20
_WITNESS_ITEMS = 4


def default_metric(model: Any, batch: Any) -> Scores:
    """Accuracy, for batches of inputs with labels."""
    if isinstance(batch, pd.DataFrame):
        raise InputError("A DataFrame needs a metric of your own, which feeds it to the model.")
    inputs, labels = examples_in(batch, "scored")
    if isinstance(inputs, Mapping):
        inputs = {name: part for name, part in inputs.items() if name not in TAGS}
    return accuracy(output_of(model, inputs) if _is_module(model) else model(inputs), labels)


@dataclass
class _Replays:
    """The records of each batch, as far as room allows, and whether replaying them is exact."""

    of_batch: dict[tuple[int, bytes], Replay] = field(default_factory=dict)
    exact: dict[Sites | str, bool] = field(default_factory=dict)
    size: int = 0


class ModuleCase(Case):
    """A model under a metric. A trial is whatever its arm's `apply` makes of the model.

    Args:
        holder: None if every arm builds its own model.
        seed: Batches are seeded from it in every arm alike, so a metric that samples stays paired.
        guarded: Whether weights that an arm changes in place are put back.
    """

    def __init__(
        self,
        holder: Holder | None,
        function: Metric,
        metric: str,
        *,
        seed: int,
        batch_size: int,
        columns: Mapping[str, Any] | None = None,
        fast: bool = True,
        guarded: bool = True,
    ) -> None:
        self.holder, self.function, self.metric = holder, function, metric
        self.seed, self.batch_size, self.columns = seed, batch_size, columns or {}
        self.fast, self._guarded = fast, guarded
        self._edits: dict[Trial, Edits] = {}
        self._editing_arms: set[str] = set()
        self._one_at_a_time = False
        self._sketches: list[Tensor] | None = None

    @property
    def model(self) -> Any:
        return self.holder and self.holder.module

    @contextmanager
    def running(self, job: Job, needs: Needs) -> Iterator[None]:
        with evaluating() if self.holder is None else self.holder.running():
            self._saved_weights()
            try:
                yield
            finally:
                self._edits.clear()
                self._editing_arms.clear()
                self._one_at_a_time = False
                self._restore_weights()

    @contextmanager
    def calling(self, trial: Trial, saved: SavedStructure | None = None) -> Iterator[ExitStack]:
        """For an arm's `fit` or `apply`, and what it returns: all that they change is undone.

        Yields:
            The stack that puts the weights back, for a caller that will check them later instead.
        """
        with noted(trial), ExitStack() as stack, ExitStack() as weights:
            stack.callback(trial.forget)
            stack.callback((saved or SavedStructure(self.model)).restore)
            weights.callback(self._restore_weights)
            yield weights

    def call(self, function: Callable[[Trial], Any], trial: Trial) -> Any:
        """As the user's own script would: with gradients, and from the trial's seed."""
        seed_torch(trial.seed)
        with torch.enable_grad():
            return function(trial)

    def sample(self, items: Items) -> Items:
        """The first, the middle and the last batch."""
        batches = np.arange(len(items)) // self.batch_size
        return items[np.isin(batches, (0, batches[-1] // 2, batches[-1]))]

    def score(self, trials: Sequence[Trial], items: Items, split: str) -> list[Scores]:
        return [each[""] for each in self.score_strata(trials, {"": items}, split)]

    def score_strata(
        self, trials: Sequence[Trial], strata: Strata, split: str, ahead: Strata | None = None
    ) -> list[dict[str, Scores]]:
        """Trials that only edit activations go through each batch together.

        That needs edits which a later `apply` does not change, as it would through an object that
        they share. So the first is tried on a few items, before the others are made and after.
        """
        found: dict[Trial, dict[str, Scores]] = {}
        new = [trial for trial in trials if trial not in self._edits]
        witness, before, saved = None, [], None
        few = next(iter(strata.values()))[:_WITNESS_ITEMS]
        for trial in new:
            saved = saved or SavedStructure(self.model)
            if scored := self._apply(trial, strata, ahead or strata, saved):
                found[trial] = scored
            elif witness is None and self._edits[trial] and trial is not new[-1]:
                witness = partial(self.under_edits, {trial: self._edits[trial]}, few, split)
                # A forward pass may set attributes of its own.
                before, saved = self._sketched(witness), None
        if witness and differ(before, self._sketched(witness)):
            self._edits.clear()
            self._one_at_a_time = True
            return self.score_strata(trials, strata, split, ahead)
        if edited := {trial: self._edits[trial] for trial in trials if trial not in found}:
            found |= {trial: {} for trial in edited}
            for name, items in strata.items():
                for trial, scores in zip(
                    edited, self.under_edits(edited, items, split), strict=True
                ):
                    found[trial][name] = scores
            self._check_weights(next(iter(edited)))
        return [found[trial] for trial in trials]

    def under_edits(self, edited: Mapping[Trial, Edits], items: Items, split: str) -> list[Scores]:
        """Each trial's scores. What lies below its edits runs once a batch, for all of them."""
        groups = {_sites(edits) for edits in edited.values() if edits}
        parts: dict[Trial, list[Scores]] = {trial: [] for trial in edited}
        for batch in items.parts(self.batch_size):
            with noted(next(iter(edited))):
                replay = self._replay(batch, groups, len(edited))
            for trial, edits in edited.items():
                with noted(trial):
                    parts[trial].append(self._replayed(trial, edits, batch, replay))
        return [Scores.joined(own) for own in parts.values()]

    def as_it_is(self, trial: Trial, model: Any, items: Items) -> Scores:
        """The scores of another model, or of this one while a context manager has changed it."""
        batches = items.parts(self.batch_size)
        return Scores.joined([self.measure(model, batch, trial.draw) for batch in batches])

    def prompts(self, items: Items) -> list[dict[str, str]]:
        """The first of these as the model sees it, if they are text."""
        return []

    def seed_batch(self, batch: Items, draw: int | None = None) -> None:
        """Seeds torch for these items, alike in every arm."""
        labels = (self.seed, batch.name, int(batch.indices[0]))
        seed_torch(derive_seed(*labels, *([] if draw is None else [draw])))

    def measure(self, model: Any, batch: Items, draw: int | None = None) -> Scores:
        """One call of the metric. An item whose logits are NaN has no score."""
        self.seed_batch(batch, draw)
        broken: set[int] = set()
        given = batch.read(place_of(model)[0] if _is_module(model) else None)
        watching: Any = nullcontext() if self._sketches is None else watched(model)
        with (
            on_outputs(model, lambda output: broken.update(broken_items(output, len(batch)))),
            watching as sketches,
        ):
            scores = scores_of(self.call_metric(model, given, batch), len(batch))
        if self._sketches is not None:
            self._sketches += sketches
        if len(scores.values) != len(batch):
            raise InputError(
                f"{len(batch)} of the {batch.name} items got {len(scores.values)} scores. Inputs "
                "with their labels must be a tuple, as in (x, y), since a list holds whole items."
            )
        values = [np.nan if i in broken else value for i, value in enumerate(scores.values)]
        return replace(scores, values=values) if broken else scores

    def call_metric(self, model: Any, given: Any, batch: Items) -> Any:
        """What the metric returns for `given`, the batch as read. A recipe may wrap the call."""
        return self.function(model, given)

    def outputs(self, trial: Trial, strata: Strata) -> list[Tensor]:
        """A sketch of all its logits, and its scores: a metric may call a method but `forward`."""
        return self._sketched(lambda: self.score_strata([trial], strata, "test")[0].values())

    def _sketched(self, score: Callable[[], Iterable[Scores]]) -> list[Tensor]:
        sketches: list[Tensor] = []
        self._sketches = sketches
        try:
            metrics = [each for s in score() for each in (s.values, *s.others.values())]
        finally:
            self._sketches = None
        return [*sketches, *map(torch.tensor, metrics)]

    def _apply(
        self, trial: Trial, strata: Strata, ahead: Strata, saved: SavedStructure
    ) -> dict[str, Scores] | None:
        """Calls the arm's `apply`. Edits are kept for later, and anything else is scored now."""
        if trial.arm.apply is None:
            self._edits[trial] = {}
            return None
        # An arm that returned edits before is spared a look at every weight for each setting.
        trusted = trial.arm.name in self._editing_arms
        with self.calling(trial, saved) as weights:
            change = self.call(trial.arm.apply, trial)
            if not isinstance(change, Mapping):
                return self._under(change, trial, strata, ahead, saved.classes)
            edits = _checked(change, trial, self.holder)
            if self._one_at_a_time or saved.changed():
                return self._under(edit(self.model, edits), trial, strata, ahead, saved.classes)
            weights.pop_all()
            self._edits[trial] = edits
            self._editing_arms.add(trial.arm.name)
            if not trusted:
                self._check_weights(trial)
        return None

    def _under(
        self, change: Any, trial: Trial, strata: Strata, ahead: Strata, own: Container[nn.Module]
    ) -> dict[str, Scores]:
        """`own` holds the model's modules as it was given. They keep a mode that an arm sets."""

        def scored(model: Any, strata: Strata) -> dict[str, Scores]:
            parts = list(model.modules()) if _is_module(model) else []
            training = [each for each in parts if each.training and each in own]
            with evaluating(*parts[:1]):
                for module in training:
                    module.training = True
                return {name: self.as_it_is(trial, model, items) for name, items in strata.items()}

        def inside(yielded: Any) -> dict[str, Scores]:
            is_another = not self.holder or (_is_module(yielded) and yielded not in own)
            return scored(yielded if is_another else self.model, strata)

        if isinstance(change, AbstractContextManager):
            with torch.enable_grad():
                return within(change, inside)
        if not self.can_score(change):
            raise InputError(
                f"The apply of {trial} returned a {type(change).__name__}. Return edits, as in "
                "{'layer': lambda h: ...}; a context manager that changes the model (a generator "
                "needs @contextmanager); a model; or for text items, a template with {input}."
            )
        # It may have been trained for this trial, and is not to be trained for each round.
        return scored(change, ahead)

    def can_score(self, model: Any) -> bool:
        """Whether `as_it_is` takes it. The user's own metric may take any object."""
        if self.function is default_metric:
            return callable(model)
        return not (model is None or isinstance(model, Tensor | str | int | float | Generator))

    def _edited(self, trial: Trial, edits: Edits, batch: Items, replay: Replay | None) -> Scores:
        with (
            replay.replaying(_sites(edits)) if replay else nullcontext(),
            edit(self.model, edits) if edits else nullcontext(),
        ):
            return self.measure(self.model, batch, trial.draw)

    def _replay(self, batch: Items, groups: set[Sites], trials: int) -> Replay | None:
        held, key = self._replays, (id(batch.source), batch.indices.tobytes())
        known = held.of_batch.get(key)
        if not self.fast or not groups or not all(held.exact.values()):
            return None
        if known and groups <= known.groups:
            return known
        if trials == 1:
            return None
        replay = Replay(self.model, groups | (known.groups if known else set()))
        with replay.recording():
            self.measure(self.model, batch)
        if held.size + (more := replay.size - (known.size if known else 0)) <= _REPLAY_BYTES:
            held.of_batch[key], held.size = replay, held.size + more
        return replay

    @property
    def _replays(self) -> _Replays:
        assert self.holder
        return self.holder.latest("replays", (id(self.function), self.seed), _Replays)

    def _replayed(self, trial: Trial, edits: Edits, batch: Items, replay: Replay | None) -> Scores:
        """With a preflight for each new group of sites, and for the first draw.

        A draw has seeds of its own, so a metric that samples may give the model other inputs.
        """
        if replay is None or not edits or not all((exact := self._replays.exact).values()):
            return self._edited(trial, edits, batch, None)
        due = {_sites(edits), "undrawn" if trial.draw is None else "drawn"} - exact.keys()
        if not due:
            return self._edited(trial, edits, batch, replay)

        def outputs(replay: Replay | None) -> tuple[Scores, list[Tensor]]:
            with watched(self.model) as sketches:
                scores = self._edited(trial, edits, batch, replay)
            return scores, [*sketches, torch.tensor(scores.values)]

        whole, expected = outputs(None)
        try:
            scores, found = outputs(replay)
            same = not differ(expected, found)
        except Exception:  # a model that cannot be replayed may fail in any way
            same = False
        exact.update(dict.fromkeys(due, same))
        return scores if same else whole

    def _check_weights(self, trial: Trial) -> None:
        if self._restore_weights():
            raise InputError(
                f"The model's weights changed in place under {trial}. To change weights, let apply "
                "return a context manager, or the changed model."
            )

    def _restore_weights(self) -> bool:
        return (saved := self._saved_weights()) is not None and saved.restore()

    def _saved_weights(self) -> SavedWeights | None:
        if self.holder is None or not self._guarded:
            return None
        return self.holder.kept("weights", lambda: SavedWeights(self.model))


def seed_torch(seed: int) -> None:
    """`torch.manual_seed` would also queue a seed for GPUs that start later, outside our reach."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


@contextmanager
def noted(trial: Trial) -> Iterator[None]:
    """An exception of the user's code keeps its own traceback, and says where it came from."""
    try:
        yield
    except Exception as error:
        if not any(note.startswith("In the arm") for note in getattr(error, "__notes__", ())):
            error.add_note(f"In {trial}.")
        raise


def _checked(edits: Mapping[Any, Any], trial: Trial, holder: Holder | None) -> Edits:
    if holder is None:
        raise InputError(
            f"The apply of {trial} returned edits, and the experiment has no model. Return a model."
        )
    for site, change in edits.items():
        if not isinstance(site, str | Site) or not callable(change):
            raise InputError(
                f"The apply of {trial} maps {site!r} to a {type(change).__name__}. Map each "
                "module's path or Site to a function, as in {'layer': lambda h: h + vector}."
            )
    return edits


def _sites(edits: Edits) -> Sites:
    return frozenset(site if isinstance(site, Site) else Site(site) for site in edits)


def _is_module(model: Any) -> bool:
    return isinstance(model, nn.Module)
