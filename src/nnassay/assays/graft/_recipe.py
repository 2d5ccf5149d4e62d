"""The graft as a recipe: its fits, its staged search, its tests, and what it records of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nnassay._errors import InputError
from nnassay._seeds import derive_seed, digest
from nnassay.assays.graft import _design as arms
from nnassay.assays.graft._cases import Graft, ModelOnTask
from nnassay.assays.graft._design import MAPS, SCHEMA, GraftConfig, claims_for
from nnassay.assays.graft._page import layout
from nnassay.assays.graft._prompts import TaskPrompts
from nnassay.assays.graft._vectors import Route
from nnassay.evidence import Arm
from nnassay.experiments.bank import Bank, bank_texts
from nnassay.experiments.engine import (
    CHOSEN,
    Plan,
    Round,
    Search,
    Setting,
    chosen_for,
    chosen_in,
    run_search,
)
from nnassay.experiments.language import LanguageHolder
from nnassay.lm import ModelSource, tolerance_of
from nnassay.models import in_turn
from nnassay.runs import Job, Manifest, Needs, Output, Result, Runner, slug
from nnassay.sites import preserved

_LAYERS_KEPT = 2
_GRID_ITEMS = 16
_DOSES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SAVED = (arms.GRAFT, arms.OWN_VECTOR)


def run_grafts(
    pairs: Sequence[tuple[ModelSource, ModelSource]],
    tasks: Sequence[TaskPrompts],
    config: GraftConfig,
    runner: Runner,
) -> Result:
    with preserved():
        texts = bank_texts(config.template, config.seed)
        holders, held_pairs = _holders(pairs, config)
        for pair in held_pairs:
            _Space(*pair, config)
        on_task = {}
        for holder in holders:
            bank = Bank(holder.source, texts)
            on_task[holder] = [ModelOnTask(holder, bank, task) for task in tasks]
        grafts = [
            Graft(*each) for d, r in held_pairs for each in zip(on_task[d], on_task[r], strict=True)
        ]
        hashes, probes, tolerances = {}, {}, {}
        # Last to first, which leaves loaded the model that the first job needs.
        for holder in reversed(holders):
            hashes[holder], first = holder.hashes(), on_task[holder][0]
            probes[f"the model {holder.name}"] = first.probe()
            with holder.running():
                tolerances[holder] = tolerance_of(holder.language, first.preflight_texts[0])
        if runner.elsewhere:
            holders[0].release()
        claims = [
            claim
            for each in grafts
            for claim in claims_for(
                each.where,
                config.margin,
                *(tolerances[m.holder] for m in (each.donor, each.recipient)),
            )
        ]
        manifest = _manifest(grafts, held_pairs, on_task, hashes, probes, digest(texts))
        try:
            plan = _plan(grafts, on_task)
            return plan.run(runner, manifest=manifest, claims=claims, schema=SCHEMA, layout=layout)
        finally:
            for holder in holders:
                holder.release()


def _holders(
    pairs: Sequence[tuple[ModelSource, ModelSource]], config: GraftConfig
) -> tuple[list[LanguageHolder], list[tuple[LanguageHolder, LanguageHolder]]]:
    """Each model once, and each pair. Only one model is ever in memory."""
    known: dict[object, LanguageHolder] = {}

    def held(given: ModelSource, role: str) -> LanguageHolder:
        key = tuple(map(id, given)) if isinstance(given, tuple | list) else str(given)
        if key not in known:
            placement = config.device, config.dtype, config.batch_mb << 20
            known[key] = LanguageHolder.named(given, role, *placement)
        return known[key]

    held_pairs = dict.fromkeys((held(d, "donor"), held(r, "recipient")) for d, r in pairs)
    in_turn(holders := list(known.values()))
    return holders, list(held_pairs)


class _Space:
    """The layers and maps that one pair's searches may choose from."""

    def __init__(
        self, donor: LanguageHolder, recipient: LanguageHolder, config: GraftConfig
    ) -> None:
        self.config, self.is_own_donor = config, donor is recipient
        self.depth = recipient.source.depth
        self.donor_layers = _layers(donor, config.donor_layers, "donor")
        self.recipient_layers = _layers(recipient, config.recipient_layers, "recipient")
        widths = donor.source.width, recipient.source.width
        possible = [kind for kind in MAPS if kind != "identity" or widths[0] == widths[1]]
        if not set(config.maps or ()) <= set(possible):
            raise InputError(
                f"The identity map needs equal widths, and the donor has {widths[0]} to the "
                f"recipient's {widths[1]}. Use {', '.join(possible)}."
            )
        self.maps = [kind for kind in possible if kind in (config.maps or possible)]

    def narrow(self, case: Graft, job: Job, needs: Needs) -> Output:
        """The layers where the recipient's own vector does best, each with its better way there.

        Peaks are narrow, so every layer is tried.
        """
        routes = [Route(layer, layer, "identity") for layer in self.recipient_layers]
        settings = [route.at(strength) for route in routes for strength in (None, 1.0)]
        rounds = Round("narrow-1", 4, 15), Round("narrow-2", 8, 8), Round("narrow-3", 24, 8)
        search = _on_select(case, settings, *rounds)
        (ranked,), rows = run_search(case, case.trials(arms.OWN_VECTOR, job, needs), search)
        best: dict[int, float | None] = {}
        for setting in (each.trial.setting for each in ranked):
            best.setdefault(setting["recipient_layer"], setting["strength"])
        return Output(rows, facts={"sites": list(best.items())[:_LAYERS_KEPT]})

    def search(self, case: Graft, arm: Arm, needs: Needs) -> Search:
        """Successive halving: of layers by the first map, and then of maps and strengths."""
        layers: Sequence[int | None] = self.donor_layers
        maps: Sequence[str | None] = self.maps
        if arm == arms.OWN_VECTOR:
            # The recipient is its own donor, so that a graft into itself is exactly this arm.
            layers, maps = layers if self.is_own_donor else range(self.depth), ["identity"]
        elif arm == arms.INTERCEPT:
            layers, maps = [None], [None]

        def variants(setting: Setting) -> Iterator[Setting]:
            for kind in maps:
                yield from map(
                    Route.of(setting)._replace(map=kind).at, (None, *self.config.strengths)
                )

        sites = needs["narrow"].facts["sites"]
        first = [Route(layer, there, maps[0]).at(way) for layer in layers for there, way in sites]
        rounds = (
            Round("layers-1", 2, 12),
            Round("layers-2", 4, 6),
            Round("layers-3", 8, 3),
            # Where the first map does poorly, its best pair of layers may not be another map's.
            Round("maps-1", 3, 12, variants),
            Round("maps-2", 6, 6),
            Round("maps-3", 12, 3),
            Round("maps-4", 24, 2),
            Round("maps-5", None, 1),
        )
        return _on_select(case, first, *rounds)

    def grid(self, case: Graft, needs: Needs) -> Search:
        """Every donor layer into every other, by the first map at the chosen strength."""
        strength = chosen_in(needs["graft"])[0]["strength"]
        settings = [
            Route(donor_layer, layer, self.maps[0]).at(strength)
            for layer in self.recipient_layers
            for donor_layer in self.donor_layers
        ]
        return _on_select(case, settings, Round("grid", _GRID_ITEMS, 1))

    def dose(self, case: Graft, needs: Needs) -> Search:
        """The contrast added at a range of strengths, by an arm's chosen layers and map."""
        route = Route.of(chosen_in(needs[CHOSEN])[0])
        settings = [route.at(strength) for strength in sorted({*_DOSES, *self.config.strengths})]
        return _on_select(case, settings, Round("dose", None, 1))


def _layers(holder: LanguageHolder, wanted: Sequence[int] | None, role: str) -> Sequence[int]:
    depth = holder.source.depth
    if strays := [layer for layer in wanted or () if not 0 <= layer < depth]:
        raise InputError(
            f"The {role} layer {strays[0]} is out of range: {holder.name} has layers 0 to "
            f"{depth - 1}. Name one of those, or none to search them all."
        )
    return wanted or range(depth)


def _on_select(case: Graft, settings: Sequence[Setting], *rounds: Round) -> Search:
    return Search(settings, rounds, {case.where["task"]: case.recipient.select})


def _plan(grafts: Sequence[Graft], on_task: Mapping[LanguageHolder, Sequence[ModelOnTask]]) -> Plan:
    """Each job touches one model, and those of a stage are sorted by it."""
    plan = Plan("fit", "narrow", "select", "test")
    fits: dict[ModelOnTask, dict[str, Job]] = {}
    for m, (holder, cases) in enumerate(on_task.items(), 1):
        job = Job(f"model{m}-bank", f"{holder.name} on the bank", {})
        bank = plan.add("fit", job, cases[0], ModelOnTask.bank_states)
        for t, case in enumerate(cases, 1):
            checked = [
                {**each.columns, **arm.columns, "stratum": each.where["task"]}
                for each in grafts
                for arm, part in ((arms.DONOR_NO_OP, each.donor), (arms.NO_OP, each.recipient))
                if part is case
            ]
            title = f"{holder.name} on {case.prompts.task.name}"
            params = {"checked": checked, "donor": any(each.donor is case for each in grafts)}
            job = Job(f"model{m}-task{t}-vectors", title, params)
            fits[case] = {"": plan.add("fit", job, case, ModelOnTask.task_vectors), " bank": bank}
    for number, each in enumerate(grafts, 1):
        parts = {"donor": each.donor, "recipient": each.recipient}
        needs = {part + kind: job for part, of in parts.items() for kind, job in fits[of].items()}
        _add_graft(plan, each, number, len(grafts), needs)
    order = list(on_task)
    # Going back and forth lets each stage start with the model that is already loaded.
    for stage in ("narrow", "select", "test"):
        plan.sort(stage, lambda case: order.index(case.model.holder), reverse=stage != "select")
    return plan


def _add_graft(plan: Plan, case: Graft, number: int, total: int, fitted: dict[str, Job]) -> None:
    config, task = case.prompts.config, case.prompts.task
    space = _Space(case.donor.holder, case.recipient.holder, config)
    label = f"{task.name} ({number} of {total})" if total > 1 else task.name
    own = {"recipient": fitted["recipient"]}

    def job(do: str, name: str, needs: Mapping[str, Job], *, keep: bool = False) -> Job:
        key = slug(str(number), task.name, f"{do} {name}")
        seed = derive_seed(config.seed, task.digest, name)
        return Job(key, f"{label}, {name}", {}, seed, needs, keep)

    def test(name: str, tested: Sequence[Arm], needs: Mapping[str, Job], on: Graft = case) -> None:
        few = tested[0] in (arms.FEW_SHOT, arms.DONOR_FEW_SHOT)
        items = on.model.few_shot_test if few else on.model.test
        plan.score("test", job("test", name, needs), on, tested, {task.name: items})

    # This key must change with the rounds. A folder is then redone, and never mixes two searches.
    narrow = plan.add("narrow", job("halve", "recipient layers", own), case, space.narrow)
    searched = [replace(a, draws=config.draws) if a in arms.RANDOM else a for a in arms.SEARCHED]
    chosen = {}
    for arm in searched:
        search = job("", arm.name, fitted | {"narrow": narrow}, keep=arm in _SAVED)
        chosen[arm] = plan.search("select", search, case, arm, partial(space.search, case, arm))
    # These describe the choice, on select, and take no part in it.
    if config.full_grid:
        grid = job("grid", "layer by layer", fitted | {"graft": chosen[arms.GRAFT]})
        plan.search("test", grid, case, arms.GRAFT, partial(space.grid, case))
    for arm in _SAVED:
        dose = job("dose", f"{arm.name} by strength", own | {CHOSEN: chosen[arm]})
        plan.search("test", dose, case, arm, partial(space.dose, case))
    for arm in (arms.FEW_SHOT, arms.CONSTANT):
        test(arm.name, [arm], own)
    # Arms of one draw are too few tokens for passes of their own.
    single = {arm: search for arm, search in chosen.items() if arm.draws is None}
    single[arms.SHUFFLED_QUERY] = chosen[arms.GRAFT]
    if case.donor.holder.source.depth > 1:
        single[arms.SHUFFLED_LAYER] = chosen[arms.GRAFT]
    donor = {"donor": fitted["donor"]}
    searches = {chosen_for(arm): search for arm, search in single.items()}
    test("arms of one draw", [arms.ZERO_SHOT, *single], own | donor | searches)
    for arm in searched:
        if arm.draws:
            test(arm.name, [arm], own | {CHOSEN: chosen[arm]})
    for arm in (arms.DONOR_FEW_SHOT, arms.DONOR_ZERO_SHOT):
        test(arm.name, [arm], donor, replace(case, scored="donor"))


def _manifest(
    grafts: Sequence[Graft],
    pairs: Sequence[tuple[LanguageHolder, LanguageHolder]],
    on_task: Mapping[LanguageHolder, Sequence[ModelOnTask]],
    model_hashes: Mapping[LanguageHolder, Mapping[str, str]],
    probes: dict[str, Any],
    bank_hash: str,
) -> Manifest:
    cases = [case for own in on_task.values() for case in own]
    tasks = [case.prompts.task for case in next(iter(on_task.values()))]
    hashes = {"bank of task-free texts": bank_hash}
    hashes |= {f"data of the task {task.name}": task.digest for task in tasks}
    for pair in pairs:
        for part, holder in zip(("donor", "recipient"), pair, strict=True):
            hashes |= {
                f"{k} of the {part} {holder.name}": v for k, v in model_hashes[holder].items()
            }
    # Released folders lack `full_grid`, and must not be taken for another run.
    config = grafts[0].prompts.config
    return Manifest(
        assay="graft",
        config={
            "donor": [donor.name for donor, _ in pairs],
            "recipient": [recipient.name for _, recipient in pairs],
            "task": [task.name for task in tasks],
            **config.model_dump(mode="json", exclude=None if config.full_grid else {"full_grid"}),
            "device": sorted({holder.device for holder in on_task}),
            "dtype": sorted({holder.dtype for holder in on_task}),
        },
        hashes=hashes,
        probes=probes,
        details={"cases": list(map(_details, grafts)), "prompts": list(_prompts(cases))},
        notes=list(dict.fromkeys(_notes(cases, grafts))),
    )


def _details(case: Graft) -> dict[str, Any]:
    split = case.prompts.split
    return case.where | {
        "fit": len(split.fit),
        "select": len(split.select),
        "test": len(split.test),
        "unused": split.unused,
        "bank rows": int(case.bank_rows(case.donor, case.recipient).sum()),
        "bank tasks left out": ", ".join(case.prompts.left_out),
        "unrelated task": case.prompts.unrelated.name,
    }


def _prompts(cases: Sequence[ModelOnTask]) -> Iterator[dict[str, str]]:
    for case in cases:
        names = case.holder.source.codec.names
        for kind, asked in (("zero-shot", case.test), ("few-shot", case.few_shot_test)):
            yield {
                "model": case.holder.name,
                "task": case.prompts.task.name,
                "prompt": kind,
                "tokens": " ".join(names(asked.source[0].prompt)),
                "answer": " ".join(names(asked.source[0].spellings[0])),
            }


def _notes(cases: Sequence[ModelOnTask], grafts: Sequence[Graft]) -> Iterator[str]:
    for task, split in ((case.prompts.task, case.prompts.split) for case in cases):
        yield from task.notes
        yield (
            f"{task.name}: {len(split.fit)} items went to fit, {len(split.select)} to "
            f"select and {len(split.test)} to test; {split.unused} went unused."
        )
        if any(item.stratum for item in task.items):
            yield f"{task.name}: its strata were pooled. To judge them apart, give each a file."
    for case in cases:
        name, fits = case.holder.name, case.bank.fits
        if not fits.all():
            yield (
                f"{(~fits).sum()} of the bank's {len(fits)} rows lie past the context of {name}, "
                "and were not used."
            )
        unknown = case.holder.source.tokenizer.unk_token_id
        if lost := sum(all(unknown in each for each in q.spellings) for q in case.test.source):
            yield (
                f"The tokenizer of {name} cannot spell {lost} of the test answers of "
                f"{case.prompts.task.name}, which therefore count as wrong."
            )
    for each in grafts:
        rows, donor = _details(each)["bank rows"], each.donor.holder
        if rows < donor.source.width:
            yield (
                f"The maps are fitted on {rows} rows, fewer than the width of {donor.name} "
                f"({donor.source.width}), so a failure to transfer may be the map's."
            )
