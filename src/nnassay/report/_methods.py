"""What every methods paragraph says: intervals, the rule for a verdict, correction and versions."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nnassay.report._page import Page, listed
from nnassay.verdicts import Claim, Judgement

_NAMES = {
    "python": "Python",
    "torch": "PyTorch",
    "transformers": "Transformers",
    "numpy": "NumPy",
    "scipy": "SciPy",
}
# Parts of a method's name that would come again for each claim, and what is said once instead.
_SAID_ONCE = {
    ", Satterthwaite's degrees of freedom": (
        "Variances from several sources were added, with Satterthwaite's (1946) degrees of freedom."
    ),
    " less their overlap": (
        "The overlap of crossed units was subtracted, as in the quasi-F test (Clark, 1973), where "
        "that gave a narrower interval."
    ),
    ", Cochran and Cox's critical value": (
        "Where one of several units had fewer than 3 degrees of freedom, their variances were "
        "added and the critical value was Cochran and Cox's (1950), the variance-weighted mean of "
        "the units' own."
    ),
    ", with the design effect of clusters": (
        "The variance of a score interval was multiplied by the clusters' design effect: the CR2 "
        "variance over that of independent items and at least 1, or, where all clusters agreed, "
        "the mean size of an item's cluster."
    ),
    ", CR2 variance for clusters": (
        "Clusters of items had the CR2 variance and the degrees of freedom of Bell and McCaffrey "
        "(2002)."
    ),
}
_CITED = {
    "Welch's": "Welch's (1947)",
    "Wilson interval": "Wilson's (1927) interval",
    "Tango's": "Tango's (1998)",
    "Newcombe's": "Newcombe's (1998)",
}
# Parts of a method's name that stand for a choice of nnassay's own.
_EXPLAINED = {
    "Wilson-shaped": (
        "In the Wilson-shaped interval, the variance at a tested rate p was the observed one times "
        "the ratio of p(1 - p) to its observed value, as in Wilson (1927), or times that ratio to "
        "the power 1.25 where it exceeded 1. That power was tuned by simulation."
    ),
    "' score interval": (
        "The items' score interval was Wilson's (1927) for one arm, Tango's (1998) for paired arms "
        "and Newcombe's (1998) for unpaired ones."
    ),
    "stratified score interval": "Each stratum's variance was that of its own score interval.",
    "variance of draws added": (
        "With draws, the score statistic was held against the t distribution, with degrees of "
        "freedom from both variances by Satterthwaite (1946), or for 2 or 3 draws by the rule for "
        "few seeds."
    ),
}
_MISSING = {
    "worst": (
        "For each one-sided test, missing values were filled in against it: with 0 or 1 for yes/no "
        "values, and otherwise with the lowest or highest value of any arm."
    ),
    "drop": "Missing values were dropped with their partners.",
}


def methods(page: Page, judgement: Judgement, manifest: Mapping[str, Any]) -> str:
    """The assay's own account, and then the part that all assays share."""
    judged = any(finding.n for finding in judgement.findings)
    tested = [c for c in judgement.claims if c.kind in ("contrast", "threshold") and judged]
    sentences = [page.method, *_intervals(judgement), *_design(judgement)]
    if tested:
        sentences += [*_rule(tested, judgement), *_correction(tested)]
    return " ".join([*sentences, _software(page, manifest)])


def _intervals(judgement: Judgement) -> Iterator[str]:
    used = [(f.method, f.claim) for f in judgement.findings if f.low is not None]
    used += judgement.contrasts.dropna(subset="low")[["method", "claim"]].itertuples(index=False)
    claims = defaultdict(list)
    for method, claim in used:
        for part in _SAID_ONCE:
            method = method.replace(part, "")
        for name, cited in _CITED.items():
            method = method.replace(name, cited)
        claims[method].append(claim)
    if len(claims) == 1:
        yield f"Findings have 95% intervals ({next(iter(claims))})."
    elif claims:
        named = len({claim for _, claim in used}) > 1
        each = (f"{how} (for {listed(own)})" if named else how for how, own in claims.items())
        yield f"Findings have 95% intervals, by these methods: {'; '.join(each)}."
    names = " ".join({method for method, _ in used})
    yield from (said for part, said in (_SAID_ONCE | _EXPLAINED).items() if part in names)
    if "Satterthwaite" in names and any(claim.rules == 1 for claim in judgement.claims):
        yield (
            "This run was judged by the first edition of nnassay's rules: in those degrees of "
            "freedom, the variance of a unit with 2 or 3 levels was weighted by 8 or 1.7, which "
            "are weights of nnassay's own."
        )
    if ("score interval" in names or "Wilson interval" in names) and _averages(judgement):
        yield (
            "Where an item's outcome was a mean over seeds, draws or repeats, its score interval "
            "started from the observed variance."
        )


def _averages(judgement: Judgement) -> bool:
    units = {"draw", "repeat", *(unit for claim in judgement.claims for unit in claim.units[:-1])}
    return any(judgement.evidence[u].nunique() > 1 for u in units if u in judgement.evidence)


def _design(judgement: Judgement) -> Iterator[str]:
    claims = judgement.claims
    repeats = judgement.evidence.get("repeat")
    if repeats is not None and repeats.notna().any() and any(each.rules > 1 for each in claims):
        yield "Repeats were averaged within their item or run."
    yield from (said for how, said in _MISSING.items() if any(c.missing == how for c in claims))
    if overall := next((claim.overall for claim in claims if claim.overall), None):
        weights = "equally" if overall.weights == "equal" else "by their numbers of items"
        yield (
            f"The overall difference was the mean of the strata's differences, weighted {weights}. "
            + (
                "The strata were taken as a sample of their kind."
                if overall.generalize
                else "The strata were fixed, and independent but for shared seeds or clusters."
            )
        )


def _rule(claims: Sequence[Claim], judgement: Judgement) -> Iterator[str]:
    bars = {"margin" if each.kind == "contrast" else "threshold" for each in claims}
    every = any_one = ""
    if any(len(each.baselines + each.nulls) > 1 for each in claims):
        every = " against every baseline and null"
        any_one = " against any of them (Bonferroni-corrected for their number)"
    if any(each.direction != "within" for each in claims):
        yield (
            "A claim was supported when its interval lay wholly on the claimed side of its "
            f"{' or '.join(sorted(bars))}{every}, refuted when it lay wholly on the other side"
            f"{any_one}, and otherwise inconclusive."
        )
    if any(each.direction == "within" for each in claims):
        yield (
            "Equivalence took two one-sided tests (Schuirmann, 1987), each at the level 0.025: it "
            f"was supported when the interval lay within the margin on both sides{every}, refuted "
            f"when it lay wholly outside{any_one}, and otherwise inconclusive."
        )
    drawn = judgement.evidence.dropna(subset="draw")["arm"].unique()
    if {null for each in claims for null in each.nulls}.intersection(drawn):
        yield "For support, the treatment also had to outrank 95% of each random null's draws."
    if any(each.positives for each in claims):
        yield "A claim was invalid unless its positive controls were shown to beat its baselines."


def _correction(claims: Sequence[Claim]) -> Iterator[str]:
    largest = max(Counter(each.family for each in claims if each.primary).values(), default=1)
    if largest == 1:
        yield (
            "No correction for multiple claims was applied, as no two primary claims shared a "
            "name, a stratum and a metric."
        )
    else:
        yield (
            "Support was subject to Holm's (1979) correction over the primary claims of one name, "
            f"stratum and metric (up to {largest}); the intervals are uncorrected."
        )
    if (
        len({each.scope.get("stratum") for each in claims if each.detailed and not each.overall})
        > 1
    ):
        yield "Holm's (1979) correction across all strata is given beside each verdict."
    if count := sum(not each.primary for each in claims):
        yield f"Exploratory claims ({count} of {len(claims)}) were not corrected."


def _software(page: Page, manifest: Mapping[str, Any]) -> str:
    config, versions = manifest["config"], manifest["versions"]
    dtype, device = (
        listed([value] if isinstance(value, str) else value or ())
        for value in (config.get("dtype"), config.get("device"))
    )
    # In `compare`, the setting names a column.
    facts = [f"seed {config['seed']}"] if isinstance(config.get("seed"), int) else []
    facts += [f"{dtype} arithmetic"] if dtype else []
    facts += [f"the device {device}"] if device else []
    packages = [each for each in ("python", *page.packages, "numpy", "scipy") if each in versions]
    under = listed(f"{_NAMES[each]} {versions[each]}" for each in packages)
    product = f"nnassay {versions.get('nnassay', '')}".strip()
    return f"We used {product} ({under}){f', with {listed(facts)}' if facts else ''}."
