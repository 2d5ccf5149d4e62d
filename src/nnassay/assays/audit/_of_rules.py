"""Audits rules: trains each over seeds, beside backprop and its own twin with frozen blocks."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch

from nnassay._errors import InputError, first_line
from nnassay._seeds import digest
from nnassay.assays.audit._cases import Case, cases_of, plan
from nnassay.assays.audit._claims import claims_for
from nnassay.assays.audit._config import MIN_EXAMPLES, RuleConfig
from nnassay.assays.audit._feed import Feed
from nnassay.assays.audit._hashes import code_hash
from nnassay.assays.audit._page import layout
from nnassay.assays.audit._rows import SCHEMA
from nnassay.assays.audit._rule_jobs import RuleJobs
from nnassay.assays.audit._training import Training
from nnassay.data import DataSet, Examples
from nnassay.rules import Rule
from nnassay.runs import Manifest, Result, run
from nnassay.sites import preserved, tensors_hash, usable_device

_TRIAL_EXAMPLES = 8


def audit_rules(
    setups: Sequence[tuple[Rule, RuleConfig]],
    data: DataSet,
    *,
    out: str | os.PathLike[str] | None,
    workers: int,
    progress: bool,
) -> Result:
    """Each rule has its own settings, which may differ in network, length and penalties."""
    data = data.with_test()
    setups = [(rule, _settled(config, data)) for rule, config in setups]
    several = len({config.architecture for _, config in setups}) > 1
    with preserved(), torch.enable_grad():
        cases, hashes = [], {"data": data.digest}
        for rule, config in setups:
            network = _tried(rule, config, data).network
            cases += cases_of(rule, config, len(network) - 2, several_networks=several)
            hashes[f"rule {rule.name}"] = code_hash(rule)
            if callable(config.architecture):
                hashes["network"] = digest(str(network), tensors_hash(network.state_dict()))
        return run(
            plan(cases),
            RuleJobs(data, cases),
            manifest=_manifest(cases, data, hashes),
            claims=[c for case in cases for c in claims_for(case.subject, case.config.thresholds)],
            schema=SCHEMA,
            layout=layout,
            out=out,
            workers=workers,
            show_progress=progress,
        )


def _settled(config: RuleConfig, data: DataSet) -> RuleConfig:
    assert data.test is not None
    if len(data.test.y) < MIN_EXAMPLES:
        raise InputError(
            f"{data.name} has {len(data.test.y)} test examples. Give {MIN_EXAMPLES} or more."
        )
    if config.augment and data.train.x.ndim != 4:
        raise InputError(
            f"Only images can be augmented, and the examples of {data.name} have shape "
            f"{data.train.x.shape[1:]}. Give (channels, height, width), or drop augment."
        )
    where = {"device": usable_device(config.device), "dtype": config.dtype or "float32"}
    return config.model_copy(update=where).sized_for(len(data.train.y))


def _tried(rule: Rule, config: RuleConfig, data: DataSet) -> Training:
    """A fresh training, after a trial on a few examples has met any fault of rule or network."""
    few = Examples(*(array[:_TRIAL_EXAMPLES] for array in data.train))
    feed = Feed(DataSet(data.name, few, few, data.classes), config)
    try:
        Training(rule, feed, config, config.seed).epoch(0, max(config.penalties))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"A training step by the rule {rule.name} raised {type(error).__name__}: "
            f"{first_line(error)}. Check that rule and network fit examples of shape {feed.shape}."
        ) from error
    return Training(rule, feed, config, config.seed)


def _manifest(cases: Sequence[Case], data: DataSet, hashes: dict[str, str]) -> Manifest:
    assert data.test is not None
    first = cases[0].config
    networks = {case.subject.network: case.config for case in cases}
    config = _recorded(first) | {"architecture": list(networks)} | first.thresholds
    for name, own in networks.items():
        config |= {f"{name} {k}": v for k, v in _recorded(own).items() if v != _recorded(first)[k]}
    rules = [f"{case.subject.network}: {case.subject.name}" for case in cases]
    return Manifest(
        assay="audit",
        config={"rules": rules, **config},
        hashes=hashes,
        details={
            "data": data.name,
            "train": len(data.train.y),
            "test": len(data.test.y),
            "examples": min(first.examples, len(data.test.y)),
            "subjects": [asdict(case.subject) for case in cases],
            "networks": list(_networks(networks)),
        },
        notes=list(data.notes),
    )


def _recorded(config: RuleConfig) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude={"architecture", "penalties"})


def _networks(configs: dict[str, RuleConfig]) -> Iterator[dict[str, Any]]:
    for name, config in configs.items():
        size = {"depth", "width"} if isinstance(config.architecture, str) else set()
        yield {"network": name} | config.model_dump(include=size | {"epochs", "rate"})
