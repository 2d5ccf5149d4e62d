"""Tasks as strata: the items to score, what each arm is shown, and which items are dependent."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.assays.reliance._claims import (
    OFF,
    ON,
    ORACLE,
    SHAM,
    SHARES,
    Given,
    LanguageConfig,
    check_strata,
)
from nnassay.data import (
    Choice,
    Contrast,
    Conversation,
    Item,
    Task,
    TaskItem,
    Template,
    load_task,
    load_tasks,
    split_task,
)
from nnassay.evidence import Arm

YES_OR_NO = ("accuracy", "contains")
"""The metrics that are 0 or 1."""

PER_TOKEN = "log-prob a token"

_SHAM_CANDIDATES, _DONORS_SAMPLED = 200, 50
# Past this share of the items, one cluster leaves an interval almost no degrees of freedom.
_LARGEST_CLUSTER = 0.25


@dataclass(frozen=True)
class Stratum:
    """The items of a task that are judged together.

    Attributes:
        shown: The items as each arm sees them, in one order. Any other arm sees those of `off`.
        clusters: Each item's cluster; None if the items are independent.
        prompting: Keywords for `lm.Prompting`.
        kept: Whether it is a `keep` set.
        word_pairs: Whether it is written in the template for word pairs, and never as a chat.
    """

    name: str
    metric: str
    shown: Mapping[Arm, list[Any]]
    clusters: list[str] | None
    prompting: Mapping[str, Any]
    kept: bool
    word_pairs: bool
    notes: list[str]


def read_tasks(tasks: Any, keep: Any, given: Given, config: LanguageConfig) -> list[Stratum]:
    """From one task, a list of names and files, or a mapping from strata to tasks; and `keep`."""
    for name in ("oracle", "sham", "heads"):
        if getattr(given, name) is not None:
            raise InputError(
                f"A run on tasks takes no {name}. To use one, give the module alone, with a metric "
                "of your own."
            )
    if not (callable(given.metric) or given.metric in (None, "exact", "contains", "f1")):
        raise InputError(
            f"The metric cannot be {given.metric!r}. Use exact, contains, f1, or a function of the "
            "item and the generated text."
        )
    main = _tasks(tasks, config.fields)
    others = {} if keep is None else _kept_tasks(keep, config.fields)
    alone = len(main) + len(others) == 1
    claimed, kept = (
        [part for name, task in each.items() for part in _parts(name, task, alone=alone)]
        for each in (main, others)
    )
    check_strata([name for name, _ in claimed], [name for name, _ in kept])
    return [
        _stratum(name, task, given, config, kept=parts is kept)
        for parts in (claimed, kept)
        for name, task in parts
    ]


def _tasks(given: Any, fields: Mapping[str, str] | None) -> dict[str, Task]:
    if isinstance(given, Mapping):
        return {str(name): load_task(source, fields) for name, source in given.items()}
    return {task.name: task for task in load_tasks(given, fields)}


def _kept_tasks(given: Any, fields: Mapping[str, str] | None) -> dict[str, Task]:
    """What must be kept often comes from elsewhere, and then has the usual names for its fields."""
    try:
        return _tasks(given, fields)
    except InputError as error:
        try:
            tasks = _tasks(given, None)
        except InputError:
            raise error from None
    note = "The keep sets were read without --field, which does not fit them."
    return {name: replace(task, notes=(*task.notes, note)) for name, task in tasks.items()}


def _parts(name: str, task: Task, *, alone: bool) -> list[tuple[str, Task]]:
    """A task whose items name strata of their own is divided by those."""
    if not any(item.stratum for item in task.items):
        return [(name, task)]
    members: dict[str, list[TaskItem]] = {}
    for item in task.items:
        members.setdefault(item.stratum or "other", []).append(item)
    return [
        (label if alone else f"{name}: {label}", replace(task, items=tuple(members[label])))
        for label in sorted(members)
    ]


def _stratum(name: str, task: Task, given: Given, config: LanguageConfig, *, kept: bool) -> Stratum:
    if not task.items:
        raise InputError(f"The stratum '{name}' is empty. Give it items, or leave it out.")
    metric, notes = _metric(task, given.metric), list(task.notes)
    if metric in ("contains", "f1") and not all(map(_answers, task.items)):
        lack = f"'{name}' holds {task.kind.plural}, which have no answer for {metric} to match"
        if not kept:
            raise InputError(f"{lack}. Drop --metric, to give them their own score.")
        metric = _metric(task, None)
        notes.append(f"{lack}, so they have their own score.")
    margin = config.retain_margin if kept else config.margin
    if metric in SHARES and margin >= 1:
        raise InputError(f"The margin cannot be {margin:g} for {metric}. Give less than 1.")
    as_chat = config.chat or config.system is not None
    word_pairs = task.kind is Item and given.base is None and not (config.context or as_chat)
    pool, tested = _divided(task, config)
    if len(tested) < len(task.items):
        unused = len(task.items) - len(tested) - len(pool)
        rest = [f"{len(pool)} served as examples"] if pool else []
        rest += [f"{unused} went unused"] if unused else []
        notes.append(
            f"{name}: {len(tested)} of {len(task.items)} items were scored; {', and '.join(rest)}."
        )
    labels = _clusters(name, task, tested, notes)
    clusters = [labels[item.name] for item in tested]
    # Without a passage or a cluster, word pairs count one by one, as the graft counts them.
    plain = word_pairs and not any(item.context or item.cluster for item in task.items)
    written, template = _written(task, pool, tested, labels, config, word_pairs=word_pairs)
    shown = {ON: written, OFF: written}
    if config.context:
        notes += _copying(name, tested)
        shown |= _context_arms(name, task, written, labels, config, notes, kept=kept)
    chat = not word_pairs and config.chat is not False
    return Stratum(
        name,
        metric,
        shown,
        None if plain or len(set(clusters)) == len(clusters) else clusters,
        {"chat": chat, "system": config.system, "template": template},
        kept,
        word_pairs,
        notes,
    )


def _metric(task: Task, given: Any) -> str:
    if given not in (None, "exact"):
        return "score" if callable(given) else given
    if task.kind is Contrast:
        return "log-odds" if task.items[0].paired else "signed log-prob"
    return "accuracy" if task.kind in (Item, Choice) else PER_TOKEN


def _divided(task: Task, config: LanguageConfig) -> tuple[Sequence[Any], Sequence[Any]]:
    """The items that examples are drawn from, and those to score, in random order."""
    most = config.max_test
    if not config.shots:
        rng = np.random.default_rng(derive_seed(config.seed, task.digest, "sample"))
        return (), [task.items[i] for i in rng.permutation(len(task.items))[:most]]
    task.require(Item, Choice, by="--shots")
    split = split_task(task, shots=config.shots, max_select=most, max_test=most, seed=config.seed)
    # Nothing is selected here, so both held-out splits are scored.
    return split.fit, (split.test + split.select)[:most]


def _written(
    task: Task,
    pool: Sequence[Any],
    tested: Sequence[Any],
    clusters: Mapping[str, str],
    config: LanguageConfig,
    *,
    word_pairs: bool,
) -> tuple[list[Any], str | None]:
    """The items with any examples written into their prompts, and the template left to apply."""
    template = config.template
    if template is None and (word_pairs or config.shots):
        template = Template.DEFAULT
    if template is None or not config.shots:
        return list(tested), template
    try:
        if "{context}" in template:
            raise ValueError("Examples have no {context}: leave it out, and it stands before them")
        form = Template(Template.checked(template))
    except ValueError as error:
        raise InputError(f"The setting template cannot be {template!r}. {error}.") from None
    rng = np.random.default_rng(derive_seed(config.seed, task.digest, "examples"))
    written = []
    for item in tested:
        # A solved example from the item's own passage would hand that passage's facts to off.
        drawn = (pool[i] for i in rng.permutation(len(pool)))
        others = (each for each in drawn if clusters[each.name] != clusters[item.name])
        if len(examples := list(islice(others, config.shots))) < config.shots:
            raise InputError(
                f"Only {len(examples)} example(s) lie outside the cluster of {item.name!r:.60}. "
                "Give fewer --shots, or items on more passages."
            )
        pairs = [Item(each.question.strip(), _answers(each)) for each in (*examples, item)]
        prompt = {"input" if task.kind is Item else "prompt": form.prompt(pairs)}
        written.append(replace(item, **prompt))
    return written, "{input}" + form.gap + "{output}"


def _clusters(name: str, task: Task, tested: Sequence[Any], notes: list[str]) -> dict[str, str]:
    """The task's own clusters. Items that name none join those that share their passage."""
    named = {task.clusters[i.name]: i.cluster for i in task.items if i.cluster is not None}

    def joined_by(*fields: str) -> dict[str, str]:
        linked = DisjointSet(task.clusters.values())
        firsts: dict[tuple[str, str], str] = {}
        for item in task.items:
            own = task.clusters[item.name]
            for field in () if own in named else fields:
                if passage := " ".join((getattr(item, field) or "").split()):
                    linked.merge(own, firsts.setdefault((field, passage), own))
        return {item: named.get(first, linked[first]) for item, first in task.clusters.items()}

    def largest(labels: Mapping[str, str]) -> int:
        return max(Counter(labels[item.name] for item in tested).values())

    labels, by_gold = joined_by("context", "gold_context"), joined_by("gold_context")
    chained = largest(labels) > max(_LARGEST_CLUSTER * len(tested), largest(by_gold))
    if chained and all(item.gold_context for item in tested):
        notes.append(
            f"{name}: shared contexts would chain {largest(labels)} of the {len(tested)} items "
            "into one cluster, so only items that share a gold context count as one."
        )
        return by_gold
    if labels != joined_by():
        count = len({labels[item.name] for item in tested})
        notes.append(
            f"{name}: items that share a passage count as one, so the {len(tested)} items are "
            f"{count} cluster(s). To say otherwise, give --field cluster=NAME."
        )
    return labels


def _context_arms(
    name: str,
    task: Task,
    items: Sequence[Any],
    clusters: Mapping[str, str],
    config: LanguageConfig,
    notes: list[str],
    *,
    kept: bool,
) -> dict[Arm, list[Any]]:
    """The items with no context, with the gold one, and with another item's."""
    if (bare := sum(not item.context for item in items)) == len(items):
        found = ", ".join(map(str, items[0].record))
        raise InputError(
            f"No item of '{name}' has a context{found and f'; its fields are {found}'}. Say which "
            "field holds the passage, with --field context=NAME (in Python, fields=)."
        )
    if bare:
        notes.append(f"{name}: {bare} item(s) have no context, and get none from the sham either.")
    arms = {OFF: [replace(item, context=None) for item in items]}
    if kept:
        return arms
    if (lacking := sum(not item.gold_context for item in items)) < len(items):
        arms[ORACLE] = [replace(item, context=item.gold_context or item.context) for item in items]
        if lacking:
            notes.append(f"{name}: {lacking} item(s) have no gold context, and keep their own.")
    donors = list(dict.fromkeys((i.context, clusters[i.name]) for i in task.items if i.context))
    rng = np.random.default_rng(derive_seed(config.seed, task.digest, "sham"))
    clean = _may_leave_answers_out(items, [text for text, _ in donors], config.margin)
    shams = [_sham(item, clusters[item.name], donors, rng, clean=clean) for item in items]
    if any(item.context and not sham.context for item, sham in zip(items, shams, strict=True)):
        notes.append(f"{name}: there is no sham, as no other cluster has a context of its own.")
        return arms
    leaks = sum(_occurs(_answers(sham), sham.context) for sham in shams)
    if not clean:
        notes.append(
            f"{name}: another item's context holds the answer about as often as the item's own, "
            f"so the sham was drawn without regard to that. It holds it for {leaks} item(s)."
        )
    elif leaks:
        notes.append(
            f"{name}: for {leaks} item(s), every other context that was tried holds the answer "
            "too, and so does their sham."
        )
    return arms | {SHAM: shams}


def _may_leave_answers_out(items: Sequence[Any], contexts: Sequence[str], margin: float) -> bool:
    """Whether the sham may shun contexts that hold the answer.

    Where answers come from a small set, any context holds the right one by chance. A sham that
    never does would lose even to irrelevant contexts, by as much as that chance.
    """
    sample = contexts[:: -(-len(contexts) // _DONORS_SAMPLED)]
    given = [(_answers(item), item.context) for item in items if item.context]
    found = [_occurs(answers, text) for answers, own in given for text in sample if text != own]
    chance = sum(found) / max(len(found), 1)
    excess = sum(_occurs(*each) for each in given) / len(given) - chance
    return chance <= margin / 2 or excess > 3 * math.sqrt(chance * (1 - chance) / len(given))


def _sham(
    item: Any,
    cluster: str,
    donors: Sequence[tuple[str, str]],
    rng: np.random.Generator,
    *,
    clean: bool,
) -> Any:
    """The item with a context from another cluster; if `clean`, one without its answer."""
    own = (item.context, item.gold_context)

    def among(count: int) -> list[str]:
        drawn = (donors[i] for i in rng.choice(len(donors), count, replace=False))
        return [text for text, of in drawn if of != cluster and text not in own]

    others = among(min(len(donors), _SHAM_CANDIDATES)) or among(len(donors))
    if not (item.context and others):
        return replace(item, context=None)
    fitting = (text for text in others if not (clean and _occurs(_answers(item), text)))
    return replace(item, context=next(fitting, others[0]))


def _copying(name: str, items: Sequence[Any]) -> Iterator[str]:
    """Following a context may be mere copying, so this says how often there is a word to copy."""
    if not all(map(_answers, items)):
        return

    def share(found: Iterator[bool]) -> str:
        return f"{sum(found) / len(items):.0%}"

    rivals = ""
    if any(map(_wrong_answers, items)):
        wrong = share(_occurs(_wrong_answers(item), item.context) for item in items)
        rivals = f", and a wrong one in {wrong} of the contexts"
    yield (
        f"{name}: the right answer occurs in "
        f"{share(_occurs(_answers(item), item.question) for item in items)} of the questions and "
        f"{share(_occurs(_answers(item), item.context) for item in items)} of the contexts"
        f"{rivals}. Where it occurs, a model can get it by copying."
    )


def _answers(item: TaskItem) -> tuple[str, ...]:
    match item:
        case Item():
            return item.outputs
        case Choice():
            return (item.choices[item.answer].strip(),)
        case Conversation():
            return (item.messages[-1].content.strip(),)
        case Contrast() if item.positive and item.negative:
            return (item.positive.response.strip(),)
    return ()


def _wrong_answers(item: TaskItem) -> list[str]:
    if isinstance(item, Choice):
        return [text.strip() for i, text in enumerate(item.choices) if i != item.answer]
    return [item.wrong] if isinstance(item, Item) and item.wrong else []


def _occurs(answers: Sequence[str], text: str | None) -> bool:
    """In any letter case, and as whole words where the script puts spaces between them."""
    folded = (text or "").casefold()
    return any(
        answer in folded and re.search(rf"(?<![a-z0-9]){re.escape(answer)}(?![a-z0-9])", folded)
        for answer in (each.casefold().rstrip(".") for each in answers)
        if answer
    )
