"""The designs that the assays use, each as a simulator of tables with a known truth.

A simulator takes a generator, a number of tables and an effect, which is how far the truth lies
on the claimed side of the margin.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.random import Generator

from nnassay.evidence import MIN_DRAWS, Role
from nnassay.stats import DRAW, Floats
from nnassay.studies.verdicts import _rivals as textbook
from nnassay.studies.verdicts._rivals import best, bootstrap
from nnassay.studies.verdicts._tables import Tables, Values
from nnassay.verdicts import Overall

_SEEDS, _ITEMS, _BOTH = ("seed",), ("item",), ("seed", "item")
_CROSSED = ("cluster", "item")

Missing = Literal["worst", "drop"] | None


def seeds(rng: Generator, count: int, effect: float, *, n: int, claims: int = 1) -> Tables:
    """Normal scores on shared seeds. Of several treatments, only the first has the effect."""
    scores = rng.normal(size=(count, 1, n)) + rng.normal(size=(count, claims + 1, n))
    truths = effect * (np.arange(claims) == 0)
    treatments, baseline = scores[:, 1:] + truths[:, None], scores[:, 0]
    gains = treatments - baseline[:, None]
    place, chosen = best(gains)
    arms = [Values(Role.TREATMENT, _SEEDS, each) for each in treatments.swapaxes(0, 1)]
    arms.append(Values(Role.BASELINE, _SEEDS, baseline))
    return Tables(arms, effect, textbook.paired_t(gains), bootstrap(rng, chosen, truths[place]))


def paired_rates(rng: Generator, count: int, effect: float) -> Tables:
    """50 yes/no items of varied difficulty."""
    chance = rng.uniform(0.2, 0.6, (count, 50))
    ours, base = _yes_no(rng, chance + effect), _yes_no(rng, chance)
    usual = bootstrap(rng, ours - base, effect)
    return Tables(_pair(_ITEMS, ours, base), effect, textbook.mcnemar(ours - base), usual)


def retained(rng: Generator, count: int, effect: float) -> Tables:
    """200 yes/no items near the ceiling, and the claim that less than 0.05 is lost."""
    chance, margin = rng.uniform(0.94, 1, (count, 200)), -0.05
    truth = margin + effect
    ours, base = _yes_no(rng, chance + truth), _yes_no(rng, chance)
    usual = bootstrap(rng, ours - base, truth, margin)
    found = textbook.mcnemar(ours - base, margin)
    return Tables(_pair(_ITEMS, ours, base), truth, found, usual, margin)


def nested(rng: Generator, count: int, effect: float) -> Tables:
    """5 seeds, each with 40 yes/no items of its own. A seed can favour an arm."""
    chance = rng.uniform(0.2, 0.5, (count, 5, 40))
    ours, base = (
        _yes_no(rng, chance + gain + rng.uniform(-0.1, 0.1, (count, 5, 1))) for gain in (effect, 0)
    )
    gains = (ours - base).mean(axis=2)
    usual = bootstrap(rng, gains, effect)
    return Tables(_pair(_BOTH, ours, base), effect, textbook.paired_t(gains), usual, nested=True)


def high_rate(
    rng: Generator, count: int, effect: float, *, beta: tuple[float, float], shared: bool
) -> Tables:
    """One arm's rate against a threshold: 5 seeds with Beta rates, and 100 yes/no items each."""
    truth = beta[0] / sum(beta)
    margin, rates = truth - effect, rng.beta(*beta, (count, 5, 1))
    # A power of a uniform has the mean 1 / (1 + power), so the items leave a seed's rate as it is.
    chance = rng.random((count, 1 if shared else 5, 100)) ** (1 / rates - 1)
    outcomes = _yes_no(rng, chance)
    by_seed = outcomes.mean(axis=2)
    found = textbook.logit_t(outcomes if shared else by_seed, margin)
    usual = bootstrap(rng, by_seed, truth, margin)
    return Tables(
        [Values(Role.TREATMENT, _BOTH, outcomes)], truth, found, usual, margin, not shared
    )


def crossed(
    rng: Generator, count: int, effect: float, *, n: int, by_seed: float = 0.5, by_item: float = 0.5
) -> Tables:
    """Normal scores on seeds that share 50 items. A seed can favour an arm, and so can an item."""

    def scores(seed_spread: float, item_spread: float, noise: float) -> Floats:
        effects = rng.normal(0, seed_spread, (count, n, 1)) + rng.normal(
            0, item_spread, (count, 1, 50)
        )
        return effects + rng.normal(0, noise, effects.shape)

    shared = scores(1, 1, 0)
    ours, base = (shared + gain + scores(by_seed, by_item, 0.5) for gain in (effect, 0))
    return _on_shared_items(rng, ours, base, effect)


def crossed_rates(rng: Generator, count: int, effect: float) -> Tables:
    """3 seeds that share 50 yes/no items."""

    def outcomes(rate: float) -> Floats:
        by_seed = rng.uniform(-0.1, 0.1, (count, 3, 1))
        return _yes_no(rng, rate + by_seed + rng.uniform(-0.15, 0.15, (count, 1, 50)))

    return _on_shared_items(rng, outcomes(0.25 + effect), outcomes(0.25), effect)


def donors(rng: Generator, count: int, effect: float) -> Tables:
    """5 donors into 5 recipients, on 40 yes/no items. The baseline has no donor."""
    chance = rng.uniform(0.3, 0.5, (count, 1, 5, 40))
    shapes = ((5, 1, 1), (1, 5, 1), (1, 1, 40))
    favour = sum(rng.uniform(-0.1, 0.1, (count, *shape)) for shape in shapes)
    ours, base = _yes_no(rng, chance + effect + favour), _yes_no(rng, chance)
    arms = [
        Values(Role.TREATMENT, ("donor", "recipient", "item"), ours),
        Values(Role.BASELINE, ("recipient", "item"), base[:, 0]),
    ]
    by_pair = (ours - base).mean(axis=3).reshape(count, -1)
    return Tables(arms, effect, textbook.quasi_f(ours - base), bootstrap(rng, by_pair, effect))


def random_null(rng: Generator, count: int, effect: float) -> Tables:
    """Normal scores on 50 items. With no effect, the treatment is one more random direction."""
    luck = rng.normal(0, 0.2, (count, MIN_DRAWS + 1, 1))
    scores = luck + rng.normal(size=(count, 1, 50)) + rng.normal(size=(count, MIN_DRAWS + 1, 50))
    ours, draws, truth = scores[:, 0] + effect, scores[:, 1:], luck[:, 0, 0] + effect
    return Tables(
        [Values(Role.TREATMENT, _ITEMS, ours), Values(Role.NULL, (DRAW, "item"), draws)],
        truth,
        textbook.rank(ours.mean(axis=1), draws.mean(axis=2)),
        bootstrap(rng, ours - draws.mean(axis=1), truth),
    )


def search(rng: Generator, count: int, effect: float, *, null: bool) -> Tables:
    """24 settings, chosen among on 50 yes/no items and tested on 100. One peak has the effect."""
    chance = rng.uniform(0.05, 0.55, (count, 1, 150))
    gains = effect * np.exp(-((np.arange(24) - 12) ** 2) / 18)

    def searched(truths: Floats) -> tuple[Floats, Floats, Floats]:
        """The truth and the test outcomes of the choice on select, and all settings' outcomes."""
        select, test = np.split(_yes_no(rng, chance + truths[:, None]), [50], axis=2)
        place = best(select)[0]
        return truths[place], test[np.arange(count), place], test

    truth, ours, family = searched(gains)
    controls = {Role.BASELINE: searched(np.zeros(1))}
    if null:
        controls[Role.NULL] = searched(0 * gains)
    arms = [Values(Role.TREATMENT, _ITEMS, ours)]
    arms += [Values(role, _ITEMS, chosen) for role, (_, chosen, _) in controls.items()]
    found = np.all([textbook.mcnemar(ours - arm.values) for arm in arms[1:]], axis=0)
    place, lucky = best(family)
    rival = best(np.concatenate([every for _, _, every in controls.values()], axis=1))[1]
    return Tables(arms, truth, found, bootstrap(rng, lucky - rival, gains[place]))


def clusters(
    rng: Generator, count: int, effect: float, *, sizes: Sequence[int], yes_no: bool
) -> Tables:
    """Items that share a passage, which can favour an arm."""
    groups, shape = np.repeat(range(len(sizes)), sizes), (count, len(sizes))
    if yes_no:
        chance, favour = (
            rng.uniform(*ends, shape)[:, groups] for ends in ((0.2, 0.3), (-0.2, 0.2))
        )
        ours, base = _yes_no(rng, chance + effect + favour), _yes_no(rng, chance - favour)
    else:
        ours, base = (
            gain + rng.normal(0, 0.5, shape)[:, groups] + rng.normal(size=(count, len(groups)))
            for gain in (effect, 0)
        )
    found, usual = (
        textbook.cluster_robust_t(ours - base, groups),
        bootstrap(rng, ours - base, effect),
    )
    return Tables(_pair(_ITEMS, ours, base), effect, found, usual, groups={"cluster": groups})


def crossed_clusters(rng: Generator, count: int, effect: float) -> Tables:
    """Normal scores on 5 seeds that share 12 passages of 4 items."""
    ours, base = (
        gain
        + rng.normal(0, 0.3, (count, 5, 1, 1))
        + rng.normal(0, 0.5, (count, 1, 12, 1))
        + rng.normal(size=(count, 5, 12, 4))
        for gain in (effect, 0)
    )
    return Tables(
        _pair(_BOTH, ours.reshape(count, 5, -1), base.reshape(count, 5, -1)),
        effect,
        textbook.quasi_f((ours - base).mean(axis=3)),
        bootstrap(rng, (ours - base).mean(axis=(2, 3)), effect),
        groups={"cluster": np.repeat(range(12), 4)},
    )


def templates(rng: Generator, count: int, effect: float) -> Tables:
    """40 yes/no questions under each of 6 templates. Either can favour an arm."""
    favour = rng.uniform(-0.05, 0.05, (count, 6, 1)) + rng.uniform(-0.25, 0.25, (count, 1, 40))
    ours, base = _yes_no(rng, 0.4 + effect + favour), _yes_no(rng, 0.4 - favour)
    usual = bootstrap(rng, (ours - base).reshape(count, -1), effect)
    return Tables(_pair(_CROSSED, ours, base), effect, textbook.quasi_f(ours - base), usual)


def ragged_templates(rng: Generator, count: int, effect: float) -> Tables:
    """Normal scores under 12 templates. All have the same 8 questions, and 3 more of their own."""
    asked = np.hstack([np.ones((12, 8)), np.eye(12).repeat(3, axis=1)]) > 0
    ours, base = (
        gain
        + rng.normal(0, 0.2, (count, 12, 1))
        + rng.normal(0, 0.5, (count, 1, 44))
        + rng.normal(0, 0.5, (count, 12, 44))
        for gain in (effect, 0)
    )
    gains = (ours - base)[:, asked]
    arms = [arm._replace(absent=~asked) for arm in _pair(_CROSSED, ours, base)]
    found = textbook.cluster_robust_t(gains, asked.nonzero()[1])
    return Tables(arms, effect, found, bootstrap(rng, gains, effect))


def renumbered(rng: Generator, count: int, effect: float) -> Tables:
    """30 passages of 8 yes/no items, which are numbered afresh in each and so taken as crossed."""
    tables = clusters(rng, count, effect, sizes=[8] * 30, yes_no=True)
    ours, base = (arm.values.reshape(count, 30, 8) for arm in tables.arms)
    return Tables(_pair(_CROSSED, ours, base), effect, tables.textbook, tables.usual)


def repeats(rng: Generator, count: int, effect: float) -> Tables:
    """5 yes/no answers to each of 40 items, which an arm mostly has all right or all wrong."""
    ours, base = (
        _yes_no(rng, rng.beta(rate, 1 - rate, (count, 40, 1)).repeat(5, axis=2))
        for rate in (0.4 + effect, 0.4)
    )
    return _repeated(rng, "item", ours, base, effect)


def steps(rng: Generator, count: int, effect: float) -> Tables:
    """5 seeds, each with a normal score at 20 steps."""
    ours, base = (
        gain + rng.normal(size=(count, 5, 1)) + rng.normal(0, 0.5, (count, 5, 20))
        for gain in (effect, 0)
    )
    return _repeated(rng, "seed", ours, base, effect)


def lost_items(rng: Generator, count: int, effect: float) -> Tables:
    """100 yes/no items. A quarter of the treatment's wrong answers end in an error."""
    chance = rng.uniform(0.2, 0.6, (count, 100))
    ours, base = _yes_no(rng, chance + effect), _yes_no(rng, chance)
    found = textbook.mcnemar(ours - base)
    ours[(ours == 0) & (rng.random(ours.shape) < 0.25)] = np.nan
    usual = bootstrap(rng, ours - base, effect)
    return Tables(_pair(_ITEMS, ours, base), effect, found, usual, claim={"missing": "worst"})


def crashed_seeds(rng: Generator, count: int, effect: float) -> Tables:
    """Normal scores on 10 seeds. The treatment's worst runs, 3 in 10, crash."""
    luck, base = rng.normal(size=(2, count, 10))
    ours = np.where(luck < -0.52, np.nan, luck + effect)
    lowest = np.nanmin([ours, base], axis=(0, 2))[:, None]
    found = textbook.paired_t(np.where(np.isnan(ours), lowest, ours) - base)
    usual = bootstrap(rng, ours - base, effect)
    return Tables(_pair(_SEEDS, ours, base), effect, found, usual, claim={"missing": "worst"})


def absent_seeds(rng: Generator, count: int, effect: float, *, missing: Missing) -> Tables:
    """Normal scores on 10 seeds of each arm's own. The treatment's worst, 3 in 10, have no row."""
    luck, base = rng.normal(size=(2, count, 10))
    # Two runs are left at least, or there is no interval to judge.
    lost = (luck < -0.52) & (luck < np.sort(luck)[:, -2:-1])
    ours = Values(Role.TREATMENT, _SEEDS, luck + effect, lost)
    lowest = np.nanmin([ours.seen, base], axis=(0, 2))[:, None]
    return Tables(
        [ours, Values(Role.BASELINE, _SEEDS, base)],
        effect,
        textbook.welch(np.where(lost, lowest, ours.values), base),
        bootstrap(rng, ours.seen - base, effect),
        unshared=True,
        claim=_lacking(missing),
    )


def absent_answers(
    rng: Generator, count: int, effect: float, *, missing: Missing, unit: str
) -> Tables:
    """5 yes/no answers to each of 40 items, as repeats or from seeds of each arm's own.

    After an item's first answer, 4 in 10 of the treatment's wrong ones have no row.
    """
    chance = rng.uniform(0.2, 0.6, (count, 1, 40)).repeat(5, axis=1)
    right, base = _yes_no(rng, chance + effect), _yes_no(rng, chance)
    lost = (right == 0) & (rng.random(right.shape) < 0.4) & (np.arange(5) > 0)[:, None]
    ours = Values(Role.TREATMENT, (unit, "item"), right, lost)
    gains = right - base
    return Tables(
        [ours, Values(Role.BASELINE, ours.units, base)],
        effect,
        textbook.quasi_f(gains) if unit == "seed" else textbook.paired_t(gains.mean(axis=1)),
        bootstrap(rng, np.nanmean(ours.seen, axis=1) - base.mean(axis=1), effect),
        unshared=unit == "seed",
        claim=_lacking(missing),
    )


def cut_short(rng: Generator, count: int, effect: float, *, missing: Missing) -> Tables:
    """5 seeds whose scores rise over 20 steps. The baseline's runs end after 8 to 16 of them."""
    ours, base = (
        gain + np.arange(20) / 2 + rng.normal(size=(count, 5, 1)) + rng.normal(size=(count, 5, 20))
        for gain in (effect, 0)
    )
    ended = np.arange(20) >= rng.integers(8, 17, (count, 5, 1))
    arms = _pair(("seed", "repeat"), ours, base)
    arms[1] = arms[1]._replace(absent=ended)
    common = np.where(ended.any(axis=1, keepdims=True), np.nan, ours - base)
    return Tables(
        arms,
        effect,
        textbook.paired_t(np.nanmean(common, axis=2)),
        bootstrap(rng, ours.mean(axis=2) - np.nanmean(arms[1].seen, axis=2), effect),
        claim=_lacking(missing) | {"steps": True},
    )


def strata(rng: Generator, count: int, effect: float) -> Tables:
    """Normal scores on 10 tasks of 20 items. Only the first task has the effect."""
    truths = effect * (np.arange(10) == 0)
    ours, base = rng.normal(size=(2, count, 10, 20))
    ours += truths[:, None]
    place, chosen = best(ours - base)
    return Tables(
        _pair(_ITEMS, ours.reshape(count, -1), base.reshape(count, -1)),
        effect,
        textbook.paired_t(ours - base),
        bootstrap(rng, chosen, truths[place]),
        groups={"stratum": np.repeat([*"abcdefghij"], 20)},
    )


def overall(
    rng: Generator, count: int, effect: float, *, weights: Literal["equal", "size"] | None
) -> Tables:
    """6 tasks of 20 to 160 yes/no items, of which the larger favour the treatment.

    With no `weights`, the tasks are drawn afresh for each table, and the claim is about their kind.
    """
    names, sizes = (*"abcdef",), np.array([20, 20, 30, 40, 80, 160])
    shares = sizes / sizes.sum() if weights == "size" else np.full(6, 1 / 6)
    favour = np.linspace(-0.07, 0.07, 6)[None]
    favour = favour - favour @ shares if weights else rng.uniform(-0.15, 0.15, (count, 6))
    chance = rng.uniform(0.2, 0.6, (count, sizes.sum()))
    ours, base = _yes_no(rng, chance + effect + favour.repeat(sizes, axis=1)), _yes_no(rng, chance)
    tasks = np.split(ours - base, sizes.cumsum()[:-1], axis=1)
    if weights:
        found = textbook.stratified_z(tasks, shares)
    else:
        found = textbook.paired_t(np.stack([own.mean(axis=1) for own in tasks], axis=1))
    return Tables(
        _pair(_ITEMS, ours, base),
        effect,
        found,
        bootstrap(rng, ours - base, effect),
        groups={"stratum": np.repeat(names, sizes)},
        claim={
            "overall": Overall(strata=names, weights=weights or "equal", generalize=not weights)
        },
    )


def prompts(rng: Generator, count: int, effect: float) -> Tables:
    """Normal scores of one test of 30 items under 4 prompts, which are strata."""
    ours, base = (
        gain + rng.normal(size=(count, 1, 30)) + rng.normal(0, 0.5, (count, 4, 30))
        for gain in (effect, 0)
    )
    return Tables(
        _pair(("stratum", "item"), ours, base),
        effect,
        textbook.paired_t((ours - base).mean(axis=1)),
        bootstrap(rng, (ours - base).reshape(count, -1), effect),
        claim={"overall": Overall(strata=(*"0123",), may_share_items=True)},
    )


def no_worse(rng: Generator, count: int, effect: float) -> Tables:
    """Normal losses on 5 seeds, and the claim that they rise by less than 2.1."""
    margin, (ours, base) = -2.1, rng.normal(size=(2, count, 5))
    truth = -margin - effect
    gains = base - ours - truth
    found, usual = textbook.paired_t(gains - margin), bootstrap(rng, gains, -truth, margin)
    arms = _pair(_SEEDS, ours + truth, base)
    return Tables(arms, truth, found, usual, margin, claim={"direction": "below"})


def equivalent(rng: Generator, count: int, effect: float, *, yes_no: bool) -> Tables:
    """400 yes/no items with a margin of 0.05, or normal scores on 5 seeds with one of 2.4."""
    margin = 0.05 if yes_no else 2.4
    truth = effect - margin
    if yes_no:
        chance = rng.uniform(0.88, 1, (count, 400))
        ours, base = _yes_no(rng, chance + truth), _yes_no(rng, chance)
        sides = [textbook.mcnemar(gains, -margin) for gains in (ours - base, base - ours)]
    else:
        ours, base = (gain + rng.normal(size=(count, 5)) for gain in (truth, 0))
        sides = [textbook.paired_t(gains + margin) for gains in (ours - base, base - ours)]
    arms = _pair(_ITEMS if yes_no else _SEEDS, ours, base)
    usual = bootstrap(rng, ours - base, truth, None)
    return Tables(arms, truth, sides[0] & sides[1], usual, margin, claim={"direction": "within"})


def skewed(rng: Generator, count: int, effect: float) -> Tables:
    """50 items, on which the treatment has a log-normal loss with a long tail."""
    ours = effect + np.exp(1.5**2 / 2) - rng.lognormal(0, 1.5, (count, 50))
    base = rng.normal(0, 0.5, ours.shape)
    usual = bootstrap(rng, ours - base, effect)
    return Tables(_pair(_ITEMS, ours, base), effect, textbook.paired_t(ours - base), usual)


def diverging(rng: Generator, count: int, effect: float) -> Tables:
    """5 seeds. The treatment gains 1, but one run in 10 diverges and loses 9."""
    ours, base = rng.normal(0, 0.2, (2, count, 5))
    ours += effect + np.where(rng.random(ours.shape) < 0.1, -9, 1)
    usual = bootstrap(rng, ours - base, effect)
    return Tables(_pair(_SEEDS, ours, base), effect, textbook.paired_t(ours - base), usual)


def _repeated(rng: Generator, unit: str, ours: Floats, base: Floats, truth: float) -> Tables:
    found = textbook.paired_t((ours - base).mean(axis=2))
    usual = bootstrap(rng, (ours - base).reshape(len(ours), -1), truth)
    return Tables(_pair((unit, "repeat"), ours, base), truth, found, usual)


def _lacking(missing: Missing) -> dict[str, Any]:
    return {"may_lack_rows": True, "missing": missing}


def _yes_no(rng: Generator, chance: Floats) -> Floats:
    return (rng.random(chance.shape) < chance).astype(float)


def _pair(units: tuple[str, ...], ours: Floats, base: Floats) -> list[Values]:
    return [Values(Role.TREATMENT, units, ours), Values(Role.BASELINE, units, base)]


def _on_shared_items(rng: Generator, ours: Floats, base: Floats, truth: float) -> Tables:
    usual = bootstrap(rng, (ours - base).mean(axis=2), truth)
    return Tables(_pair(_BOTH, ours, base), truth, textbook.quasi_f(ours - base), usual)


class Design(NamedTuple):
    """A simulator, and an effect that the textbook's test finds about 7 times in 10.

    Attributes:
        in_scope: False where no method can bound false support. Only that rate is measured there.
        covers: False where the rows can be read in two ways and no flag says which is right. The
            verdict allows for both, and the interval is that of the other reading.
    """

    simulate: Callable[[Generator, int, float], Tables]
    effect: float = 0.0
    in_scope: bool = True
    covers: bool = True


_UNEQUAL = (2, 3, 5, 10, 20, 40)

DESIGNS = {
    "3 seeds": Design(partial(seeds, n=3), 4.0),
    "5 seeds": Design(partial(seeds, n=5), 2.1),
    "paired rates": Design(paired_rates, 0.24),
    "paired rates, retained": Design(retained, 0.05),
    "nested items": Design(nested, 0.2),
    "high rate, nested": Design(partial(high_rate, beta=(18, 2), shared=False), 0.14),
    "high rate, shared": Design(partial(high_rate, beta=(18, 2), shared=True), 0.14),
    "high rate, rare bad seeds": Design(partial(high_rate, beta=(4.5, 0.5), shared=False), 0.3),
    "2 seeds x items": Design(partial(crossed, n=2), 5.8),
    "3 seeds x items": Design(partial(crossed, n=3), 1.9),
    "3 x items, seeds lead": Design(partial(crossed, n=3, by_item=0.1), 2.0),
    "3 x items, items lead": Design(partial(crossed, n=3, by_seed=0.05), 0.32),
    "3 seeds x yes/no items": Design(crossed_rates, 0.4),
    "5 seeds x items": Design(partial(crossed, n=5), 1.05),
    "5 x items, noise leads": Design(partial(crossed, n=5, by_seed=0, by_item=0.2), 0.16),
    "donors x recipients": Design(donors, 0.16),
    "random null": Design(random_null, 0.6),
    "search": Design(partial(search, null=False), 0.2),
    "search, null searched too": Design(partial(search, null=True), 0.23),
    "8 claims at once": Design(partial(seeds, n=5, claims=8), 3.6),
    "30 clusters, yes/no": Design(partial(clusters, sizes=[8] * 30, yes_no=True), 0.15),
    "6 unequal clusters": Design(partial(clusters, sizes=_UNEQUAL, yes_no=False), 1.1),
    "6 unequal clusters, yes/no": Design(partial(clusters, sizes=_UNEQUAL, yes_no=True), 0.4),
    "5 seeds x clusters": Design(crossed_clusters, 0.8),
    "templates x questions": Design(templates, 0.18),
    "templates x questions, ragged": Design(ragged_templates, 0.49),
    "clusters taken as crossed": Design(renumbered, 0.15),
    "repeated answers": Design(repeats, 0.22),
    "a row a step": Design(steps, 2.1),
    "lost items": Design(lost_items, 0.18),
    "crashed seeds": Design(crashed_seeds, 4.0),
    "absent seeds": Design(partial(absent_seeds, missing="worst"), 4.0),
    "absent seeds, no flag": Design(partial(absent_seeds, missing=None), 4.0, covers=False),
    "absent answers": Design(partial(absent_answers, missing="worst", unit="repeat"), 0.125),
    "absent answers, no flag": Design(
        partial(absent_answers, missing=None, unit="repeat"), 0.125, covers=False
    ),
    "absent items": Design(partial(absent_answers, missing="worst", unit="seed"), 0.2),
    "absent items, no flag": Design(
        partial(absent_answers, missing=None, unit="seed"), 0.2, covers=False
    ),
    "runs cut short": Design(partial(cut_short, missing="drop"), 2.2),
    "runs cut short, no flag": Design(partial(cut_short, missing=None), 2.2, covers=False),
    "10 strata at once": Design(strata, 1.2),
    "overall, equal weights": Design(partial(overall, weights="equal"), 0.125),
    "overall, by size": Design(partial(overall, weights="size"), 0.09),
    "overall, tasks like these": Design(partial(overall, weights=None), 0.18),
    "overall, one test, no flag": Design(prompts, 0.7, covers=False),
    "no worse, 5 seeds": Design(no_worse, 2.1),
    "equivalent, yes/no": Design(partial(equivalent, yes_no=True), 0.05),
    "equivalent, 5 seeds": Design(partial(equivalent, yes_no=False), 2.4),
    "skewed losses": Design(skewed, in_scope=False),
    "a rare diverging seed": Design(diverging, in_scope=False),
}
