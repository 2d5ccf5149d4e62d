"""The settings of a comparison, and its claims: one for each treatment, stratum and metric."""

import re
from collections.abc import Collection, Sequence
from typing import Annotated, Literal, NamedTuple

import pandas as pd
from pydantic import BeforeValidator

from nnassay._errors import InputError
from nnassay._settings import Settings, Several
from nnassay.evidence import Role
from nnassay.verdicts import Claim, Overall

CLAIMS = {"better": "beats-controls", "no-worse": "no-worse", "equivalent": "equivalent"}
"""The name of each question's findings."""

OVERALL = "overall"
LARGEST = 1e100
"""Of values, margins and effects. Their squares are summed, and must not overflow."""

_LOSSES = re.compile(
    r"\w*loss(es)?|err|errors?|perplexity|ppl|nll|xent|entropy|kl|divergence|distance|r?mse|map?e"
    r"|[wct]er|fid|bp[bc]|ece|brier|regret|cost|latency|(run)?time|duration|seconds|toxicity"
)
_SCORES = re.compile(
    r"acc|accuracy|f1|auc|auroc|bleu|rouge\w?|reward|recall|precision|correct|match"
)

# An arm may be a number, such as a learning rate.
_Names = Several[Annotated[str, BeforeValidator(str)]]


class CompareConfig(Settings):
    """`nnassay.compare` explains each."""

    margin: float = 0.0
    lower_is_better: bool = False
    lower: _Names = ()
    higher: _Names = ()
    claim: Literal["better", "no-worse", "equivalent"] = "better"
    baseline: _Names = ()
    treatment: _Names = ()
    null: _Names = ()
    arm: str | None = None
    value: str | None = None
    item: str | None = None
    seed: str | None = None
    cluster: str | None = None
    repeat: str | None = None
    stratum: str | None = None
    ignore: _Names = ()
    metric: _Names = ()
    missing: Literal["worst", "drop"] | None = None
    uneven: bool = False
    nested: bool = False
    overall: bool = False
    weights: Literal["equal", "size"] = "equal"
    generalize: bool = False
    decimal: Literal["point", "comma"] | None = None

    def check(self) -> None:
        """Refuses settings that contradict each other."""
        if self.claim != "better" and self.margin <= 0:
            raise InputError(
                f"The claim {self.claim} needs a margin above 0: the largest difference that would "
                "not matter. Give it with --margin."
            )
        if abs(self.margin) > LARGEST:
            raise InputError(
                f"The margin cannot be {self.margin:g}. Give one in the values' units."
            )
        if self.generalize and self.weights == "size":
            raise InputError("With --generalize each stratum counts once. Leave out --weights.")
        if not self.overall and (self.generalize or self.weights == "size"):
            raise InputError("--weights and --generalize shape the overall finding. Add --overall.")


class Design(NamedTuple):
    """What the input showed, beside the evidence itself.

    Attributes:
        crossed: Whether an item occurs in several clusters.
        steps: Whether the repeats are the steps of runs.
        may_share_items: Whether strata have items of one name, or rows with no name at all.
        lower_is_better: The metrics that a log marks so.
        columns: Those that held the scores, if there was one for each arm.
    """

    crossed: bool
    steps: bool
    may_share_items: bool
    lower_is_better: Collection[str]
    columns: Sequence[str]


def picked(found: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """A name picks that metric or, failing that, the metric under each of its filters."""
    kept = []
    for name in wanted:
        exact = [each for each in found if each in (name, name.removesuffix(",none"))]
        if not (own := exact or [each for each in found if each.partition(",")[0] == name]):
            raise InputError(f"There is no metric '{name}'. Use one of {some(found)}.")
        kept += own
    return kept


def some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")


def typed(name: str) -> str:
    """As it is given to a flag."""
    return name if re.fullmatch(r"[\w./]+", name) else repr(name)


def claims_for(evidence: pd.DataFrame, config: CompareConfig, design: Design) -> list[Claim]:
    """Each treatment stands against all the controls, and all are primary."""
    rows = evidence[evidence["split"] == "test"]
    arms = rows[["metric", "stratum", "arm", "role"]].drop_duplicates()
    arms = arms.sort_values(["metric", "stratum", "arm"])
    values = rows.groupby("metric")["value"]
    directions = _directions(arms["metric"].unique().tolist(), config, design)
    claims, overall = [], []
    for metric, measured in arms.groupby("metric"):
        about = {"metric": metric} if arms["metric"].nunique() > 1 else {}
        direction, said = directions[str(metric)]
        caveats = [said, *_of_margin(str(metric), values.get_group(metric).dropna(), config)]
        shared = _claim(measured, config, design).model_copy(
            update={"direction": direction, "caveat": " ".join(caveats).strip()}
        )
        treatments = measured[measured["role"] == Role.TREATMENT]
        for stratum, arm in zip(treatments["stratum"], treatments["arm"], strict=True):
            where = {"arm": arm, "stratum": stratum} | about
            own = {"arm": arm, "where": where, "scope": {"split": "test", "stratum": stratum}}
            claims.append(shared.model_copy(update=own))
        strata = tuple(measured["stratum"].unique())
        if config.overall and len(strata) > 1:
            mean = Overall(
                strata=strata,
                weights=config.weights,
                generalize=config.generalize,
                may_share_items=design.may_share_items,
            )
            for arm in treatments["arm"].unique():
                where = {"arm": arm, "stratum": OVERALL} | about
                overall.append(
                    shared.model_copy(update={"arm": arm, "where": where, "overall": mean})
                )
    if config.overall and not overall:
        raise InputError(
            "--overall is a mean over strata, and no metric has more than one. Name their column "
            "with --stratum, or leave it out."
        )
    if config.overall and (arms["stratum"] == OVERALL).any():
        raise InputError(f"A stratum is named '{OVERALL}' already. Rename it, or remove its rows.")
    return claims + overall


def _directions(
    metrics: Sequence[str], config: CompareConfig, design: Design
) -> dict[str, tuple[str, str]]:
    """Each metric's direction, and the sentence that gives it. A name alone never turns one."""
    lower, higher = picked(metrics, config.lower), picked(metrics, config.higher)
    if both := sorted({*lower} & {*higher}):
        raise InputError(f"'{both[0]}' is named by --lower and by --higher. Give it one direction.")
    if config.claim == "equivalent":
        return dict.fromkeys(metrics, ("within", ""))
    directions = {}
    for metric in metrics:
        is_set = metric in (*lower, *higher, *design.lower_is_better)
        falls = metric not in higher and (is_set or config.lower_is_better)
        said, name = f"{'Lower' if falls else 'Higher'} is better.", [metric, *design.columns][-1]
        words = re.findall(r"[a-z]+\d?", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
        loss, score = (any(map(kind.fullmatch, words)) for kind in (_LOSSES, _SCORES))
        if loss and not (is_set or falls):
            flag = f"--lower {typed(metric)}" if len(metrics) > 1 else "--lower-is-better"
            said = f"Beware: higher was taken as better for '{name}'. If it is a loss, add {flag}."
        elif score and falls and not (is_set or loss):
            flag = f"--higher {typed(metric)}"
            said = f"Beware: lower was taken as better for '{name}'. If it is a score, add {flag}."
        directions[metric] = "below" if falls else "above", said
    return directions


def _of_margin(metric: str, values: pd.Series, config: CompareConfig) -> list[str]:
    """Refuses a margin that decides the claim by itself, and warns of one that may mislead."""
    margin = config.margin
    if abs(margin) >= 1 and len(values) and values.isin((0, 1)).all():
        raise InputError(
            f"'{metric}' holds yes/no values, whose rate cannot move by more than 1, so a margin "
            f"of {margin:g} tests nothing. If it is in percent, "
            f"use --margin {margin / 100:g}."
        )
    caveats = []
    if margin < 0:
        caveats.append("The margin is negative, so support means no worse, and not better.")
    if abs(margin) >= 1 and values.between(0, 1).all():
        caveats.append(f"Beware: all values lie within 0 to 1, and the margin is {margin:g}.")
    return caveats


def _claim(arms: pd.DataFrame, config: CompareConfig, design: Design) -> Claim:
    """What one metric's claims have in common."""
    metric = arms["metric"].iloc[0]
    # A control that one stratum lacks makes that stratum's claim invalid, not easier.
    named = {role: tuple(sorted(set(arms["arm"][arms["role"] == role]))) for role in Role}
    # Being no worse than a null, or like one, is nobody's claim.
    nulls = named[Role.NULL] if config.claim == "better" else ()
    if not named[Role.TREATMENT]:
        raise InputError(
            f"No arm has the role treatment for the metric '{metric}'. Give that role to your "
            "method."
        )
    if not named[Role.BASELINE] + nulls:
        raise InputError(
            f"No arm has the role baseline{' or null' if config.claim == 'better' else ''} for the "
            f"metric '{metric}', so there is nothing to compare with. Name one with --baseline."
        )
    return Claim(
        name=CLAIMS[config.claim],
        kind="contrast",
        arm=named[Role.TREATMENT][0],
        metric=metric,
        scope={"split": "test"},
        baselines=named[Role.BASELINE],
        nulls=nulls,
        positives=named[Role.POSITIVE],
        margin=-config.margin if config.claim == "no-worse" else config.margin,
        units=("seed", "cluster", "item") if design.crossed else ("seed", "item"),
        missing=config.missing,
        may_lack_rows=not config.uneven,
        steps=design.steps and not config.uneven,
        detailed=True,
    )
