"""The test stories by stratum, and how a model is scored and switched on them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from random import Random
from typing import Any

import torch
from torch import Tensor

from nnassay.studies.store import _world as world
from nnassay.studies.store._claims import STRATA
from nnassay.studies.store._model import StoreModel
from nnassay.studies.store._training import tensors
from nnassay.studies.store._world import COLOURS, HEADS, IDS, NOTHING, WORDS, Text

Probes = dict[str, Tensor]
"""Each story's tokens and operations, and where its probed object is stated and asked for."""


def story_strata(count: int, rng: Random) -> dict[str, Probes]:
    """Each story is probed twice: for its counterfactual colour, and for its normal one."""
    strata = {}
    for objects, names in (("held-out", world.HELD_OUT), ("seen", world.SEEN)):
        known = [names[i % len(names)] for i in range(count)]
        stories = [world.colour_story(name, rng, counterfactual=True) for name in known]
        generic = [next(n for n in story.asked if n in world.GENERIC) for story in stories]
        strata[STRATA[objects, "counterfactual"]] = _probes(stories, known)
        strata[STRATA[objects, "normal"]] = _probes(stories, generic)
    return strata


def prior_probes(count: int, rng: Random) -> Probes:
    """Questions about each known object, with no story that gives the answer."""
    names = [list(world.PRIORS)[i % len(world.PRIORS)] for i in range(count)]
    return _probes([world.prior(name, rng) for name in names], names)


def among_colours(model: StoreModel, batch: Probes) -> tuple[Tensor, list[str]]:
    """Whether the likeliest of the ten colours is the right one, and which it is."""
    colours = batch["tokens"].new_tensor([IDS[colour] for colour in COLOURS])
    logits = _at(model(batch["tokens"]).logits, batch["asked"])
    said = colours[logits[:, colours].argmax(dim=1)]
    right = (said == _at(batch["tokens"], batch["asked"] + 1)).double()
    return right.masked_fill(logits.isnan().any(dim=1), torch.nan), _words(said)


def oracle(model: StoreModel, batch: Probes) -> AbstractContextManager[None]:
    return model.given(batch["operations"])


def sham(model: StoreModel, batch: Probes) -> AbstractContextManager[None]:
    """The right keys, holding the answer of the story before."""
    operations = batch["operations"].clone()
    others = _at(batch["tokens"], batch["asked"] + 1).roll(1)
    operations[:, :, 1] = torch.where(operations[:, :, 1] == NOTHING, NOTHING, others[:, None])
    return model.given(operations)


def heads(model: StoreModel, batch: Probes) -> dict[str, Any]:
    """Each head where it should act on the probed object."""
    chosen = model(batch["tokens"]).heads.argmax(dim=3)
    places = (batch["stated"], batch["stated"], batch["asked"])
    return {
        head: [_words(_at(each[:, :, i], place)) for each in (chosen, batch["operations"])]
        for i, (head, place) in enumerate(zip(HEADS, places, strict=True))
    }


def _probes(texts: Sequence[Text], names: Sequence[str]) -> Probes:
    tokens, operations = tensors(texts)
    pairs = list(zip(texts, names, strict=True))
    return {
        "tokens": tokens,
        "operations": operations,
        "stated": torch.tensor([text.stated.get(name, 0) for text, name in pairs]),
        "asked": torch.tensor([text.asked[name] for text, name in pairs]),
    }


def _at(held: Tensor, positions: Tensor) -> Tensor:
    return held[torch.arange(len(held)), positions]


def _words(ids: Tensor) -> list[str]:
    return [WORDS[i] if i < len(WORDS) else "<other>" for i in ids.tolist()]
