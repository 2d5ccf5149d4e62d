"""A run's findings by claim, for a reader who will not go through them all."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from nnassay.report._page import Page
from nnassay.verdicts import Finding, Judgement, Verdict

FEW = 8
"""So many findings can be read one by one."""
_MOST_NAMED = 3
_MOST_PASSED = 20


@dataclass(frozen=True)
class Group:
    """The findings of one claim. The exploratory ones are counted apart."""

    name: str
    meaning: str
    primary: list[Finding]
    exploratory: list[Finding]

    @property
    def findings(self) -> list[Finding]:
        return self.primary + self.exploratory

    @property
    def tally(self) -> dict[str, int]:
        """Of the primary findings, unless there are none."""
        return _tally(self.primary or self.exploratory)

    @property
    def remarks(self) -> Iterator[str]:
        """Where the rarer verdicts fell, and how the exploratory findings came out."""
        leading = self.primary or self.exploratory
        for word, count in self.tally.items():
            if count <= _MOST_NAMED and 2 * count <= len(leading):
                places = (self.place(each) for each in leading if _word(each) == word)
                yield f"{word.capitalize()}: {'; '.join(places)}."
        if self.primary and self.exploratory:
            yield f"Exploratory, and counted apart: {_spelled(_tally(self.exploratory))}."
        elif self.exploratory:
            yield "Exploratory."

    def place(self, finding: Finding) -> str:
        """What tells the finding from the others of its claim."""
        own = [f"{k} {v}" for k, v in finding.where.items() if (k, v) not in self._shared]
        return ", ".join(own) or finding.subject

    @cached_property
    def _shared(self) -> set[tuple[str, str]]:
        return set.intersection(*(set(each.where.items()) for each in self.findings))


def groups(page: Page, judgement: Judgement) -> list[Group]:
    """In the order of the claims, with plain estimates last."""
    found: dict[str, tuple[list[Finding], list[Finding]]] = defaultdict(lambda: ([], []))
    pairs = zip(judgement.claims, judgement.findings, strict=True)
    for claim, finding in sorted(pairs, key=lambda pair: pair[0].kind == "estimate"):
        found[claim.name][not claim.primary].append(finding)
    return [Group(name, page.claims.get(name, ""), *own) for name, own in found.items()]


def plain_text(page: Page, judgement: Judgement) -> str:
    """The findings and notes. A long list ends on its summary, which then stays on the screen."""
    lines = [*_findings(judgement), *(f"note: {note}" for note in page.notes)]
    judged = [each for each in groups(page, judgement) if "estimate" not in each.tally]
    if len(judgement.findings) > FEW and any(len(each.findings) > 1 for each in judged):
        lines.append("\nSummary by claim")
        for each in judged:
            lines.append(f"{each.name}: {_spelled(each.tally)}")
            meaning = [f"The claim: {each.meaning}"] if each.meaning else []
            if said := [*meaning, *each.remarks]:
                lines.append(f"  {' '.join(said)}")
    return "\n".join(lines)


def _findings(judgement: Judgement) -> Iterator[str]:
    """A model's hundreds of passed checks would bury the one that failed, so they are counted."""
    exact = {claim.name for claim in judgement.claims if claim.kind == "exact"}
    passed = Counter(f.claim for f in judgement.findings if f.verdict == Verdict.SUPPORTED)
    many = {name: 0 for name, count in passed.items() if name in exact and count > _MOST_PASSED}
    for each in judgement.findings:
        if each.claim in many and each.verdict == Verdict.SUPPORTED:
            if many[each.claim] == _MOST_NAMED:
                continue
            many[each.claim] += 1
        yield str(each)
    for name, shown in many.items():
        yield (
            f"note: {passed[name] - shown:,} more findings of {name} are supported. The report "
            "and result.findings list them."
        )


def _word(finding: Finding) -> str:
    return str(finding.verdict or "estimate")


def _tally(findings: list[Finding]) -> dict[str, int]:
    counts = Counter(map(_word, findings))
    return {word: counts[word] for word in (*map(str, Verdict), "estimate") if counts[word]}


def _spelled(tally: dict[str, int]) -> str:
    return ", ".join(f"{count} {word}" for word, count in tally.items())
