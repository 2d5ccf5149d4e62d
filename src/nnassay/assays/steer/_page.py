"""The report of a steering run: what moved, at what harm, and what the model then wrote."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nnassay.assays.steer import _design as names
from nnassay.assays.steer._design import PROMPT, UNTOUCHED, VECTOR, SteerConfig
from nnassay.report import (
    COLOURS,
    MARKERS,
    SHADES,
    Curves,
    Figure,
    Intervals,
    Page,
    Rerun,
    Table,
    Yours,
    listed,
    paged,
    python_call,
    settings_in,
)
from nnassay.runs import Manifest
from nnassay.verdicts import Judgement, estimate_by, matching

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MEANINGS = {
    "steers": "The vector moves the log-odds further than nulls that do as much harm.",
    "shows-in-text": "Generated text follows the vector more often than it follows the nulls.",
    "transfers": "The donor's vector steers this model, whose own vector works too.",
    "retains": "The vector does no more harm to these items than the margin.",
    "beats-prompt": "The vector moves the log-odds further than an instruction does.",
    "share-recovered": "The donor's vector's gain, as a share of that of the model's own.",
    "harm": "How far the vector moves the model on neutral text that did not set its strength.",
    "moves-wrong-way": "How many items the vector moves the wrong way.",
}
_GAIN_AXIS = "gain in log-odds (nats)"
_SAMPLES_IN_NOTES = 3
_NULL_MARKERS = {names.RANDOM_VECTOR: "x", names.SHUFFLED_LABELS: "s", names.SHUFFLED_PAIRS: "+"}


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    config, details, rows = manifest.config, manifest.details, judgement.evidence
    tested = matching(rows, {"step": "test"})
    gains = matching(tested, {"metric": names.GAIN})
    chosen = matching(rows, {"step": "scale", "metric": names.STRENGTH, "arm": VECTOR.name})
    by_arm = ["direction", "metric", "stratum", "arm", "role"]
    levels = _levels(tested[tested["metric"] != names.LOG_ODDS], by_arm, details["about"])
    by_letter = ["direction", "metric", "letter", "arm", "role"]
    letters = _levels(gains.dropna(subset="letter"), by_letter, details["about"])
    ladder = matching(rows, {"step": "ladder"})
    samples = _samples(details["openings"], rows)
    tables = [
        Table("samples", "Greedy text, untouched and at 1, 5 and 10 times the budget.", samples),
        Table(
            "arms", "Each arm on test.", levels.assign(about=levels["arm"].map(details["about"]))
        ),
        Table("letters", "The gain on the items of each positive letter.", letters),
        Table("contrasts", "The vector minus each of its controls, on test.", judgement.contrasts),
        Table("draws", "Each draw's layer, strength, harm and gain.", draws := _draws(rows)),
        Table(
            "strengths",
            "The vector at other budgets.",
            _estimates(ladder, ["direction", "budget", "metric"]),
        ),
        Table("prompt", "The first test item as the model saw it.", _shown(details["shown"])),
    ]
    given = {name: Yours(name) for name in ("vector", "judge", "keep") if config[name]}
    given |= {name: Yours(name, config[name]) for name in ("openings", "neutral") if name in config}
    return Page(
        title=f"Does the '{config['task']}' vector steer {config['model']}?",
        method=_method(manifest),
        claims=_MEANINGS,
        notes=[*_about_the_vector(config, chosen), *_quoted(samples), *manifest.notes],
        figures=list(_figures(config, rows, levels, letters, draws)),
        tables=[table for table in tables if not table.rows.empty],
        usage=_usage(manifest, chosen),
        rerun=python_call(
            "steer",
            Yours("model", config["model"]),
            Yours("task", config["task"]),
            donor=Yours("donor", config["donor"]) if config["donor"] else None,
            **given,
            **settings_in(config, SteerConfig),
        ),
        packages=("torch", "transformers"),
    )


def _estimates(rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """As `estimate_by`, with harm on the scale of its finding."""
    is_harm = rows["metric"] == names.HARM
    parts = (
        estimate_by(rows[~is_harm], by),
        estimate_by(rows[is_harm], by, scale=names.HARM_SCALE),
    )
    return pd.concat([each for each in parts if len(each)] or parts[:1], ignore_index=True)


def _levels(rows: pd.DataFrame, by: list[str], arms: Iterable[str]) -> pd.DataFrame:
    """Each arm's estimates, in the arms' order. Gains are counted from the untouched model."""
    levels = _estimates(rows, by)
    zero = (levels["arm"] == UNTOUCHED.name) & levels["metric"].isin([names.GAIN, names.WRONG_WAY])
    levels.loc[zero, ["low", "high", "method"]] = 0.0, 0.0, "0 by definition"
    order = {name: i for i, name in enumerate((*names.SIGNS, *arms))}
    ranked = levels.sort_values(["direction", "arm"], key=lambda each: each.map(order))
    return ranked.reset_index(drop=True)


def _draws(rows: pd.DataFrame) -> pd.DataFrame:
    metrics = [names.STRENGTH, names.HARM, names.GAIN]
    own = rows[rows["step"].isin(["scale", "test"]) & rows["metric"].isin(metrics)]
    keys = ["direction", "arm", "role", "draw", "layer"]
    means = own.dropna(subset="layer").groupby([*keys, "metric"], dropna=False)["value"].mean()
    return means.unstack().reindex(columns=metrics).reset_index().rename_axis(columns=None)


def _samples(openings: Mapping[str, str], rows: pd.DataFrame) -> pd.DataFrame:
    """Opening by opening: the untouched text, the instructed one, and each steered one."""
    said = matching(rows, {"metric": names.COLLAPSED})
    plain = [matching(said, {"arm": arm.name}) for arm in (UNTOUCHED, PROMPT)]
    said = pd.concat([*(e.assign(direction=None) for e in plain), said[said["step"] == "ladder"]])
    table = pd.DataFrame({"item": list(openings), "opening": list(openings.values())}).merge(said)
    table["collapsed"] = table["value"].map({1: "yes", 0: ""})
    return table[["opening", "arm", "direction", "budget", "said", "collapsed"]]


def _quoted(samples: pd.DataFrame) -> Iterator[str]:
    """A few samples at the budget, since a score can move while the text does not."""
    for opening, own in list(samples.groupby("opening", sort=False))[:_SAMPLES_IN_NOTES]:
        firsts = own[own["arm"] != PROMPT.name].drop_duplicates("direction")
        texts = (
            f"{row.arm if pd.isna(row.direction) else row.direction}: {row.said.strip()!r}"
            + (" (collapsed)" if row.collapsed else "")
            for row in firsts.itertuples()
        )
        end = opening if len(opening) <= 60 else f"…{opening[-59:]}"
        yield f"After {end!r}, {'; '.join(texts)}"


def _shown(arms: Mapping[str, list[list[dict[str, Any]]]]) -> pd.DataFrame:
    def marked(tokens: list[dict[str, Any]], mark: str) -> str:
        runs = groupby(tokens, key=lambda token: token[mark])
        parts = ((is_on, "".join(token["text"] for token in run)) for is_on, run in runs)
        return "".join(f"⟦{text}⟧" if is_on else text for is_on, text in parts)

    return pd.DataFrame(
        {"arm": arm, "side": side}
        | {f"⟦{mark}⟧": marked(tokens, mark) for mark in ("scored", "edited")}
        for arm, answers in arms.items()
        for side, tokens in zip(("positive", "negative"), answers, strict=True)
    )


def _about_the_vector(config: Mapping[str, Any], chosen: pd.DataFrame) -> Iterator[str]:
    for first in chosen.head(1).itertuples():
        if config["ablate"]:
            yield f"{first.value:.0%} of the direction was projected out after block {first.layer}."
        else:
            norms = listed(f"{row.value:.3g} {row.direction}" for row in chosen.itertuples())
            yield f"The vector was added after block {first.layer}, with a norm of {norms}."


def _usage(manifest: Manifest, chosen: pd.DataFrame) -> Rerun | None:
    if chosen.empty:
        return None
    config, first = manifest.config, chosen.iloc[0]
    layer = int(first["layer"])
    change = "h + v.to(h)" if first["direction"] == "toward" else "h - v.to(h)"
    if config["ablate"]:
        change = f"h - {first['value']:.6g} * (h @ v.to(h))[..., None] * v.to(h)"
    site = (
        f"nnassay.Site({manifest.details['sites'][str(layer)]!r}, "
        f"positions=slice({1 if config['positions'] == 'all' else -1}, None))"
    )
    lines = [
        "import nnassay, safetensors.torch",
        "",
        f"v = safetensors.torch.load_file('artifacts/vector.safetensors')['direction.{layer}']",
        f"with nnassay.edit(model, {{{site}: lambda h: {change}}}):",
        f"    output = model.generate(**inputs, max_new_tokens={config['max_new_tokens']})",
    ]
    advice = "In Python, from the run's folder. "
    if config["ablate"] or layer == 0:
        advice += "A GGUF control vector can neither project nor edit block 0, so there is none."
    else:
        advice += (
            "For llama.cpp, give --control-vector artifacts/vector.gguf, which points toward the "
            "behaviour and is added at every position."
        )
    return Rerun("\n".join(lines), advice)


@dataclass(frozen=True)
class _GainAndHarm:
    """The vector's curve as its strength grows, among its nulls' draws."""

    title: str
    curve: pd.DataFrame
    draws: pd.DataFrame
    budget: float
    height: float = 2.0

    def draw(self, axes: "Axes") -> None:
        curve = self.curve.assign(label=VECTOR.name, role=str(VECTOR.role))
        axis_names = ("harm (KL, nats a token)", _GAIN_AXIS)
        Curves("", curve, axis_names, limits=None, scales=("log", "linear")).draw(axes)
        axes.hlines(
            curve["estimate"], curve["x_low"], curve["x_high"], COLOURS[VECTOR.role], lw=0.6
        )
        axes.axhline(0, color=COLOURS["baseline"], lw=0.5, zorder=1)
        others = self.draws[self.draws["arm"] != VECTOR.name].groupby(["arm", "role"], sort=False)
        for (arm, role), own in others:
            shape, fill = (_NULL_MARKERS[arm], "none") if role == "null" else (MARKERS[role], None)
            style = {"c": COLOURS[role], "mfc": fill, "ms": 4, "mew": 0.8, "label": arm}
            axes.plot(own[names.HARM], own[names.GAIN], shape, **style)
        # Last, so that the legend lists the arms together.
        axes.axvline(self.budget, color="black", ls=":", lw=0.8, label="budget", zorder=1)
        axes.tick_params(axis="x", which="minor", labelbottom=False)


@dataclass(frozen=True)
class _Histogram:
    """The items' gains, apart for each letter if there are letters."""

    title: str
    rows: pd.DataFrame
    height: float = 1.7

    def draw(self, axes: "Axes") -> None:
        rows = self.rows[np.isfinite(self.rows["value"])]
        edges = np.histogram_bin_edges(rows["value"], bins=20).tolist()
        for i, (letter, own) in enumerate(rows.groupby("letter", dropna=False)):
            colour = COLOURS[VECTOR.role] if pd.isna(letter) else SHADES[i % len(SHADES)]
            label = None if pd.isna(letter) else f"positive is {letter}"
            axes.hist(own["value"], edges, color=colour, alpha=0.7, label=label)
        axes.axvline(0, color="black", ls="--", lw=0.8, label="no change")
        axes.set(xlabel=_GAIN_AXIS, ylabel="items")
        axes.locator_params(axis="y", integer=True)


def _figures(
    config: Mapping[str, Any],
    rows: pd.DataFrame,
    levels: pd.DataFrame,
    letters: pd.DataFrame,
    draws: pd.DataFrame,
) -> Iterator[Figure]:
    def intervals(title: str, own: pd.DataFrame, axis: str) -> Intervals:
        return Intervals(title, own.assign(label=own["arm"]), axis)

    gains = matching(levels, {"metric": names.GAIN})
    keys = ["direction", *(["stratum"] if gains["stratum"].nunique() > 1 else [])]
    panels = [
        intervals(", ".join(key), own, _GAIN_AXIS) for key, own in gains.groupby(keys, sort=False)
    ]
    for direction, own in matching(levels, {"metric": names.SHOWS}).groupby("direction"):
        panels.append(intervals(f"{direction}, in text", own, "share of generated texts"))
    yield from paged("arms", "Each arm on test, at equal harm, with 95% intervals.", panels)
    yield from paged(
        "letters",
        "The gain apart for each positive letter. A vector that only favours one letter gains on "
        "its items what it loses on the other's.",
        [
            intervals(f"{direction}, positive is {letter}", own, _GAIN_AXIS)
            for (direction, letter), own in letters.groupby(["direction", "letter"], sort=False)
        ],
    )
    curves = []
    for direction, own in matching(rows, {"step": "ladder"}).groupby("direction", sort=False):
        gain, harm = (
            _estimates(matching(own, {"metric": metric}), ["budget"])
            for metric in (names.GAIN, names.HARM)
        )
        curve = gain.assign(x=harm["estimate"], x_low=harm["low"], x_high=harm["high"])
        if (curve["x"] > 0).all():
            nulls = matching(draws, {"direction": direction})
            curves.append(_GainAndHarm(direction, curve, nulls, sorted(curve["budget"])[1]))
    yield from paged(
        "gain-and-harm",
        "The gain on test against the harm on held-out neutral text, as the vector grows, with 95% "
        "intervals. A null has a mark for each draw. A score may go on rising as text collapses.",
        curves,
    )
    searched = matching(rows, {"step": "round-1", "metric": names.GAIN})
    points = estimate_by(searched, ["arm", "role", "layer"])
    points = points.assign(x=points["layer"].astype(float), label=points["arm"])
    yield from paged(
        "layers",
        "The gain at each layer, at about the budget, in the search's first round on select, with "
        "95% intervals. The choice was made on these items, which flatters it.",
        [Curves("", points, ("block", _GAIN_AXIS), limits=None, ticked=True)]
        if len(config["layers"]) > 1
        else [],
    )
    own = matching(rows, {"step": "test", "metric": names.GAIN, "arm": VECTOR.name})
    yield from paged(
        "items",
        "The vector's gain on each test item. Those left of the line move the wrong way.",
        [_Histogram(direction, each) for direction, each in own.groupby("direction", sort=False)],
    )


def _method(manifest: Manifest) -> str:
    config, sizes = manifest.config, manifest.details["splits"]
    nulls = [
        f"'{arm.name}' ({arm.about})"
        for arm in names.steered_arms(SteerConfig.from_arguments(config), donor=config["donor"])
        if arm.draws
    ]
    source = f"fitted by the method '{config['method']}' on {sizes['fit']:,} pairs"
    if config["donor"]:
        source += (
            f" in {config['donor']}, at the same relative depth, and carried over by a "
            f"{config['map']} map fitted on task-free text"
        )
    where = "but the first" if config["positions"] == "all" else "from the prompt's last token on"
    sentences = [
        f"We tested a steering vector for '{config['task']}' in {config['model']}, "
        f"{'as it was given' if config['vector'] else source}.",
        f"It was {'projected out of' if config['ablate'] else 'added to'} one block's output at "
        f"every position {where}.",
        f"The nulls, of {config['draws']} draws each, were {listed(nulls)}.",
        f"Every vector was scaled to a KL divergence of {config['budget']:g} nats a token from the "
        f"untouched model, on about {config['neutral_tokens']:,} tokens of neutral text"
        + (", or to that of our vector's whole removal if less." if config["ablate"] else "."),
        f"Each took the best of the blocks {listed(config['layers'])} on {sizes['select']:,} "
        f"other pairs, and was scored once on {sizes['test']:,} more."
        if len(config["layers"]) > 1
        else f"Each was put after block {config['layers'][0]}, and scored once on "
        f"{sizes['test']:,} other pairs.",
        "The score was the change in the log-odds of the positive response against the negative "
        f"one, with a margin of {config['margin']:g} nats.",
    ]
    if config["judge"]:
        sentences.append(
            f"Greedy continuations of up to {config['max_new_tokens']} tokens were judged by "
            f"{config['judge']}, with a margin of {config['text_margin']:g}. A text failed if half "
            "of its pairs of tokens were repeats."
        )
    if config["prompt"]:
        sentences.append(f"The arm 'prompt' had the instruction {config['prompt']!r}.")
    if config["keep"]:
        kept = listed(f"'{name}'" for name in config["keep"])
        sentences.append(f"The vector was to lose less than {config['retain_margin']:g} on {kept}.")
    return " ".join(sentences)
