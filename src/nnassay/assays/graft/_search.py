"""The search on select. It goes by the same rounds for the graft and for every null."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from nnassay.data import Item
from nnassay.lm import Edit, Scorer

_SITES = 2
_ROUNDS = ((8, 3), (24, 2), (None, 1))
"""How many items each round scores, and how many settings it keeps."""


@dataclass(frozen=True)
class Setting:
    """`strength` is α in `state + α·contrast`; None replaces the state instead."""

    donor_layer: int | None
    recipient_layer: int
    map: str | None
    strength: float | None

    @property
    def columns(self) -> dict[str, Any]:
        return vars(self) | {"mode": "replace" if self.strength is None else "add"}


class Vectors(NamedTuple):
    """What an arm has to offer: a state to put in place, and a contrast to add."""

    state: Tensor
    contrast: Tensor

    def edit(self, setting: Setting) -> Edit:
        replaces = setting.strength is None
        vector = self.state if setting.strength is None else setting.strength * self.contrast
        return Edit(setting.recipient_layer, vector.float(), replaces)


Offer = Callable[[Setting], Vectors]
"""One draw of an arm: its vectors for any layers and map."""

Site = tuple[int, float | None]
"""A recipient layer, with the way of applying that suited the own vector best there."""


@dataclass(frozen=True)
class Space:
    """What an arm may choose from. The first map is the one that the first round tries."""

    donor_layers: Sequence[int | None]
    maps: Sequence[str | None]
    sites: Sequence[Site]
    strengths: Sequence[float]


class Trials:
    """Scores settings on the select split, and keeps a row for each item scored."""

    def __init__(self, scorer: Scorer, items: Sequence[Item], columns: dict[str, Any]) -> None:
        self._scorer, self._items, self._columns = scorer, items, columns
        self.rows: list[dict[str, Any]] = []

    def rank(
        self,
        step: str,
        offers: Sequence[Offer],
        settings: Sequence[Sequence[Setting]],
        count: int | None = None,
    ) -> list[list[Setting]]:
        """Each draw's settings from best to worst, with all draws sharing the batches.

        Most settings of a null get no item right, so ties go to the likelier answers: a null's
        search then still climbs, as the graft's does.
        """
        tried = [(draw, setting) for draw, own in enumerate(settings) for setting in own]
        right, lean = self._scorer.screen([offers[d](s).edit(s) for d, s in tried], count)
        scores = {}
        for (draw, setting), hits, tie in zip(tried, right, lean.mean(axis=1), strict=True):
            # Rounded, so that the last digits, which vary with the threads, decide nothing.
            scores[draw, setting] = (-hits.sum(), -round(tie, 3))
            shared = self._columns | setting.columns
            shared |= {"step": step, "draw": draw if len(offers) > 1 else None}
            self.rows.append(shared | {"metric": "tie-break", "value": float(tie)})
            self.rows += [
                shared | {"item": item.input, "metric": "accuracy", "value": float(hit)}
                for item, hit in zip(self._items, hits, strict=False)
            ]
        return [
            [s for _, s in sorted(((draw, s) for s in own), key=scores.__getitem__)]
            for draw, own in enumerate(settings)
        ]


def narrow(trials: Trials, own: Offer, layers: Sequence[int]) -> list[Site]:
    """The layers where the recipient's own vector does best. Peaks are narrow, so all are tried."""
    settings = [Setting(i, i, "identity", strength) for i in layers for strength in (None, 1.0)]
    best: dict[int, float | None] = {}
    for setting in trials.rank("narrow", [own], [settings], _ROUNDS[1][0])[0]:
        best.setdefault(setting.recipient_layer, setting.strength)
    return list(best.items())[:_SITES]


def search(trials: Trials, offers: Sequence[Offer], space: Space) -> list[Setting]:
    """Each draw's best setting: layers first, then maps and strengths, then a run-off."""
    first = [
        Setting(donor_layer, layer, space.maps[0], strength)
        for donor_layer in space.donor_layers
        for layer, strength in space.sites
    ]
    kept = [first] * len(offers)
    for number, (count, keep) in enumerate(_ROUNDS, 1):
        if number == 2:
            kept = [list(_variants(best, space)) for best in kept]
        kept = [ranked[:keep] for ranked in trials.rank(f"round-{number}", offers, kept, count)]
    return [best[0] for best in kept]


def _variants(settings: Sequence[Setting], space: Space) -> Iterator[Setting]:
    for setting in settings:
        for kind in space.maps:
            for strength in (None, *space.strengths):
                yield replace(setting, map=kind, strength=strength)
