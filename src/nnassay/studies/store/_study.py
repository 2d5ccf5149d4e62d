"""The study's jobs: pretrain each seed, then fine-tune each variant and put it to the assay."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from random import Random
from typing import Any

import torch

from nnassay._seeds import derive_seed
from nnassay.assays.reliance import _arms as arms
from nnassay.assays.reliance import reliance
from nnassay.evidence import schema
from nnassay.runs import Job, Manifest, Needs, Output, Result, Runner, Stage, slug
from nnassay.sites import SharesCores, preserved, usable_device
from nnassay.studies.store import _probes as probes
from nnassay.studies.store._claims import PRIOR, arm_name, claims
from nnassay.studies.store._config import StoreConfig
from nnassay.studies.store._corpus import Corpus, fine_tuning
from nnassay.studies.store._model import StoreModel
from nnassay.studies.store._page import layout
from nnassay.studies.store._training import train
from nnassay.studies.store._variants import PRETRAINED, Variant, fine_tuned
from nnassay.studies.store._world import Text

_SCHEMA = schema(model=str, mode=str, **arms.COLUMNS)


@dataclass(frozen=True)
class _Measure(SharesCores):
    config: StoreConfig
    corpus: Corpus

    def __call__(self, job: Job, needs: Needs) -> Output:
        config, variant, seed = self.config, job.params["variant"], job.params["seed"]
        with preserved():
            torch.manual_seed(job.seed)
            model = StoreModel(self.corpus.vocabulary, config, variant)
            model.to(config.device, getattr(torch, config.dtype))
            strata = probes.story_strata(config.stories, Random(derive_seed(seed, "test")))
            if variant != PRETRAINED:
                weights = {k: torch.from_numpy(v) for k, v in needs["start"].arrays.items()}
                model.load_state_dict(weights, strict=False)
                draw = self._batches(lambda rng: fine_tuning(self.corpus, rng), job.seed)
                train(model, draw, config.tune_steps, config.tune_rate)
                return Output(_rows(model, variant, strata, seed))
            draw = self._batches(self.corpus.pretraining, job.seed)
            train(model, draw, config.pretrain_steps, config.pretrain_rate)
            strata[PRIOR] = probes.prior_probes(config.stories, Random(derive_seed(seed, PRIOR)))
            arrays = {
                name: each.double().cpu().numpy() for name, each in model.state_dict().items()
            }
            return Output(_rows(model, variant, strata, seed), arrays)

    def _batches(self, text: Callable[[Random], Text], seed: int) -> Callable[[], list[Text]]:
        rng = Random(seed)
        return lambda: [text(rng) for _ in range(self.config.batch_size)]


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
        _Measure(config, corpus),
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
        return Job(key, title, {"seed": seed, "variant": variant}, own, needs)

    starts = {
        seed: job(seed, 0, PRETRAINED) for seed in range(config.seed, config.seed + config.seeds)
    }
    tuned = [
        job(seed, number, variant, start=start)
        for seed, start in starts.items()
        for number, variant in enumerate(fine_tuned(config.strengths), 1)
    ]
    return [Stage("pretrain", list(starts.values())), Stage("fine-tune", tuned)]


def _rows(
    model: StoreModel, variant: Variant, strata: dict[str, probes.Probes], seed: int
) -> list[dict[str, Any]]:
    """The assay's rows for one model, under the study's names. Each seed has its own stories."""
    add_on: dict[str, Any] = {"switch": nullcontext}
    if variant.strength:
        add_on = {"switch": "injection", "heads": probes.heads}
        add_on |= {"oracle": probes.oracle, "sham": probes.sham}
    rows = reliance(
        model, strata, probes.among_colours, batch_size=256, progress=False, **add_on
    ).evidence
    if not variant.strength:
        rows = rows[rows["arm"] == arms.ON.name].assign(role=arms.REFERENCE.role.value)
    rows = rows.assign(
        model=variant.name,
        mode=rows["arm"],
        arm=[arm_name(variant, arm) for arm in rows["arm"]],
        metric=rows["metric"].replace("score", "accuracy"),
        seed=seed,
        item=f"{seed}-" + rows["item"],
    )
    return rows.astype(object).where(rows.notna(), None).to_dict("records")
