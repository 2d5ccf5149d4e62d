"""The constructions, the ways of running them, and what is claimed of each."""

from nnassay.evidence import Arm, Role, schema
from nnassay.studies.floating_point._config import StudyConfig
from nnassay.verdicts import Claim

CLAIMS = ("bit-exact", "needs-rounding", "checker-objects")
SCHEMA = schema(construction=str, format=str, activation=str, x=float, y=float, note=str)

TARGETS, SILENCED, ZERO, BANDED = "Theorem 3.1", "Lemma 3.4", "Lemma 3.5", "Theorem 3.2"
CONSTRUCTIONS = (TARGETS, SILENCED, ZERO, BANDED)

EVALUATOR = Arm("evaluator", Role.TREATMENT, "each product rounded, and sums left to right")
TORCH = Arm("torch", Role.TREATMENT, "the same weights in a stock nn.Sequential")
EXACT = Arm("exact arithmetic", Role.NULL, "the same weights, with no rounding")
CHAIN_RULE = Arm("chain rule", Role.BASELINE, "a gradient in proportion to y")
CHECKER = Arm("checker", Role.DIAGNOSTIC, "check_gradients on the stock network")

MISSED, MET, PASSED = "miss", "hit", "pass"
"""Metrics, each 0 or 1 for a point: of a target, of both targets, and of the check."""


def claims_for(config: StudyConfig) -> list[Claim]:
    claims = []
    for construction in CONSTRUCTIONS:
        scope = {"construction": construction}
        # Lemma 3.4 depends on the order of sums, which torch does not promise.
        stock = construction != SILENCED
        for arm in (EVALUATOR, TORCH) if stock else (EVALUATOR,):
            for form in dict.fromkeys(form for form, _ in config.cells):
                claims.append(_never(CLAIMS[0], arm, MISSED, scope | {"format": form}, arm.name))
        claims.append(_never(CLAIMS[1], EXACT, MET, scope))
        if stock:
            claims.append(_never(CLAIMS[2], CHECKER, PASSED, scope))
    return sorted(claims, key=lambda claim: CLAIMS.index(claim.name))


def _never(name: str, arm: Arm, metric: str, scope: dict[str, str], run: str = "") -> Claim:
    where = scope | ({"run in": run} if run else {})
    return Claim(name=name, kind="exact", arm=arm.name, metric=metric, where=where, scope=scope)
