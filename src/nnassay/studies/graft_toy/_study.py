"""Trains the models as jobs of the run, and hands each pair of them to the assay."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch

from nnassay._seeds import derive_seed
from nnassay.assays.graft.activations import _arms as arms
from nnassay.assays.graft.activations._claims import CROSSED, MATCHED, Claims
from nnassay.assays.graft.activations._manifest import manifest_for
from nnassay.assays.graft.activations._pair import DONOR, RECIPIENT, UNRELATED, Setup, opened
from nnassay.assays.graft.activations._plan import JOBS, Case, plan
from nnassay.assays.graft.activations._scoring import Metric
from nnassay.assays.graft.activations._strata import strata_of
from nnassay.assays.graft.activations._survey import survey
from nnassay.runs import Artifact, Job, Needs, Output, Result, Runner, Stage, slug
from nnassay.sites import SharesCores, Site, preserved, usable_device
from nnassay.studies.graft_toy import _programs
from nnassay.studies.graft_toy._config import ToyConfig
from nnassay.studies.graft_toy._model import Transformer, train
from nnassay.studies.graft_toy._page import layout
from nnassay.verdicts import Claim

_SITE = Site("blocks.0")
_ROLES = (DONOR, RECIPIENT, UNRELATED)
_SAME, _DIFFERENT = "same initialization", "different initializations"
_KINDS = {_SAME: MATCHED, _DIFFERENT: CROSSED}
_TRAINED = 0.95


@dataclass(frozen=True)
class _Measure(SharesCores):
    config: ToyConfig
    setup: Setup
    design: arms.Design

    def __call__(self, job: Job, needs: Needs) -> Output:
        if job.params["do"] == "model":
            return self._trained(job)
        models = {role: self._loaded(needs[role]) for role in _ROLES}
        with opened(models, self.setup, job.seed) as pair:
            return JOBS[job.params["do"]](pair, self.design, job, needs)

    def _trained(self, job: Job) -> Output:
        """In float32, whatever dtype the grafts then run in."""
        if job.params["role"] == RECIPIENT:
            programs = _programs.stratum(with_omega=False, held_out=False)
        else:
            skill = _programs.OMEGA if job.params["role"] == DONOR else _programs.PSI
            programs = _programs.programs(skill, held_out=False)
        model = _untrained(self.config, job.params["start"]).to(usable_device(self.config.device))
        train(model, programs, self.config.steps, job.seed)
        return Output(arrays={name: t.cpu().numpy() for name, t in model.state_dict().items()})

    def _loaded(self, artifact: Artifact) -> Transformer:
        model = _untrained(self.config, 0)
        model.load_state_dict({name: torch.tensor(a) for name, a in artifact.arrays.items()})
        return _placed(model, self.config)


def run_study(config: ToyConfig, runner: Runner) -> Result:
    starts = range(1, config.seeds + 1)
    trainings = {each: _training(config, *each) for each in product(_ROLES, starts)}
    cases = [
        Case(
            f"D{d}",
            f"R{r}",
            _SAME if d == r else _DIFFERENT,
            {role: trainings[role, r if role == RECIPIENT else d] for role in _ROLES},
        )
        for d, r in product(starts, repeat=2)
    ]
    setup = _setup(config)
    # What can run depends on the networks' layout alone, so untrained ones stand in.
    stand_ins = {role: _placed(_untrained(config, i), config) for i, role in enumerate(_ROLES)}
    with opened(stand_ins, setup, config.seed) as pair:
        design = survey(pair)
        names = {DONOR: f"D1 to D{config.seeds}", RECIPIENT: f"R1 to R{config.seeds}"}
        manifest = manifest_for("graft-toy", pair, design, names, {})
        stages = [Stage("models", list(trainings.values())), *plan(cases, pair, design)]
    return runner.run(
        stages,
        _Measure(config, setup, design),
        manifest=manifest,
        claims=[*Claims(design, config, "accuracy", _KINDS, seen_split=True), *_are_trained()],
        schema=arms.SCHEMA,
        layout=layout,
    )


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
        params={"do": "model", "role": role, "start": start},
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
