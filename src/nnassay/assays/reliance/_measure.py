"""Scores each arm on each stratum, after a preflight of the switch. Any module comes this way."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from nnassay._errors import InputError, blamed_on
from nnassay._seeds import derive_seed
from nnassay.assays.reliance import _claims as claims
from nnassay.assays.reliance._claims import OFF, ON, ORACLE, SHAM, Given, RelianceConfig
from nnassay.assays.reliance._page import layout
from nnassay.assays.reliance._switches import Mode, switch_for, switch_notes
from nnassay.data.items import Items, items_of
from nnassay.evidence import Arm, schema
from nnassay.experiments.engine import (
    ModuleCase,
    Plan,
    Scored,
    Strata,
    Trial,
    default_metric,
    seed_torch,
)
from nnassay.models import Holder, Scores, as_array, code_hash, differ, item_texts, scores_of
from nnassay.runs import Job, Manifest, Needs, Output, Result, Runner, slug
from nnassay.sites import place_of, preserved, weights_hash
from nnassay.verdicts import Claim

_SWITCH_JOB = Job("0-switch", "the switch", {})
_FEW_ITEMS = 3


@dataclass
class Probe:
    """What one arm did on some items.

    Attributes:
        outputs: Sketches of its logits, and then its scores.
        numbers: What a run that resumes must give again.
        heads: The names of the heads that it measures.
        prompts: The first item as the model saw it, if it is text.
    """

    outputs: list[Tensor]
    numbers: list[float]
    heads: list[str] = field(default_factory=list)
    prompts: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Condition(ModuleCase):
    """One arm on one stratum: its model and items, and the mode that each batch is scored in.

    Attributes:
        estimates: The further metrics that its jobs record, given the artifacts of `off`.
    """

    holder: Holder
    batches_a_job = 32
    probed_items = 64
    estimates: Sequence[str] = ()

    def __init__(
        self,
        holder: Holder,
        function: Callable[[Any, Any], Any],
        metric: str,
        *,
        arm: Arm,
        items: Items,
        config: RelianceConfig,
        mode: Mode | None = None,
        heads: Callable[[Any, Any], Any] | None = None,
        fast: bool = True,
    ) -> None:
        seed, size = config.seed, config.batch_size
        super().__init__(
            holder, function, metric, seed=seed, batch_size=size, fast=fast, guarded=False
        )
        self.arm, self.items, self.mode, self._heads = arm, items, mode, heads

    @property
    def parts(self) -> Iterator[Items]:
        """The items of each of its jobs."""
        return self.items.parts(self.batches_a_job * self.batch_size)

    def call_metric(self, model: Any, given: Any, batch: Items) -> Scores:
        return self._call("metric", self.function, scores_of, given, batch)

    def record(self, scored: Scored, strata: Strata, split: str, job: Job, needs: Needs) -> Output:
        output = Output()
        for batch, heads in self._head_scores(strata[self.items.name]):
            for head, scores in heads.items():
                where = {"split": split, "stratum": batch.name, "head": head}
                rows = self.rows(next(iter(scored)), scores, batch, **where)
                output.rows += (row | {"metric": claims.HEAD_ACCURACY} for row in rows)
        return output

    def probe(self, items: Items) -> Probe:
        """Runs the arm outside any job."""
        with self.running(_SWITCH_JOB, {}):
            return self._probe(items)

    def _probe(self, items: Items) -> Probe:
        outputs = self.outputs(Trial(self.arm, self.seed), {items.name: items})
        heads = [each for _, each in self._head_scores(items)]
        *sketches, scores = outputs
        numbers = [*scores.tolist(), sum(float(each.abs().mean()) for each in sketches)]
        numbers += (value for each in heads for own in each.values() for value in own.values)
        return Probe(outputs, numbers, list(heads[0]) if heads else [])

    def _head_scores(self, items: Items) -> Iterator[tuple[Items, dict[str, Scores]]]:
        if self._heads is None:
            return
        for batch in items.parts(self.batch_size):
            seed_torch(self._seed_of(batch))
            given = batch.read(place_of(self.model)[0])
            yield batch, self._call("heads function", self._heads, _head_scores, given, batch)

    def _call(
        self,
        name: str,
        function: Callable[[Any, Any], Any],
        read: Callable[[Any, int], Any],
        given: Any,
        batch: Items,
    ) -> Any:
        """The user's function on a batch. The mode gets the very same batch, and may change it."""
        first, last = batch.indices[[0, -1]]
        when = f"in the arm '{self.arm.name}', on items {first} to {last} of the stratum"

        def call() -> Any:
            # A mode that draws random numbers must not unpair a metric that does.
            seed_torch(self._seed_of(batch))
            fix = "Correct it, and run again."
            with blamed_on(f"The {name}", fix, when=f"{when} '{batch.name}'"):
                return read(function(self.model, given), len(batch))

        if self.mode is None:
            return call()
        if self.mode.mismatched:
            others = self.items[self._partners[batch.indices]]
            return self.mode.run(self.model, others.read(place_of(self.model)[0]), call)
        return self.mode.run(self.model, given, call)

    def _seed_of(self, batch: Items) -> int:
        return derive_seed(self.seed, batch.name, int(batch.indices[0]))

    @cached_property
    def _partners(self) -> NDArray[np.int64]:
        """For each item, another: the next in a random cycle."""
        rng = np.random.default_rng(derive_seed(self.seed, self.items.name, "sham"))
        order = rng.permutation(len(self.items))
        return np.roll(order, 1)[order.argsort()]


Conditions = Mapping[str, Mapping[Arm, Condition]]
"""By stratum and arm."""


def reliance_of_module(
    given: Given, strata: Any, keep: Any, config: RelianceConfig, runner: Runner
) -> Result:
    """For any module, with the user's own items, metric and switch."""
    claimed, kept = _named(strata, "strata"), _named({} if keep is None else keep, "keep sets")
    claims.check_strata(claimed, kept)
    if not (given.metric is None or callable(given.metric)):
        raise InputError(
            f"The metric is {given.metric!r}. Give a function of (model, batch), or None for "
            "accuracy; the switch is the next argument."
        )
    holders = {arm: _holder(*each, config) for arm, each in given.models.items()}
    modes = _modes(given)
    # Heads are measured with the right content, so that earlier mistakes do not compound.
    with_heads = ORACLE if ORACLE in modes else ON
    scoring = (default_metric, "accuracy") if given.metric is None else (given.metric, "score")
    items = {name: items_of(each, name) for name, each in (claimed | kept).items()}
    check_size(sum(map(len, items.values())))
    conditions = {}
    for name, own in items.items():
        numbered = own.tagged(item=list(map(str, own.indices)))
        conditions[name] = {
            arm: Condition(
                holders.get(arm, holders[ON]),
                *scoring,
                arm=arm,
                items=numbered,
                config=config,
                mode=modes.get(arm),
                heads=given.heads if arm == with_heads and name in claimed else None,
            )
            for arm in ((ON, OFF) if name in kept else (*holders, *modes))
        }
    base = {"base": holders[OFF].name} if OFF in holders else {}
    manifest = Manifest(
        assay="reliance",
        config={"model": holders[ON].name, **base},
        hashes={f"items of the stratum {name}": each.digest() for name, each in items.items()},
    )
    return run_reliance(given, conditions, list(kept), manifest, config, runner)


def check_size(items: int) -> None:
    if items > claims.MAX_ITEMS:
        raise InputError(
            f"The strata hold {items:,} items, and the limit is {claims.MAX_ITEMS:,}. Sample."
        )


def run_reliance(
    given: Given,
    conditions: Conditions,
    kept: Sequence[str],
    manifest: Manifest,
    config: RelianceConfig,
    runner: Runner,
) -> Result:
    """Checks the switch, and scores every arm. `manifest` holds what is known of the inputs."""
    # The jobs go arm by arm, since each arm's model may have to make room for the next.
    order = dict.fromkeys((OFF, *claims.ARMS))
    queue = [own[arm] for arm in order for own in conditions.values() if arm in own]
    for mode in (each.mode for each in queue):
        if runner.elsewhere and mode and not mode.follows_model:
            raise InputError(
                f"Each worker has a copy of the model, which the {mode.name} would not reach. Let "
                "it take the model as its argument, or use one local worker."
            )
    holders = list(dict.fromkeys(each.holder for each in queue))
    try:
        with preserved():
            probes, hashes = _preflight(conditions, queue[::-1], thorough=runner.out is not None)
            why_idle = _why_idle(given, conditions, probes, hashes)
            manifest = _completed(manifest, given, conditions, kept, probes, hashes, config)
            if runner.out is None:
                # The probe was too short to vouch for a folder that the result is saved to.
                manifest = manifest.model_copy(update={"probes": {}})
            for holder in holders if runner.elsewhere else ():
                holder.release()
            clustered = any("cluster" in each.items.tags for each in queue)
            return _plan(conditions, queue, why_idle).run(
                runner,
                manifest=manifest,
                claims=list(_claims(conditions, kept, probes, config)),
                schema=schema(**claims.COLUMNS, **({"cluster": str} if clustered else {})),
                layout=layout,
            )
    finally:
        for holder in holders:
            holder.release()


def _named(strata: Any, what: str) -> dict[str, Any]:
    if not isinstance(strata, Mapping):
        raise InputError(
            f"The {what} must map names to items, as in {{'all': items}}. To score a language "
            "model on tasks, give the pair (model, tokenizer)."
        )
    return {str(name): items for name, items in strata.items()}


def _holder(role: str, model: Any, config: RelianceConfig) -> Holder:
    if not isinstance(model, nn.Module):
        raise InputError(
            f"The {role} is a {type(model).__name__}. Give every model as a torch module, or every "
            "model as a language model's name, folder or (model, tokenizer) pair."
        )
    return Holder.of(model, role, config.device, config.dtype)


def _modes(given: Given) -> dict[Arm, Mode]:
    modes = {OFF: switch_for(given.model, given.switch)} if given.base is None else {}
    if given.oracle is not None:
        modes[ORACLE] = Mode("oracle", given.oracle)
    if given.sham is True:
        if given.oracle is None or not modes[ORACLE].takes_batch:
            raise InputError(
                "sham=True gives the oracle other items, so it needs an oracle(model, batch). "
                "Give one, or a sham of your own."
            )
        modes[SHAM] = Mode("oracle", given.oracle, mismatched=True)
    elif given.sham:
        modes[SHAM] = Mode("sham", given.sham)
    return modes


def _preflight(
    conditions: Conditions, queue: Sequence[Condition], *, thorough: bool
) -> tuple[dict[Condition, Probe], dict[Holder, str]]:
    """Runs each arm on items from across each stratum, so that a fault stops the run at once.

    Returns:
        The probes, and the hash of each model's weights.
    """
    first = next(iter(conditions.values()))
    on, few = first[ON], first[ON].items[:_FEW_ITEMS]
    before = on.probe(few).outputs if any(each.mode for each in queue) else []
    probes, hashes = {}, {}
    for each in queue:
        if each.holder not in hashes:
            hashes[each.holder] = weights_hash(each.holder.module)
        probes[each] = each.probe(each.items.spread(each.probed_items if thorough else _FEW_ITEMS))
        if each.mode and each in first.values() and differ(before, on.probe(few).outputs):
            raise InputError(
                f"The model gives other outputs after the {each.mode.name} than before it. Make "
                "it undo its change on the way out; or if the model samples with a generator "
                "other than torch's own, seed that in the metric."
            )
    return probes, hashes


def _why_idle(
    given: Given,
    conditions: Conditions,
    probes: Mapping[Condition, Probe],
    hashes: Mapping[Holder, str],
) -> str | None:
    """None if on and off differ in any logit or score of any item. It stops at the first."""
    pairs = [(own[ON], own[OFF]) for own in conditions.values()]
    if any(differ(probes[on].outputs, probes[off].outputs) for on, off in pairs):
        return None
    copied = len({hashes[each.holder] for each in pairs[0]}) == 1
    # Checkpoints that take turns in memory would be loaded again for each part, to no purpose.
    for on, off in () if copied and isinstance(given.base, str | os.PathLike) else pairs:
        for ours, theirs in zip(on.parts, off.parts, strict=True):
            if differ(on.probe(ours).outputs, off.probe(theirs).outputs):
                return None
    if given.base is None:
        return "switching the add-on off changes no logit"
    if copied:
        return "the model is a copy of its base: they have the same weights, and no logit differs"
    return "the model is as good as a copy of its base: no logit differs"


def _completed(
    manifest: Manifest,
    given: Given,
    conditions: Conditions,
    kept: Sequence[str],
    probes: Mapping[Condition, Probe],
    weights: Mapping[Holder, str],
    config: RelianceConfig,
) -> Manifest:
    ordered = [own[arm] for own in conditions.values() for arm in claims.ARMS if arm in own]
    functions = ("metric", "switch", "oracle", "sham", "heads")
    hashes = {f"code of the {name}": code_hash(getattr(given, name)) for name in functions}
    owners = {each.holder: each.arm for each in reversed(ordered)}
    hashes |= {f"weights of the arm {owners[each].name}": weights[each] for each in weights}
    numbers: dict[str, list[float | None]] = {}
    for each in ordered:
        numbers.setdefault(f"the arm {each.arm.name}", []).extend(probes[each].numbers)
    arms, off = {each.arm for each in ordered}, ordered[1]
    notes = [note for each in ordered for note in probes[each].notes]
    notes += switch_notes(off.model) if off.mode and given.switch is None else []
    return Manifest(
        assay=manifest.assay,
        config=config.model_dump(mode="json")
        | manifest.config
        | {"strata": list(conditions), "keep": list(kept), "metric": off.metric}
        | {"arms": [arm.name for arm in claims.ARMS if arm in arms]},
        hashes=manifest.hashes | hashes,
        probes=numbers,
        details=manifest.details
        | {"prompts": [row for each in ordered for row in probes[each].prompts]},
        notes=list(dict.fromkeys([*manifest.notes, *notes])),
    )


def _claims(
    conditions: Conditions,
    kept: Sequence[str],
    probes: Mapping[Condition, Probe],
    config: RelianceConfig,
) -> Iterator[Claim]:
    for stratum, own in conditions.items():
        if stratum in kept:
            yield claims.retains(stratum, own[ON].metric, config.retain_margin)
        else:
            yield from claims.diagnosis(stratum, own, own[ON].metric, config.margin)
        yield from (claims.estimate(name, stratum) for name in own[ON].estimates)
        for arm, each in own.items():
            for head in probes[each].heads:
                yield claims.estimate(claims.HEAD_ACCURACY, stratum, arm, head)


def _plan(conditions: Conditions, queue: Sequence[Condition], why_idle: str | None) -> Plan:
    plan = Plan("preflight", "baseline", "test")
    plan.add("preflight", _SWITCH_JOB, queue[0], partial(_idle_rows, list(conditions), why_idle))
    numbers = {stratum: number for number, stratum in enumerate(conditions, 1)}
    baselines: dict[tuple[str, int], Job] = {}
    for each in queue:
        arm, stratum = each.arm, each.items.name
        for part in each.parts:
            start = int(part.indices[0])
            key = f"{numbers[stratum]:03}-{slug(stratum, arm.name)}-{start:07}"
            which = f", items {start:,} on" if len(part) < len(each.items) else ""
            needs = {OFF.name: baselines[stratum, start]} if arm == ON and each.estimates else {}
            job = Job(key, f"{stratum}, {arm.name}{which}", {}, needs=needs)
            job = plan.score(
                "baseline" if arm == OFF else "test", job, each, [arm], {stratum: part}
            )
            baselines.setdefault((stratum, start), job)
    return plan


def _idle_rows(strata: Sequence[str], why: str | None, *_: Any) -> Output:
    row = OFF.columns | {"metric": claims.IDLE, "value": float(why is not None), "note": why}
    return Output([row | {"stratum": name} for name in strata])


def _head_scores(returned: Any, count: int) -> dict[str, Scores]:
    """From each head's name to its outputs (or logits) and the right ones."""
    pairs = isinstance(returned, Mapping) and all(
        isinstance(pair, tuple | list) and len(pair) == 2 for pair in returned.values()
    )
    if not pairs or not returned:
        raise InputError(
            "The heads function must return a dictionary from each head's name to a pair: its "
            "outputs for the batch, and the right ones."
        )
    return {
        str(name): _matches(said, expected, count, f"The head '{name}'")
        for name, (said, expected) in returned.items()
    }


def _matches(said: Any, expected: Any, count: int, who: str) -> Scores:
    said, expected, broken = as_array(said), as_array(expected), np.zeros(count, dtype=bool)
    if said.ndim == 2 and said.dtype.kind == "f" and len(said) == count:
        said, broken = said.argmax(axis=1), np.isnan(said).any(axis=1)
    texts = {"said": item_texts(said, count, who), "expected": item_texts(expected, count, who)}
    if (said.dtype.kind in "biuf") != (expected.dtype.kind in "biuf"):
        raise InputError(
            f"{who} gave {texts['said'][0]!r} where {texts['expected'][0]!r} is right. Give both "
            "as class numbers, or both as names."
        )
    return Scores(np.where(broken, np.nan, said == expected).tolist(), texts)
