"""Arms and their roles."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from typing import Any, Literal

from nnassay._errors import InputError

MIN_DRAWS = 19
"""With fewer draws, coming first among them happens by chance more than once in 20."""

MAX_DRAWS = 1000


class Role(StrEnum):
    """What an arm is for. Roles are data, and are never read off an arm's name."""

    BASELINE = "baseline"
    POSITIVE = "positive"
    TREATMENT = "treatment"
    NULL = "null"
    DIAGNOSTIC = "diagnostic"


@dataclass(frozen=True)
class Arm:
    """One condition of an experiment: a name, a role, and how it is fitted and applied.

    Both functions get a `trial`, which has the `model`, the items of the `fit` split, a `seed`
    and, in `apply`, this arm's `fitted` tensors and a `setting` from the search.

    Examples:
        >>> import nnassay
        >>> ours = nnassay.Arm("ours", "treatment", apply=lambda trial: {"0": lambda h: 2 * h})
        >>> ours.shuffled().name, ours.shuffled().draws
        ('ours shuffled', 19)

    Attributes:
        name: What findings and figures call it.
        role: `treatment`, `null`, `baseline`, `positive` or `diagnostic`. A treatment must beat
            every baseline and null, and a positive control must beat every baseline.
        about: A few words for the report.
        fit: `fit(trial)` returns a dict of tensors. It runs once for each draw and seed.
        apply: `apply(trial)` returns edits, as `nnassay.edit` takes them; a context manager,
            inside which the model is changed; or another model. Without it, the arm is the
            untouched model.
        draws: How often a random arm is drawn. A null needs 19 draws to be beaten.
        search: Names with their values, in place of the experiment's own search.
    """

    name: str
    role: Role | Literal["treatment", "null", "baseline", "positive", "diagnostic"]
    about: str = field(default="", compare=False)
    _: KW_ONLY
    fit: Callable[[Any], Mapping[Any, Any]] | None = field(default=None, compare=False, repr=False)
    apply: Callable[[Any], Any] | None = field(default=None, compare=False, repr=False)
    draws: int | None = field(default=None, compare=False)
    search: Mapping[str, Iterable[Any]] | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise InputError(f"An arm cannot be named {self.name!r}. Give it a name as text.")
        if self.role not in list(Role):
            raise InputError(
                f"The arm '{self.name}' cannot have the role {self.role!r}. Use {', '.join(Role)}."
            )
        object.__setattr__(self, "role", Role(self.role))
        for name in ("fit", "apply"):
            if (given := getattr(self, name)) is not None and not callable(given):
                raise InputError(
                    f"The {name} of the arm '{self.name}' is a {type(given).__name__}. Give a "
                    f"function of the trial, as in {name}=lambda trial: ..."
                )
        if self.draws is not None and self.draws not in range(1, MAX_DRAWS + 1):
            raise InputError(
                f"The arm '{self.name}' cannot have {self.draws!r} draws. Give 1 to {MAX_DRAWS}."
            )

    @property
    def columns(self) -> dict[str, str]:
        """The arm as it stands in a row."""
        return {"arm": self.name, "role": str(self.role)}

    def randomized(self, name: str | None = None, *, draws: int = MIN_DRAWS) -> "Arm":
        """The null whose fitted tensors are random, with the same norms.

        Each vector along a floating-point tensor's last axis gets a random direction. A mask, which
        holds only zeros and ones, or a tensor of integers has its entries permuted.
        """
        about = f"random tensors with the norms of those of '{self.name}'"
        return self._null("randomized", name, about, draws)

    def shuffled(self, name: str | None = None, *, draws: int = MIN_DRAWS) -> "Arm":
        """The null that is fitted on permuted labels."""
        return self._null("shuffled", name, f"'{self.name}', fitted on permuted labels", draws)

    def _null(self, way: str, name: str | None, about: str, draws: int) -> "Arm":
        if self.apply is None or (way == "randomized" and self.fit is None):
            raise InputError(
                f"The arm '{self.name}' has no {'fit' if self.apply else 'apply'}, so it cannot be "
                f"{way}. Give it one, or write a null of your own with draws={MIN_DRAWS}."
            )
        return DerivedNull(
            name or f"{self.name} {way}",
            Role.NULL,
            about,
            fit=self.fit,
            apply=self.apply,
            draws=draws,
            search=self.search,
            parent=self,
            way=way,
        )


@dataclass(frozen=True, kw_only=True)
class DerivedNull(Arm):
    """A null that `Arm.randomized` or `Arm.shuffled` made, as `way` says."""

    parent: Arm = field(compare=False, repr=False)
    way: str = field(compare=False)
