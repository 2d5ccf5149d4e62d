"""Audits rules: trains each over seeds, beside backprop and its own twin with frozen blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch

from nnassay._seeds import digest
from nnassay.assays.audit._cases import Case, cases_of, plan
from nnassay.assays.audit._claims import claims_for
from nnassay.assays.audit._config import RuleConfig
from nnassay.assays.audit._page import layout
from nnassay.assays.audit._preflight import settled, starts_alike, tried_network
from nnassay.assays.audit._rows import SCHEMA
from nnassay.assays.audit._rule_jobs import RuleJobs
from nnassay.data import DataSet
from nnassay.models import code_hash
from nnassay.runs import Manifest, Result, Runner
from nnassay.sites import preserved, weights_hash
from nnassay.training import Rule


def audit_rules(
    setups: Sequence[tuple[Rule, RuleConfig]],
    data: DataSet,
    runner: Runner,
) -> Result:
    """Each rule has its own settings, which may differ in network, length and penalties."""
    data = data.with_test()
    setups = [(rule, settled(config, data)) for rule, config in setups]
    several = len({config.architecture for _, config in setups}) > 1
    with preserved(), torch.inference_mode(False), torch.enable_grad():
        cases, hashes, notes = [], {"data": data.digest}, list(data.notes)
        for rule, config in setups:
            network = tried_network(rule, config, data)
            cases += cases_of(rule, config, len(network) - 2, several_networks=several)
            hashes[f"rule {rule.name}"] = code_hash(rule)
            if callable(config.architecture):
                hashes["network"] = digest(str(network), weights_hash(network))
        if starts_alike(setups[0][1]):
            notes.append(
                "The architecture gives every seed the same first weights, so the findings hold "
                "for those weights only. Let it build a new network, and set no seed."
            )
        return runner.run(
            plan(cases),
            RuleJobs(data, cases),
            manifest=_manifest(cases, data, hashes, notes),
            claims=[c for case in cases for c in claims_for(case.subject, case.config.thresholds)],
            schema=SCHEMA,
            layout=layout,
        )


def _manifest(
    cases: Sequence[Case], data: DataSet, hashes: dict[str, str], notes: list[str]
) -> Manifest:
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
        notes=notes,
    )


def _recorded(config: RuleConfig) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude={"architecture", "penalties"})


def _networks(configs: dict[str, RuleConfig]) -> Iterator[dict[str, Any]]:
    for name, config in configs.items():
        size = {"depth", "width"} if isinstance(config.architecture, str) else set()
        yield {"network": name} | config.model_dump(include=size | {"epochs", "rate"})
