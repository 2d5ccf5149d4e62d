"""The settings of a steering run, its arms, and what it claims."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Final, Literal

from pydantic import Field

from nnassay._errors import InputError
from nnassay._settings import ModelSettings, Sorted
from nnassay.evidence import Arm, Role, schema
from nnassay.verdicts import MIN_DRAWS, Claim

Direction = Literal["toward", "away"]
Method = Literal["mean-difference", "pca", "probe"]

SIGNS = {"toward": 1, "away": -1}
GAIN, WRONG_WAY, SHOWS, COLLAPSED = "gain", "wrong-way", "shows", "collapsed"
LOG_ODDS, HARM, OFF_BUDGET, STRENGTH = "log-odds", "kl", "off-budget", "strength"
SAMPLED_MULTIPLES = (1, 5, 10)
"""Of the budget, at which generated samples are shown."""

CLAIMS = ("steers", "shows-in-text", "transfers", "retains", "beats-prompt")
"""Those that have a verdict."""

UNTOUCHED = Arm("untouched", Role.BASELINE, "the model as it was given")
VECTOR = Arm("vector", Role.TREATMENT, "the steering vector")
OWN_VECTOR = Arm("own-vector", Role.POSITIVE, "the vector fitted in this model, not the donor")
PROMPT = Arm("prompt", Role.DIAGNOSTIC, "an instruction that asks for the behaviour")
RANDOM_VECTOR, SHUFFLED_LABELS, SHUFFLED_PAIRS = (
    "random-vector",
    "shuffled-labels",
    "shuffled-pairs",
)
_NULLS = {
    RANDOM_VECTOR: "a random direction",
    SHUFFLED_LABELS: "the same fit, with exactly half of the pairs swapped",
    SHUFFLED_PAIRS: "the donor's vector, through a map fitted on mismatched rows",
}

SCHEMA = schema(
    cluster=str, step=str, direction=str, letter=str, layer=int, budget=float, said=str, note=str
)

MOST_OFF_BUDGET = 0.25

HARM_SCALE: Final = "log-mean"
"""A divergence cannot be below 0, and on this scale neither can its interval."""


class SteerConfig(ModelSettings):
    """`nnassay.steer` says what each one does."""

    method: Method = "mean-difference"
    budget: float = Field(0.1, ge=1e-4, le=10)
    layers: Sorted[Annotated[int, Field(ge=0)]] | None = Field(None, min_length=1)
    positions: Literal["all", "response"] | None = None
    direction: Direction | None = None
    ablate: bool = False
    map: Literal["ridge", "procrustes", "cca", "identity"] = "ridge"
    judge_label: str | None = None
    prompt: str | None = Field(None, min_length=1)
    positive: str | None = None
    margin: float = Field(0.1, ge=0)
    text_margin: float = Field(0.1, ge=0, lt=1)
    retain_margin: float = Field(0.05, ge=0)
    draws: int = Field(MIN_DRAWS, ge=MIN_DRAWS, le=1000)
    max_fit: int = Field(200, ge=4, le=100_000)
    max_select: int = Field(32, ge=2, le=10_000)
    max_test: int = Field(150, ge=4, le=100_000)
    max_keep: int = Field(500, ge=2, le=100_000)
    max_generated: int = Field(48, ge=2, le=10_000)
    max_new_tokens: int = Field(16, ge=4, le=400)
    neutral_tokens: int = Field(128, ge=16, le=100_000)
    fields: dict[str, str] | None = None
    chat: bool = True
    system: str | None = None
    template: str | None = None
    batch_mb: int = Field(768, ge=1)
    fast: bool = True

    @property
    def directions(self) -> tuple[str, ...]:
        """The first is the one that the search, the judge and the prompt are about."""
        if self.ablate and self.direction == "toward":
            raise InputError("--ablate removes the behaviour, so it has no direction 'toward'.")
        only = "away" if self.ablate else self.direction
        return (only,) if only else tuple(SIGNS)


def steered_arms(config: SteerConfig, *, donor: bool) -> list[Arm]:
    """Every arm that has a vector.

    A principal axis is the same whichever pairs are swapped, so that is no null for `pca`. A sham
    map gives a random direction, so at equal harm it is the arm `random-vector`.
    """
    nulls = [RANDOM_VECTOR]
    nulls += [SHUFFLED_LABELS] if config.method != "pca" else []
    nulls += [SHUFFLED_PAIRS] if donor and config.map != "identity" else []
    drawn = [Arm(name, Role.NULL, _NULLS[name], draws=config.draws) for name in nulls]
    return [VECTOR, *([OWN_VECTOR] if donor else []), *drawn]


def claims_for(
    config: SteerConfig,
    arms: Sequence[Arm],
    *,
    strata: dict[str, list[str]],
    kept: dict[str, str],
    judged: bool,
) -> list[Claim]:
    """
    Args:
        strata: Those of the test items, each with the answers' letters that it has.
        kept: The name of each set that must not be harmed, with its metric.
    """
    nulls = tuple(arm.name for arm in arms if arm.role == Role.NULL)
    lead, claims = config.directions[0], []
    for direction in config.directions:
        against: dict[str, Any] = {
            "baselines": (UNTOUCHED.name,),
            "nulls": nulls,
            "preflights": tuple(_at_budget(arm, direction) for arm in arms),
            "leak_warning": False,
        }
        for stratum, letters in strata.items():
            where = {"stratum": stratum} if len(strata) > 1 else {}
            gain = _about(direction, GAIN, where, stratum=stratum)
            steers = gain | against
            steers |= {"kind": "contrast", "margin": config.margin}
            steers["conditions"] = tuple(_moves(gain, letter) for letter in letters)
            claims.append(Claim(name="steers", caveat=_caveat(config, judged), **steers))
            if OWN_VECTOR in arms:
                claims.append(Claim(name="transfers", positives=(OWN_VECTOR.name,), **steers))
                share: dict[str, Any] = {
                    "reference": OWN_VECTOR.name,
                    "baselines": (UNTOUCHED.name,),
                }
                claims.append(Claim(name="share-recovered", kind="estimate", **gain, **share))
            if config.prompt and direction == lead:
                rival: dict[str, Any] = {"baselines": (PROMPT.name,), "nulls": ()}
                claims.append(Claim(name="beats-prompt", **steers | rival))
            wrong = _about(direction, WRONG_WAY, where, stratum=stratum)
            subject = "the share of items that move against the vector"
            claims.append(Claim(name="moves-wrong-way", kind="estimate", subject=subject, **wrong))
        if judged and direction == lead:
            shows = _about(direction, SHOWS, {}) | against
            claims.append(
                Claim(name="shows-in-text", kind="contrast", margin=config.text_margin, **shows)
            )
        claims += _harm(config, direction, kept)
    order = [*CLAIMS, "share-recovered", "harm", "moves-wrong-way"]
    return sorted(claims, key=lambda claim: order.index(claim.name))


def _about(direction: str, metric: str, where: dict[str, str], **scope: str) -> dict[str, Any]:
    return {
        "arm": VECTOR.name,
        "metric": metric,
        "where": {"direction": direction} | where,
        "scope": {"step": "test", "direction": direction} | scope,
    }


def _harm(config: SteerConfig, direction: str, kept: dict[str, str]) -> Iterator[Claim]:
    for name, metric in kept.items():
        about = _about(direction, metric, {"stratum": name}, stratum=name)
        has_skill = Claim(
            name="has-skill",
            kind="threshold",
            margin=config.retain_margin,
            failure="the untouched model was not shown to get enough of these right to lose any",
            **about,
        ).model_copy(update={"arm": UNTOUCHED.name})
        yield Claim(
            name="retains",
            kind="contrast",
            baselines=(UNTOUCHED.name,),
            margin=-config.retain_margin,
            preflights=(
                _at_budget(VECTOR, direction),
                *([has_skill] if metric == "accuracy" else []),
            ),
            **about,
        )
    subject = "the KL divergence on other neutral text, in nats a token,"
    about = _about(direction, HARM, {})
    yield Claim(name="harm", kind="estimate", subject=subject, scale=HARM_SCALE, **about)


def _moves(gain: dict[str, Any], letter: str) -> Claim:
    """A vector that favours one letter moves the other letter's items the wrong way."""
    gain = gain | {"scope": gain["scope"] | {"letter": letter}}
    return Claim(
        name="letter-moves",
        kind="contrast",
        baselines=(UNTOUCHED.name,),
        failure=f"the items whose positive answer is {letter} were not shown to move that way",
        refutation=f"the items whose positive answer is {letter} move the opposite way",
        **gain,
    )


def _at_budget(arm: Arm, direction: str) -> Claim:
    return Claim(
        name="at-budget",
        kind="exact",
        arm=arm.name,
        metric=OFF_BUDGET,
        scope={"step": "scale", "direction": direction},
        margin=MOST_OFF_BUDGET,
    )


def _caveat(config: SteerConfig, judged: bool) -> str:
    sentences = [] if judged else ["This is about probabilities; --judge tests generated text."]
    if config.method == "pca":
        sentences.append("A principal axis ignores the labels, so only random vectors are nulls.")
    return " ".join(sentences)
