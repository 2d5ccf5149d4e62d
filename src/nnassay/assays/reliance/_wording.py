"""What the report of a reliance run says in words: its claims, its method and its call."""

from collections.abc import Mapping
from typing import Any

from nnassay.assays.reliance import _arms as arms
from nnassay.assays.reliance._claims import CONTRASTS, SHARE, possible
from nnassay.assays.reliance._config import LanguageConfig, RelianceConfig
from nnassay.report import Rerun, Yours, counted, listed, python_call, settings_in
from nnassay.verdicts import Judgement, matching

MEANINGS = {name: f"{each.reading.capitalize()}." for name, each in CONTRASTS.items()} | {
    SHARE: "The share of the gap to the reference that switching the add-on off closes.",
    arms.HEAD_ACCURACY: "How often each of the add-on's heads is right.",
}
_MOST_NAMED = 10


def contrasts_told(names: list[str]) -> str:
    """The differences that these arms can test, each with its claim's name."""
    told = []
    for name in possible(names):
        above, below, _, past_sham = CONTRASTS[name]
        sham = " and minus sham" * (past_sham and arms.SHAM.name in names)
        told.append(f"{above.name} minus {below.name}{sham} ({name})")
    return listed(told)


def method(config: Mapping[str, Any], judgement: Judgement) -> str:
    scored = matching(judgement.evidence, {"metric": config["metric"], "arm": arms.ON.name})
    sizes = scored["stratum"].value_counts()
    strata = (
        ("the strata " if len(sizes) > 1 else "the stratum ")
        + listed(f"'{name}' ({counted(sizes[name], 'item')})" for name in config["strata"])
        if len(sizes) <= _MOST_NAMED
        else f"{len(sizes)} strata of {sizes.min():,} to {sizes.max():,} items"
    )
    named = "; ".join(
        f"{name}, {arms.BY_NAME[name].about}" + (f" ({config[name]})" if name in config else "")
        for name in config["arms"]
    )
    add_on = f"the adapter {config['adapter']}" if config.get("adapter") else "its add-on"
    scoring = (
        f" Accuracy is exact match of the greedy continuation of a {config['shots']}-shot prompt "
        f"in the template {config['template']!r}."
        if "template" in config
        else ""
    )
    return (
        f"We measured the {config['metric']} of {config['model']} with {add_on}, in {strata}. "
        f"Every item was scored in each arm: {named}.{scoring} In each stratum alone, these "
        f"differences were tested against a margin of {config['margin']:g}, paired by item: "
        f"{contrasts_told(config['arms'])}. A claim was invalid if switching the add-on off "
        "changed no logit. Items are the unit of replication, so the findings hold for these "
        "checkpoints only."
    )


def rerun(config: Mapping[str, Any], *, heads: bool) -> Rerun:
    # Every arm but on and off comes from the argument of its name.
    given: dict[str, Any] = {
        name.replace("-", "_"): Yours(name.replace("-", "_"), config.get(name))
        for name in config["arms"]
        if name not in (arms.ON.name, arms.OFF.name)
    }
    return python_call(
        "reliance",
        Yours("model", config["model"]),
        Yours("strata", listed(config["strata"][:_MOST_NAMED])),
        metric=None if config["metric"] == "accuracy" else Yours("metric"),
        switch=Yours("switch", "or None, for a PEFT adapter")
        if not config.get("adapter")
        else None,
        adapter=config.get("adapter"),
        heads=Yours("heads") if heads else None,
        **given,
        **settings_in(config, LanguageConfig if "template" in config else RelianceConfig),
    )
