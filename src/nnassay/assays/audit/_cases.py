"""The trainings of an audit of rules, and the jobs that run and then measure them."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnassay.assays.audit._config import RuleConfig
from nnassay.assays.audit._rows import Subject
from nnassay.runs import Job, Stage, slug
from nnassay.training import Rule


@dataclass(frozen=True)
class Case:
    """One rule on one network, with one penalty."""

    rule: Rule
    penalty: float
    config: RuleConfig
    subject: Subject


def cases_of(rule: Rule, config: RuleConfig, depth: int, *, several_networks: bool) -> list[Case]:
    """A case for each penalty. They share a twin, since frozen blocks feel no penalty."""
    network = config.architecture if isinstance(config.architecture, str) else "own network"
    # Backprop's credit is the gradient itself, so there is nothing to claim about their cosine.
    layers = () if rule.name == "bp" else tuple(range(depth + 1))
    cases = []
    for penalty in config.penalties:
        where = {"rule": rule.name} | ({"penalty": f"{penalty:g}"} if penalty else {})
        where |= {"architecture": network} if several_networks else {}
        name = f"{rule.name}, penalty {penalty:g}" if penalty else rule.name
        subject = Subject(name, network, where, f"{rule.name}, blocks frozen", layers)
        cases.append(Case(rule, penalty, config, subject))
    return cases


def plan(cases: Sequence[Case]) -> list[Stage]:
    trainings: dict[str, Job] = {}
    for index, case in enumerate(cases):
        subject, first = case.subject, case.config.seed
        for frozen in (False, True):
            variant = "frozen" if frozen else f"penalty {case.penalty:g}"
            title = f"{subject.network}, {subject.twin if frozen else subject.name}"
            for seed in range(first, first + case.config.seeds):
                key = slug(subject.network, case.rule.name, variant, f"seed {seed}")
                params = {"case": index, "frozen": frozen}
                job = Job(key, f"{title}, seed {seed}", params, seed, keep=True)
                trainings.setdefault(key, job)
    tests = [
        Job(f"{job.key}-test", job.title, job.params, job.seed, needs={"trained": job})
        for job in trainings.values()
    ]
    return [Stage("train", list(trainings.values())), Stage("test", tests)]
