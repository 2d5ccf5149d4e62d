"""The study's jobs: pretrain each seed, then fine-tune each variant and put it to the assay."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import nnassay
from nnassay._seeds import derive_seed
from nnassay.assays.reliance._claims import COLUMNS, ON, REFERENCE
from nnassay.evidence import schema
from nnassay.runs import Dispatcher, Job, Manifest, Needs, Output, Result, Runner, Stage, slug
from nnassay.sites import preserved, usable_device
from nnassay.studies.store import _texts as texts
from nnassay.studies.store._claims import (
    PRETRAINED,
    PRIOR,
    STRATA,
    StoreConfig,
    Variant,
    arm_name,
    claims,
    fine_tuned,
)
from nnassay.studies.store._model import StoreModel, read
from nnassay.studies.store._page import layout
from nnassay.studies.store._texts import (
    COLOURS,
    HEADS,
    IDS,
    NOTHING,
    WORDS,
    Corpus,
    Text,
    fine_tuning,
)

_SCHEMA = schema(model=str, mode=str, **COLUMNS)


_HEAD_WEIGHT = 0.5
# Most words of a generated story are random. At a weight of 1 their noise drowns the two answers,
# and a few hundred steps do not teach which colour is whose.
_ANSWER_WEIGHT = 20

Probes = dict[str, Tensor]
"""Each story's tokens and operations, and where its probed object is stated and asked for."""


def run_study(config: StoreConfig, corpus: Corpus, runner: Runner) -> Result:
    config = config.model_copy(update={"device": usable_device(config.device)})
    manifest = Manifest(
        assay="store",
        config=config.model_dump(mode="json"),
        hashes={"corpus": corpus.digest},
        details={"vocabulary": corpus.vocabulary},
    )
    return runner.run(
        _plan(config),
        Dispatcher((config, corpus)),
        manifest=manifest,
        claims=claims(),
        schema=_SCHEMA,
        layout=layout,
    )


def _plan(config: StoreConfig) -> list[Stage]:
    def job(seed: int, number: int, variant: Variant, **needs: Job) -> Job:
        # The variants of one seed meet the same batches in the same order.
        own = derive_seed(seed, "fine-tune" if needs else "pretrain")
        key, title = f"{number:02}-{slug(variant.name)}-{seed}", f"{variant.name}, seed {seed}"
        return Job(key, title, {"seed": seed, "variant": variant}, own, needs, do=_train_and_test)

    starts = {
        seed: job(seed, 0, PRETRAINED) for seed in range(config.seed, config.seed + config.seeds)
    }
    tuned = [
        job(seed, number, variant, start=start)
        for seed, start in starts.items()
        for number, variant in enumerate(fine_tuned(config.strengths), 1)
    ]
    return [Stage("pretrain", list(starts.values())), Stage("fine-tune", tuned)]


def _train_and_test(given: tuple[StoreConfig, Corpus], job: Job, needs: Needs) -> Output:
    (config, corpus), variant, seed = given, job.params["variant"], job.params["seed"]
    rng = Random(job.seed)

    def batches(text: Callable[[Random], Text]) -> Callable[[], list[Text]]:
        return lambda: [text(rng) for _ in range(config.batch_size)]

    with preserved():
        torch.manual_seed(job.seed)
        model = StoreModel(corpus.vocabulary, config, variant)
        model.to(config.device, getattr(torch, config.dtype))
        strata = story_strata(config.stories, Random(derive_seed(seed, "test")))
        if variant != PRETRAINED:
            weights = {k: torch.from_numpy(v) for k, v in needs["start"].arrays.items()}
            model.load_state_dict(weights, strict=False)
            train(model, batches(partial(fine_tuning, corpus)), config.tune_steps, config.tune_rate)
            return Output(_rows(model, variant, strata, seed))
        train(model, batches(corpus.pretraining), config.pretrain_steps, config.pretrain_rate)
        strata[PRIOR] = prior_probes(config.stories, Random(derive_seed(seed, PRIOR)))
        arrays = {name: each.double().cpu().numpy() for name, each in model.state_dict().items()}
        return Output(_rows(model, variant, strata, seed), arrays)


def _rows(
    model: StoreModel, variant: Variant, strata: dict[str, Probes], seed: int
) -> list[dict[str, Any]]:
    """The assay's rows for one model, under the study's names. Each seed has its own stories."""
    add_on: dict[str, Any] = {"switch": nullcontext}
    if variant.strength:
        add_on = {"switch": "injection", "heads": heads}
        add_on |= {"oracle": oracle, "sham": sham}
    rows = nnassay.reliance(
        model, strata, among_colours, batch_size=256, progress=False, **add_on
    ).evidence
    if not variant.strength:
        rows = rows[rows["arm"] == ON.name].assign(role=str(REFERENCE.role))
    rows = rows.assign(
        model=variant.name,
        mode=rows["arm"],
        arm=[arm_name(variant, arm) for arm in rows["arm"]],
        metric=rows["metric"].replace("score", "accuracy"),
        seed=seed,
        item=f"{seed}-" + rows["item"],
    )
    return rows.astype(object).where(rows.notna(), None).to_dict("records")


def tensors(stories: Sequence[Text]) -> tuple[Tensor, Tensor]:
    """Padded tokens as [text, time], and the right operations as [text, time, head]."""
    tokens = np.full((len(stories), max(len(text.tokens) for text in stories)), NOTHING)
    operations = np.full((*tokens.shape, len(HEADS)), NOTHING)
    for i, text in enumerate(stories):
        tokens[i, : len(text.tokens)] = text.tokens
        for name, position in text.stated.items():
            operations[i, position, :2] = IDS[name], text.tokens[position]
            # A statement looks like a question up to here. Its read finds nothing.
            operations[i, position - 1, 2] = IDS[name]
        for name, position in text.asked.items():
            operations[i, position, 2] = IDS[name]
    return torch.from_numpy(tokens), torch.from_numpy(operations)


def train(model: StoreModel, batch: Callable[[], list[Text]], steps: int, rate: float) -> None:
    """AdamW, with the oracle's store. The rate falls to zero over the last quarter."""
    device = model.embedding.weight.device
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, 4 * (1 - step / steps))
    )
    model.train()
    for _ in range(steps):
        tokens, operations = (each.to(device) for each in tensors(batch()))
        loss = _loss(model, tokens, operations)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def _loss(model: StoreModel, tokens: Tensor, operations: Tensor) -> Tensor:
    with model.given(operations):
        logits, heads = model(tokens)
    real, answers = tokens != NOTHING, read(operations)[:, :-1] != NOTHING
    losses = cross_entropy(logits[:, :-1].mT, tokens[:, 1:], reduction="none")
    weights = real[:, 1:] + (_ANSWER_WEIGHT - 1) * answers
    loss = (weights * losses).sum() / real[:, 1:].sum()
    if heads is None:
        return loss
    mean = cross_entropy(heads[real].flatten(0, 1), operations[real].flatten())
    return loss + _HEAD_WEIGHT * len(HEADS) * mean


def story_strata(count: int, rng: Random) -> dict[str, Probes]:
    """Each story is probed twice: for its counterfactual colour, and for its normal one."""
    strata = {}
    for objects, names in (("held-out", texts.HELD_OUT), ("seen", texts.SEEN)):
        known = [names[i % len(names)] for i in range(count)]
        stories = [texts.colour_story(name, rng, counterfactual=True) for name in known]
        generic = [next(n for n in story.asked if n in texts.GENERIC) for story in stories]
        strata[STRATA[objects, "counterfactual"]] = _probes(stories, known)
        strata[STRATA[objects, "normal"]] = _probes(stories, generic)
    return strata


def prior_probes(count: int, rng: Random) -> Probes:
    """Questions about each known object, with no story that gives the answer."""
    names = [list(texts.PRIORS)[i % len(texts.PRIORS)] for i in range(count)]
    return _probes([texts.prior(name, rng) for name in names], names)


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


def _probes(stories: Sequence[Text], names: Sequence[str]) -> Probes:
    tokens, operations = tensors(stories)
    pairs = list(zip(stories, names, strict=True))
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
