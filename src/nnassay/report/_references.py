"""The works that a methods paragraph cites, as a list and as BibTeX."""

import re
from typing import NamedTuple


class _Work(NamedTuple):
    """`pages` is empty for a book, whose `venue` is its publisher."""

    authors: str
    year: int
    title: str
    venue: str
    volume: int = 0
    pages: str = ""

    @property
    def surnames(self) -> list[str]:
        return [name.partition(",")[0] for name in self.authors.split(" and ")]

    def is_cited_in(self, text: str) -> bool:
        return bool(re.search(rf"{' and '.join(self.surnames)}('s)?,? \(?{self.year}", text))


_WORKS = (
    _Work(
        "Bell, R. M. and McCaffrey, D. F.",
        2002,
        "Bias reduction in standard errors for linear regression with multi-stage samples",
        "Survey Methodology",
        28,
        "169--181",
    ),
    _Work(
        "Clark, H. H.",
        1973,
        "The language-as-fixed-effect fallacy: A critique of language statistics in "
        "psychological research",
        "Journal of Verbal Learning and Verbal Behavior",
        12,
        "335--359",
    ),
    _Work("Cochran, W. G. and Cox, G. M.", 1950, "Experimental Designs", "Wiley"),
    _Work(
        "Holm, S.",
        1979,
        "A simple sequentially rejective multiple test procedure",
        "Scandinavian Journal of Statistics",
        6,
        "65--70",
    ),
    _Work(
        "Newcombe, R. G.",
        1998,
        "Interval estimation for the difference between independent proportions: Comparison of "
        "eleven methods",
        "Statistics in Medicine",
        17,
        "873--890",
    ),
    _Work(
        "Satterthwaite, F. E.",
        1946,
        "An approximate distribution of estimates of variance components",
        "Biometrics Bulletin",
        2,
        "110--114",
    ),
    _Work(
        "Schuirmann, D. J.",
        1987,
        "A comparison of the two one-sided tests procedure and the power approach for assessing "
        "the equivalence of average bioavailability",
        "Journal of Pharmacokinetics and Biopharmaceutics",
        15,
        "657--680",
    ),
    _Work(
        "Tango, T.",
        1998,
        "Equivalence test and confidence interval for the difference in proportions for the "
        "paired-sample design",
        "Statistics in Medicine",
        17,
        "891--908",
    ),
    _Work(
        "Welch, B. L.",
        1947,
        "The generalization of 'Student's' problem when several different population variances "
        "are involved",
        "Biometrika",
        34,
        "28--35",
    ),
    _Work(
        "Wilson, E. B.",
        1927,
        "Probable inference, the law of succession, and statistical inference",
        "Journal of the American Statistical Association",
        22,
        "209--212",
    ),
)


def references(paragraph: str) -> list[str]:
    """A line for each work that the paragraph cites."""
    return [
        f"{work.authors} ({work.year}). {work.title}. {work.venue}"
        + (f", {work.volume}, {work.pages.replace('--', '–')}." if work.pages else ".")
        for work in _WORKS
        if work.is_cited_in(paragraph)
    ]


def bibtex(paragraph: str) -> str:
    """An entry for each work that the paragraph cites."""
    return "\n".join(_entry(work) for work in _WORKS if work.is_cited_in(paragraph))


def _entry(work: _Work) -> str:
    title = work.title.replace(" 'Student's'", " `{Student's}'")
    fields: dict[str, object] = {"author": work.authors, "title": title, "year": work.year}
    if work.pages:
        fields |= {"journal": work.venue, "volume": work.volume, "pages": work.pages}
    else:
        fields["publisher"] = work.venue
    lines = "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items())
    key = f"{work.surnames[0].lower()}{work.year}"
    return f"@{'article' if work.pages else 'book'}{{{key},\n{lines}}}\n"
