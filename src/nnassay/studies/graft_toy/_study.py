"""Trains the models as jobs of the run, and hands each pair of them to the assay."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product

import torch

from nnassay._seeds import derive_seed
from nnassay.assays.graft.activations import _design as arms
from nnassay.assays.graft.activations._design import CROSSED, MATCHED, Claims
from nnassay.assays.graft.activations._pair import (
    DONOR,
    RECIPIENT,
    UNRELATED,
    Metric,
    Setup,
    opened,
    strata_of,
)
from nnassay.assays.graft.activations._preflight import applicable_arms
from nnassay.assays.graft.activations._recipe import (
    STAGES,
    ActivationGraft,
    add_graft,
    manifest_for,
)
from nnassay.experiments.engine import Plan
from nnassay.runs import Job, Needs, Output, Result, Runner, slug
from nnassay.sites import Site, preserved, usable_device
from nnassay.studies.graft_toy import _programs
from nnassay.studies.graft_toy._design import ToyConfig
from nnassay.studies.graft_toy._model import Transformer, train
from nnassay.studies.graft_toy._page import layout
from nnassay.verdicts import Claim

_SITE = Site("blocks.0")
_ROLES = (DONOR, RECIPIENT, UNRELATED)
_SAME, _DIFFERENT = "same initialization", "different initializations"
_KINDS = {_SAME: MATCHED, _DIFFERENT: CROSSED}
_TRAINED = 0.95


def run_study(config: ToyConfig, runner: Runner) -> Result:
    starts, plan, setup = range(1, config.seeds + 1), Plan("models", *STAGES), _setup(config)
    trainings = {
        each: plan.add("models", _training(config, *each), None, partial(_trained, config))
        for each in product(_ROLES, starts)
    }
    # What can run depends on the networks' layout alone, so untrained ones stand in.
    stand_ins = {role: _placed(_untrained(config, i), config) for i, role in enumerate(_ROLES)}
    with opened(stand_ins, setup, config.seed) as pair:
        applicable = applicable_arms(pair)
        names = {DONOR: f"D1 to D{config.seeds}", RECIPIENT: f"R1 to R{config.seeds}"}
        manifest = manifest_for("graft-toy", pair, applicable, names, {})
        for d, r in product(starts, repeat=2):
            columns = {
                "donor": f"D{d}",
                "recipient": f"R{r}",
                "pairs": _SAME if d == r else _DIFFERENT,
            }
            making = {role: trainings[role, r if role == RECIPIENT else d] for role in _ROLES}
            case = ActivationGraft(partial(_loaded, config), setup, applicable, columns, making)
            add_graft(plan, case, pair, f"D{d} to R{r}", rescue=r == 1)
    claims = [*Claims(applicable, config, "accuracy", _KINDS, seen_split=True), *_are_trained()]
    return plan.run(runner, manifest=manifest, claims=claims, schema=arms.SCHEMA, layout=layout)


def _trained(config: ToyConfig, _: None, job: Job, needs: Needs) -> Output:
    """In float32, whatever dtype the grafts then run in."""
    if job.params["role"] == RECIPIENT:
        programs = _programs.stratum(with_omega=False, held_out=False)
    else:
        skill = _programs.OMEGA if job.params["role"] == DONOR else _programs.PSI
        programs = _programs.programs(skill, held_out=False)
    model = _untrained(config, job.params["start"]).to(usable_device(config.device))
    train(model, programs, config.steps, job.seed)
    return Output(arrays={name: t.cpu().numpy() for name, t in model.state_dict().items()})


def _loaded(config: ToyConfig, needs: Needs) -> Mapping[str, Transformer]:
    models = {role: _untrained(config, 0) for role in _ROLES}
    for role, model in models.items():
        model.load_state_dict({name: torch.tensor(a) for name, a in needs[role].arrays.items()})
    return {role: _placed(model, config) for role, model in models.items()}


def _setup(config: ToyConfig) -> Setup:
    """Maps are fitted on training programs. Select and test share out the held-out ones."""

    def splits(*, with_omega: bool) -> dict[str, _programs.Programs]:
        tokens, results = _programs.stratum(with_omega=with_omega, held_out=True)
        cut = len(tokens) // 3
        return {
            "fit": _programs.stratum(with_omega=with_omega, held_out=False),
            "select": (tokens[:cut], results[:cut]),
            "test": (tokens[cut:], results[cut:]),
        }

    target, control = splits(with_omega=True), splits(with_omega=False)
    strata = strata_of(target, control, None, _programs.is_seen, config)
    return Setup(_SITE, _SITE, strata, Metric(), config)


def _training(config: ToyConfig, role: str, start: int) -> Job:
    return Job(
        key=slug(role, str(start)),
        title=f"{role} {start}",
        params={"role": role, "start": start},
        seed=derive_seed(config.seed, role, start),
        keep=True,
    )


def _untrained(config: ToyConfig, start: int) -> Transformer:
    with preserved():
        torch.default_generator.manual_seed(derive_seed(config.seed, "initialization", start))
        return Transformer(config.width, config.embedding_scale)


def _placed(model: Transformer, config: ToyConfig) -> Transformer:
    return model.to(usable_device(config.device), getattr(torch, config.dtype or "float32"))


def _are_trained() -> Iterator[Claim]:
    """Each model is in one pair of the same initialization, so those pairs count each once."""
    for arm, stratum in (
        (arms.DONOR, "target"),
        (arms.DONOR, "control"),
        (arms.BASELINE, "control"),
    ):
        yield Claim(
            name="trained",
            kind="threshold",
            arm=arm.name,
            metric="accuracy",
            where={"model": arm.name, "stratum": stratum},
            scope={"step": "graft", "pairs": _SAME, "stratum": stratum},
            margin=_TRAINED,
            units=MATCHED,
        )
