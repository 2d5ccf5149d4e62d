"""A language model under each arm: with an adapter, beside its base, or with other contexts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn
from transformers import PreTrainedModel

from nnassay._errors import InputError, blamed_on
from nnassay._seeds import digest
from nnassay.assays.reliance._claims import KL, MENDS, OFF, ON, SPOILS, Given, LanguageConfig
from nnassay.assays.reliance._measure import Condition, Probe, check_size, run_reliance
from nnassay.assays.reliance._switches import Mode, replicated_layers, switch_for
from nnassay.assays.reliance._tasks import PER_TOKEN, YES_OR_NO, Stratum
from nnassay.data import Item, Template
from nnassay.data.adapters import Adapter
from nnassay.data.items import Items, items_of
from nnassay.evidence import Arm
from nnassay.experiments.engine import Scored, Strata, Trial
from nnassay.experiments.language import LanguageCase, LanguageHolder
from nnassay.lm import ItemScorer, LanguageModel, Prompting, Source, check_items, source_of
from nnassay.models import Scores, in_turn
from nnassay.runs import Job, Manifest, Needs, Output, Result, Runner
from nnassay.sites import unwrap

_PROBED_ITEMS, _PROBED_BY_A_FUNCTION = 8, 32


class _AdaptedHolder(LanguageHolder):
    """A model that may be under an adapter: one from a folder, or one that it came with."""

    def __init__(self, role: str, source: Source, memory: int, adapter: Adapter | None) -> None:
        super().__init__(role, source, memory)
        self._adapter = adapter

    @property
    def language(self) -> LanguageModel:
        return self._load(self._adapted)

    def _adapted(self) -> LanguageModel:
        source = self.source
        if self._adapter:
            module = source.load(self._memory).module
            wrapper = self._adapter.put_on(module, source.name)
            # The adapter may have added tokens, or layers.
            config = module.config.get_text_config()
            source = replace(source, given=module, wrapper=wrapper, config=config)
        model = source.load(self._memory)
        model.context -= model.virtual_tokens
        return model


class _TextCondition(LanguageCase, Condition):
    """One arm on a task's items.

    Attributes:
        kl_prompting: How both models are prompted for the divergence between them.
    """

    holder: LanguageHolder
    batches_a_job = 1
    kl_prompting: Prompting

    @contextmanager
    def running(self, job: Job, needs: Needs) -> Iterator[None]:
        # A job has one batch in one mode, so what it caches serves no other.
        with super().running(job, needs), self.scorer(self.items).changed():
            yield

    def under_edits(self, edited: Mapping[Trial, Any], items: Items, split: str) -> list[Scores]:
        score = partial(super().under_edits, edited, items, split)
        return score() if self.mode is None else self.mode.run(self.model, items.read(), score)

    def record(self, scored: Scored, strata: Strata, split: str, job: Job, needs: Needs) -> Output:
        """Off stores what on is compared with, so the two models need never meet in memory."""
        ((trial, own),) = scored.items()
        items, values = strata[self.items.name], np.array(own[self.items.name].values)
        if self.arm == OFF and self.estimates:
            top = self._for_kl(items).top_tokens() if KL in self.estimates else {}
            return Output(arrays={"scores": values, **top})
        output = Output()
        for metric in self.estimates:
            alone = needs[OFF.name]["scores"]
            if metric == KL:
                counted, found = items, self._kl(items, needs[OFF.name].arrays)
            else:
                # A score that is NaN counts in both rates, and leaves both undefined.
                among = alone != (0 if metric == SPOILS else 1)
                counted, found = items[among], np.abs(values - alone)[among].tolist()
            rows = self.rows(trial, Scores(found), counted, split=split, stratum=items.name)
            output.rows += (row | {"metric": metric} for row in rows)
        return output

    def _kl(self, items: Items, base: Mapping[str, Any]) -> list[float]:
        try:
            return self._for_kl(items).kl_from(base).tolist()
        except InputError:  # an answer holds a token that the fine-tune added
            return [math.nan] * len(items)

    def _for_kl(self, items: Items) -> ItemScorer:
        return ItemScorer(self.holder.language, items.read(), self.kl_prompting, fast=self.fast)

    def _probe(self, items: Items) -> Probe:
        outputs = self.outputs(Trial(self.arm, self.seed), {items.name: items})
        where = {"stratum": items.name, "arm": self.arm.name}
        return Probe(
            outputs,
            [value for each in outputs for value in each.tolist()],
            prompts=[where | row for row in self.prompts(items)],
            notes=self.scorer(items).notes,
        )


def reliance_of_language_model(
    given: Given,
    strata: Sequence[Stratum],
    adapter: Adapter | None,
    notes: Sequence[str],
    config: LanguageConfig,
    runner: Runner,
) -> Result:
    """Models that were given by name take turns in memory."""
    check_size(sum(len(each.shown[ON]) for each in strata))
    holders, notes = _holders(given, adapter, config), list(notes)
    for stratum in strata:
        notes += stratum.notes + _compared(stratum, holders)
        for arm in _arms(stratum, holders):
            # An adapter's own tokens are known only once it is on its base.
            if not (adapter and holders.get(arm, holders[ON]) is holders[ON]):
                source = holders.get(arm, holders[ON]).source
                check_items(source, _shown(stratum, arm), Prompting.of(stratum.prompting))
    mode = None
    if OFF not in holders and not config.context:
        mode = switch_for(holders[ON].module, given.switch)
    conditions = {
        stratum.name: {
            arm: _condition(stratum, arm, holders, mode, given, config)
            for arm in _arms(stratum, holders)
        }
        for stratum in strata
    }
    if given.switch is not None and config.fast:
        notes.append(
            f"{holders[ON].name} ran on plain passes, and not on the fast path: a switch of your "
            "own may depend on the whole sequence."
        )
    named = {role: holders[arm].source for arm, (role, _) in given.models.items()}
    if given.base is not None and not _knows_every_token(named["model"], named["base"]):
        notes.append("The two models have other tokenizers, so they have no KL divergence.")
    hashes = {
        f"{kind} of the {role}": value
        for role, source in named.items()
        for kind, value in source.identity.items()
    }
    hashes |= {f"items of the stratum {each.name}": _digest(each) for each in strata}
    for each in strata if callable(given.metric) else ():
        # The user's function may read any field of an item's record.
        records = [str(dict(item.record)) for item in each.shown[ON]]
        hashes[f"fields of the stratum {each.name}"] = digest(records)
    described: dict[str, Any] = {role: source.name for role, source in named.items()}
    if config.template is None and all(each.word_pairs for each in strata):
        described["template"] = Template.DEFAULT
    manifest = Manifest(
        assay="reliance",
        config=described
        | {"adapter": adapter and str(adapter.folder)}
        | {"device": holders[ON].device, "dtype": holders[ON].dtype},
        hashes=hashes | {"adapter's config": digest(adapter and adapter.config)},
        details={"scoring": {each.name: _scoring(each, holders[ON].source) for each in strata}},
        notes=notes,
    )
    kept = [each.name for each in strata if each.kept]
    return run_reliance(given, conditions, kept, manifest, config, runner)


def _holders(
    given: Given, adapter: Adapter | None, config: LanguageConfig
) -> dict[Arm, LanguageHolder]:
    memory = config.batch_mb << 20
    holders: dict[Arm, LanguageHolder] = {
        arm: _AdaptedHolder(role, _source(role, model, config), memory, None)
        for arm, (role, model) in given.models.items()
    }
    if adapter:
        base = holders[ON].source
        if given.switch is None:
            # An adapter may rewrite weights, add tokens or repeat layers, and PEFT's own switch
            # undoes none of that. So off is the base, loaded afresh.
            holders[OFF] = holders[ON]
        source = replace(base, tokenizer=adapter.tokenizer(base.tokenizer))
        holders[ON] = _AdaptedHolder("model", source, memory, adapter)
    in_turn(list(holders.values()))
    return holders


def _source(role: str, given: Any, config: LanguageConfig) -> Source:
    """A model in memory keeps any wrapper, which the user's switch is handed."""
    outer = given[0] if isinstance(given, tuple | list) and len(given) == 2 else None
    if not isinstance(outer, nn.Module):
        return source_of(given, role, config.device, config.dtype)
    inner = unwrap(outer)
    if hasattr(type(inner), "disable_adapter"):  # a PeftMixedModel does not name its base
        inner = next((each for each in inner.modules() if isinstance(each, PreTrainedModel)), inner)
    source = source_of((inner, given[1]), role, config.device, config.dtype)
    return replace(source, wrapper=outer)


def _arms(stratum: Stratum, holders: Mapping[Arm, LanguageHolder]) -> list[Arm]:
    return [ON, OFF] if stratum.kept else list(dict.fromkeys([*stratum.shown, *holders]))


def _shown(stratum: Stratum, arm: Arm) -> list[Any]:
    return stratum.shown.get(arm, stratum.shown[OFF])


def _condition(
    stratum: Stratum,
    arm: Arm,
    holders: Mapping[Arm, LanguageHolder],
    mode: Mode | None,
    given: Given,
    config: LanguageConfig,
) -> _TextCondition:
    holder, prompting = holders.get(arm, holders[ON]), Prompting.of(stratum.prompting)
    items = items_of(list(_shown(stratum, arm)), stratum.name)
    items = items.tagged(item=[item.name for item in items.source])
    named = stratum.metric if stratum.metric == given.metric else "exact"
    match = partial(_judged, given.metric) if callable(given.metric) else named
    scoring = {"match": match, "as_choice": True, "per_length": config.per_length}
    # The fast path knows neither the user's own switch nor layers that come and go.
    plain = mode and holder is holders[ON] and (given.switch is not None or _loses_layers(holder))
    condition = _TextCondition(
        holder,
        stratum.metric,
        prompting,
        scoring | {"max_new_tokens": config.max_new_tokens},
        arm=arm,
        items=items.tagged(cluster=stratum.clusters) if stratum.clusters else items,
        config=config,
        mode=mode if arm == OFF else None,
        fast=config.fast and not plain,
    )
    condition.probed_items = _PROBED_BY_A_FUNCTION if callable(given.metric) else _PROBED_ITEMS
    if arm in (ON, OFF) and config.context and stratum.metric in YES_OR_NO:
        condition.estimates = (SPOILS, MENDS)
    if arm in (ON, OFF) and given.base is not None:
        tuned, base = holders[ON].source, holders[OFF].source
        condition.estimates = (KL,) if _knows_every_token(tuned, base) else ()
        alike = _chat_template(tuned, stratum) == _chat_template(base, stratum)
        condition.kl_prompting = prompting.model_copy(update={"chat": prompting.chat and alike})
    return condition


def _loses_layers(holder: LanguageHolder) -> bool:
    return any(replicated_layers(holder.module))


def _judged(function: Any, item: Any, text: str) -> Any:
    with blamed_on("The metric", "Correct it, and run again.", when=f"on the item {item.name!r}"):
        return function(item, text)


def _compared(stratum: Stratum, holders: Mapping[Arm, LanguageHolder]) -> list[str]:
    """Raises unless the models' scores compare. Returns a note if their prompts differ."""
    ours, notes = holders[ON].source, []
    for other in (holders[arm] for arm in _arms(stratum, holders) if arm != ON and arm in holders):
        if stratum.metric == PER_TOKEN and not _knows_every_token(ours, other.source):
            raise InputError(
                f"'{stratum.name}' is scored a token, and {ours.name} and {other.name} have other "
                "tokenizers. Give pairs or choices, or --metric f1."
            )
        if _chat_template(ours, stratum) != _chat_template(other.source, stratum):
            notes.append(
                f"The arm on and {other.name} differ in their chat templates, and each had its "
                "own. With --no-chat they see the same text, as they do for any KL divergence."
            )
    return notes


def _chat_template(source: Source, stratum: Stratum) -> Any:
    return source.codec.chat_template if stratum.prompting["chat"] else None


def _knows_every_token(tuned: Source, base: Source) -> bool:
    return (
        tuned is base or base.tokenizer.get_vocab().items() <= tuned.tokenizer.get_vocab().items()
    )


def _scoring(stratum: Stratum, source: Source) -> dict[str, bool]:
    """What the report needs to say how a stratum was scored."""
    items = stratum.shown[ON]
    generated = [isinstance(item, Item) and item.wrong is None for item in items]
    return {
        "chat": bool(_chat_template(source, stratum)),
        "generated": any(generated),
        "chosen": not all(generated),
    }


def _digest(stratum: Stratum) -> str:
    """Of all that the arm on is shown. Word pairs hash as they do in stored runs."""
    items, template = stratum.shown[ON], stratum.prompting["template"]
    if stratum.word_pairs and all(len(item.content()) == 2 for item in items):
        form = template.partition("{output}")[0].rstrip(" ")
        pairs = [(i.name, i.outputs, form.replace("{input}", i.input)) for i in items]
        return items_of(pairs, stratum.name).digest()
    return digest([(item.name, item.content()) for item in items])
