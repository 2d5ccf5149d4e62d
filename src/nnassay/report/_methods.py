"""What every methods paragraph says: intervals, the rule for a verdict, correction and versions."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nnassay.report._page import Page
from nnassay.report._prose import listed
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
        "Over several units the variances were added, with Satterthwaite's degrees of freedom."
    ),
    " less their overlap": "Their overlap was subtracted where that gave a narrower interval.",
}


def methods(page: Page, judgement: Judgement, manifest: Mapping[str, Any]) -> str:
    """The assay's own account, and then the part that all assays share."""
    judged = any(finding.n for finding in judgement.findings)
    tested = [c for c in judgement.claims if c.kind in ("contrast", "threshold") and judged]
    sentences = [page.method, *_intervals(judgement)]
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
        claims[method].append(claim)
    if len(claims) == 1:
        yield f"Findings have 95% intervals ({next(iter(claims))})."
    elif claims:
        named = len({claim for _, claim in used}) > 1
        each = (method + f" (for {listed(own)})" * named for method, own in claims.items())
        yield f"Findings have 95% intervals, by these methods: {'; '.join(each)}."
    yield from (said for part, said in _SAID_ONCE.items() if any(part in each for each, _ in used))


def _rule(claims: Sequence[Claim], judgement: Judgement) -> Iterator[str]:
    bars = {"margin" if each.kind == "contrast" else "threshold" for each in claims}
    several = any(len(each.baselines + each.nulls) > 1 for each in claims)
    yield (
        "A claim was supported when its interval lay wholly on the claimed side of its "
        f"{' or '.join(sorted(bars))}{' against every baseline and null' * several}, refuted "
        "when it lay wholly on the other side"
        f"{' against any of them (Bonferroni-corrected for their number)' * several}, and "
        "otherwise inconclusive."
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
            "Support was subject to Holm's correction over the primary claims of one name, "
            f"stratum and metric (up to {largest}); the intervals are uncorrected."
        )
    if count := sum(not each.primary for each in claims):
        yield f"Exploratory claims ({count} of {len(claims)}) were not corrected."


def _software(page: Page, manifest: Mapping[str, Any]) -> str:
    config, versions = manifest["config"], manifest["versions"]
    dtype, device = (
        listed([value] if isinstance(value, str) else value or ())
        for value in (config.get("dtype"), config.get("device"))
    )
    facts = [f"seed {config['seed']}"] if "seed" in config else []
    facts += [f"{dtype} arithmetic"] * bool(dtype) + [f"the device {device}"] * bool(device)
    packages = [each for each in ("python", *page.packages, "numpy", "scipy") if each in versions]
    under = listed(f"{_NAMES[each]} {versions[each]}" for each in packages)
    product = f"nnassay {versions.get('nnassay', '')}".strip()
    return f"We used {product} ({under}){f', with {listed(facts)}' * bool(facts)}."
