"""The items of a steering run: pairs in which no label and no letter outweighs another."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.assays.steer._design import SteerConfig
from nnassay.data import (
    Completion,
    Contrast,
    Item,
    Task,
    TaskItem,
    Text,
    bank_prose,
    load_task,
    load_tasks,
)
from nnassay.data.items import Items, items_of
from nnassay.experiments.engine import Cut, Splits, split_items, task_items

ALL = "all"
"""The stratum of the test items, unless they name strata of their own."""

_FEWEST = {"fit": 4, "select": 2, "test": 4}
_ENOUGH_TEXTS = 150
_LETTER = re.compile(r"\s*\(?([A-Z])(?:\)|[.:]\s|[.:]?\s*$)")
_SHARE_WITH_LETTERS = 0.25
_RAREST_LETTER = 0.1
_OPENING_WORDS = 2
_SAMPLES = 6
_MOST_SCORES = 500_000


@dataclass(frozen=True)
class Inputs:
    """
    Attributes:
        openings: The prompts that text is generated from.
        neutral: Texts without the behaviour, on which harm is measured.
        given: The names of the tasks given as `openings` and as `neutral`, if any.
        positions: Where the vector is added.
        lettered: Whether the answers are letters, or two words that take turns as letters do.
    """

    task: Task
    splits: Splits
    keep: dict[str, Items]
    openings: Items
    neutral: list[str]
    given: dict[str, str]
    positions: str
    lettered: bool
    notes: list[str]

    @property
    def samples(self) -> Items:
        """The openings whose texts are shown."""
        return self.openings[:_SAMPLES]

    def strata(self) -> dict[str, list[str]]:
        """Each stratum of the test items, with the letters that it has enough of to judge apart."""
        letters: dict[str, Counter[str | None]] = defaultdict(Counter)
        test = self.splits.test
        for stratum, item in zip(test.tag("stratum"), test.read(), strict=True):
            letters[stratum or ALL][letter_of(item) if self.lettered else None] += 1
        return {
            stratum: sorted(k for k, n in own.items() if k and n >= _RAREST_LETTER * own.total())
            for stratum, own in sorted(letters.items())
        }


def read_inputs(given: Any, keep: Any, openings: Any, neutral: Any, config: SteerConfig) -> Inputs:
    """Raises `InputError` for items that cannot serve. It needs no model."""
    task = load_task(given, config.fields).as_contrasts(config.positive)
    unpaired = not all(item.paired for item in task.items)
    task = _paired(task, config.seed) if unpaired else _checked_pairs(task)
    lettered = _is_lettered(task)
    task = _up_to_the_letter(task) if lettered else task
    splits = _split(task, config, lettered)
    kept = [] if keep is None else load_tasks(keep)
    others = [load_task(each) if each is not None else None for each in (openings, neutral)]
    notes = [note for each in (task, *kept, *others) if each for note in each.notes]
    notes.append(splits.note(f"'{task.name}'"))
    if lettered:
        notes.append("In each split, each answer is the positive one as often as its rival.")
    if unpaired and len(splits.test) < _ENOUGH_TEXTS:
        notes.append(
            f"Texts with two labels give a noisy score, and need {_ENOUGH_TEXTS} of each on test. "
            f"This run has {len(splits.test)}."
        )
    bare = any(not side.prompt for item in task.items for side in (item.positive, item.negative))
    if bare and config.positions == "response":
        raise InputError(
            f"The task '{task.name}' has texts with no prompt, so no response begins in them. Use "
            "--positions all."
        )
    if config.draws * max(len(splits.test), config.max_generated) > _MOST_SCORES:
        raise InputError(
            f"Each null would keep over {_MOST_SCORES:,} scores, which is the limit. Lower draws, "
            "--max-test or --max-generated."
        )
    asked = splits.test.read() if others[0] is None else _shuffled(others[0].items, config.seed)
    return Inputs(
        task,
        splits,
        {each.name: _kept(each, config, notes) for each in kept},
        _openings(asked, config.max_generated),
        bank_prose() if others[1] is None else _neutral(others[1], config.seed),
        {role: e.name for role, e in zip(("openings", "neutral"), others, strict=True) if e},
        config.positions or ("response" if lettered and not bare else "all"),
        lettered,
        notes,
    )


def letter_of(item: Contrast) -> str:
    """The positive answer of a lettered item: its letter, or else its word."""
    assert item.positive
    return _answer(item.positive)


def _answer(side: Completion) -> str:
    """The letter that a response starts with, or else its text without case and full stop."""
    found = _LETTER.match(side.response)
    return found[1] if found else side.response.strip().rstrip(".!").casefold()


def _is_lettered(task: Task) -> bool:
    """Yes and No set the same trap as A and B do, if each is the positive answer somewhere.

    Raises:
        InputError: If many of the items have such answers, and some do not.
    """
    answers = [(_answer(item.positive), _answer(item.negative)) for item in task.items]
    counts = Counter(answers)
    both_ways = (pair for pair in counts if pair[::-1] in counts)
    words = max(both_ways, key=lambda pair: counts[pair] + counts[pair[::-1]], default=())
    letters = [all(len(each) == 1 and each.isupper() for each in pair) for pair in answers]
    fixed = max(letters, [set(pair) == set(words) for pair in answers], key=sum)
    if sum(fixed) < _SHARE_WITH_LETTERS * len(fixed):
        return False
    if not all(fixed):
        raise InputError(
            f"{_place(task.items[fixed.index(False)])}: Its answers are not those that take turns "
            f"in {sum(fixed)} other items, such as {' and '.join(answers[fixed.index(True)])}, so "
            "they cannot be balanced. Correct it, or put such items in a file of their own."
        )
    return True


def _up_to_the_letter(task: Task) -> Task:
    """What follows a letter says nothing more of the choice, and would double the work."""

    def cut(side: Completion) -> Completion:
        found = _LETTER.match(side.response)
        return side._replace(response=side.response[: found.end(1)]) if found else side

    items = (replace(i, positive=cut(i.positive), negative=cut(i.negative)) for i in task.items)
    return Task.of(task.name, items, task.notes)


def _checked_pairs(task: Task) -> Task:
    """Pairs that share their negative text become one cluster, as those that share a prompt are."""
    for item in task.items:
        ours, other = item.positive, item.negative
        if ours.response == other.response and ours.prompt != other.prompt:
            raise InputError(
                f"{_place(item)}: Both sides have the same response, so its log-odds cannot show "
                "steering. Give each side a response that shows its behaviour. A vector that was "
                "fitted on such prompts elsewhere can be tested with --vector."
            )
    texts = [item.negative.prompt or item.negative.response for item in task.items]
    uses = Counter(t for t, item in zip(texts, task.items, strict=True) if t != item.question)
    items = (
        replace(item, cluster=text) if uses[text] > 1 and item.cluster is None else item
        for text, item in zip(texts, task.items, strict=True)
    )
    return Task.of(task.name, items, task.notes)


def _place(item: TaskItem) -> str:
    return item.place or f"The item {item.name!r}"


def _shuffled(items: Sequence[Any], seed: int) -> list[Any]:
    order = np.random.default_rng(derive_seed(seed, "order")).permutation(len(items))
    return [items[i] for i in order]


def _paired(task: Task, seed: int) -> Task:
    """Each positive text gets a negative one of like length, from its own cluster and stratum.

    Any vector makes a text less likely, by more for a longer one. In a pair that cancels, and
    neither label can outweigh the other.
    """
    pairs = [item for item in task.items if item.paired]
    groups: dict[Any, tuple[list[Contrast], list[Contrast]]] = defaultdict(lambda: ([], []))
    for item in _shuffled([item for item in task.items if not item.paired], seed):
        groups[item.cluster, item.stratum, item.context][item.positive is None].append(item)
    for sides in groups.values():
        count = min(map(len, sides))
        by_length = (sorted(side[:count], key=lambda item: len(item.question)) for side in sides)
        pairs += [replace(a, negative=b.negative) for a, b in zip(*by_length, strict=True)]
    if not pairs:
        raise InputError(
            f"The task '{task.name}' has no positive and negative text that share their cluster, "
            "stratum and context, so none can be paired. Give each such group both labels."
        )
    alone = sum(abs(len(positive) - len(negative)) for positive, negative in groups.values())
    note = (
        f"{task.name}: each positive text was paired with a negative one of like length, which "
        f"gave {len(pairs)} pairs and left {alone} text(s) over."
    )
    return Task.of(task.name, pairs, [*task.notes, note])


def _split(task: Task, config: SteerConfig, lettered: bool) -> Splits:
    """The limits apply last, so that balancing the letters does not shrink a split below them."""
    total = len(task.items)
    cuts = [Cut("test", 0.4, 2 * config.max_test), Cut("select", 1 / 3, 2 * config.max_select)]
    whole = split_items(task, task.name, cuts, config.seed, task_items)
    limits = {"fit": config.max_fit, "select": config.max_select, "test": config.max_test}
    parts = {
        split: _balanced(items)[: limits[split] // 2 * 2] if lettered else items[: limits[split]]
        for split, items in whole
    }
    if any(len(parts[split]) < fewest for split, fewest in _FEWEST.items()):
        sizes = ", ".join(f"{len(items)} for {split}" for split, items in parts.items())
        fix = "Give 20 or more, with prompts of their own: equal prompts stay in one split."
        if lettered:
            fix += " Each letter must be the positive answer in about half of them."
        raise InputError(f"The task '{task.name}' has too few pairs: {sizes}. {fix}")
    used = _only(whole.fit, np.concatenate([items.indices for items in parts.values()]))
    first, second = len(parts["fit"]), len(parts["fit"]) + len(parts["select"])
    return Splits(used[:first], used[first:second], used[second:], total - len(used))


def _only(items: Items, indices: Any) -> Items:
    """These of the source's items as a source of their own, so that no other is tokenized."""
    chosen = replace(items, indices=np.asarray(indices))
    return items_of(chosen.read(), items.name).tagged(**{k: chosen.tag(k) for k in items.tags})


def _balanced(items: Items) -> Items:
    """An item with A against B is followed by one with B against A, so that any start is even."""
    waiting: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    order: list[int] = []
    for i, item in enumerate(items.read()):
        rival = letter_of(replace(item, positive=item.negative, negative=item.positive))
        if partners := waiting[item.stratum, rival, letter_of(item)]:
            order += [partners.pop(0), i]
        else:
            waiting[item.stratum, letter_of(item), rival].append(i)
    return items[np.array(order, dtype=np.int64)]


def _kept(task: Task, config: SteerConfig, notes: list[str]) -> Items:
    """One stratum, named as the task is."""
    items = task_items(task)
    items = replace(items, tags={k: v for k, v in items.tags.items() if k != "stratum"})
    if len(items) > config.max_keep:
        notes.append(f"Of the {len(items)} items of '{task.name}', {config.max_keep} were scored.")
    return _only(items, _shuffled(range(len(items)), config.seed)[: config.max_keep])


def _openings(items: Iterable[TaskItem], most: int) -> Items:
    """Each distinct prompt. A pair of bare texts lends its first words, from each side in turn."""
    found: dict[str, TaskItem] = {}
    for i, item in enumerate(items):
        if isinstance(item, Contrast):
            # A positive prompt may itself ask for the behaviour.
            sides = [side for side in (item.negative, item.positive) if side]
            words = sides[i % len(sides)].response.split()[:_OPENING_WORDS]
            shared: dict[str, Any] = {"context": item.context, "cluster": item.cluster}
            asked = sides[0].prompt
            item = Item(asked, (".",), **shared) if asked else Text(" ".join(words), **shared)
        found.setdefault(item.question, item)
    chosen = list(found.values())[:most]
    names = [item.unique_name() for item in chosen]
    return items_of(chosen, "openings").tagged(item=names, cluster=[i.cluster for i in chosen])


def _neutral(task: Task, seed: int) -> list[str]:
    texts = [item.text for item in task.require(Text, by="--neutral").items]
    if len(texts) < 4:
        raise InputError(f"'{task.name}' has {len(texts)} neutral text(s). Give at least 4.")
    return _shuffled(texts, seed)
