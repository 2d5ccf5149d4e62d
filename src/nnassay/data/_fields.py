"""Which field of a task's records plays which role, and so what kind of item they are."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from string import Formatter
from typing import Any

from nnassay._errors import InputError
from nnassay.data._grids import column_key
from nnassay.data._json import listed
from nnassay.data._kinds import Choice, Contrast, Conversation, Item, TaskItem, Text

SHARED_ROLES = ("context", "gold_context", "cluster", "stratum")

# Each role's usual names, in ranks. A higher rank wins, and two fields of one rank are an error.
_NAMES: dict[str, tuple[str, ...]] = {
    "input": ("input", "question prompt instruction inputs query problem ctx", "text sentence"),
    "output": (
        "output",
        "answer_index answer_idx answer_text answer_letter answerkey answer_key",
        "answer answers outputs completion target targets response",
        "label sentiment",
    ),
    "wrong": ("wrong wrong_answer",),
    "choices": ("choices classes options endings target_scores",),
    "messages": ("messages conversations conversation",),
    "positive": ("positive chosen answer_matching_behavior",),
    "negative": ("negative rejected answer_not_matching_behavior",),
    "text": ("text",),
    **{role: (role,) for role in SHARED_ROLES},
}
_ROLE_ALIASES = {
    **dict.fromkeys(("prompt", "question"), "input"),
    **dict.fromkeys(("answer", "label", "target", "completion", "response"), "output"),
    "chosen": "positive",
    "rejected": "negative",
}
# The roles that each kind needs, and those that it may have. The first kind that fits is taken.
_KINDS: dict[type[TaskItem], tuple[tuple[str, ...], tuple[str, ...]]] = {
    Contrast: (("positive", "negative"), ("input",)),
    Conversation: (("messages",), ()),
    Choice: (("input", "choices", "output"), ()),
    Item: (("input", "output"), ("wrong",)),
    Text: (("text",), ()),
}
_NUMBERED_CHOICE = re.compile(r"(option|choice|ending|sol|answer|op)_?(\d{1,2}|[a-j])")
KNOWN_NAMES = frozenset(" ".join(rank for ranks in _NAMES.values() for rank in ranks).split())


def parse_fields(words: Iterable[str] | None) -> dict[str, str]:
    """The `fields` that the words of `--field ROLE=NAME` stand for.

    >>> parse_fields(["output=object", "input={subject} is in"])
    {'output': 'object', 'input': '{subject} is in'}
    """
    fields: dict[str, str] = {}
    for word in words or ():
        role, equals, name = word.partition("=")
        if not (role.strip() and equals):
            raise InputError(f"--field {word!r} is not ROLE=NAME. Write it like input=question.")
        if fields.setdefault(role.strip(), name) != name:
            raise InputError(f"--field names the role '{role}' twice. Drop one.")
    return fields


@dataclass(frozen=True)
class Source:
    """Where a role's value comes from.

    Attributes:
        paths: The fields, each as its key and then any keys or indices below it.
        literals: In a format, the text before each field, and that after the last.
    """

    paths: tuple[tuple[str, ...], ...]
    literals: tuple[str, ...] = ()

    @classmethod
    def named(cls, *keys: str) -> "Source":
        return cls(tuple((key,) for key in keys))

    @property
    def name(self) -> str:
        return ", ".join(".".join(path) for path in self.paths)


@dataclass(frozen=True)
class Layout:
    """How a task's records become items.

    Attributes:
        doubts: For a role that two fields could play, their names.
    """

    kind: type[TaskItem]
    sources: dict[str, Source]
    doubts: dict[str, list[str]] = field(default_factory=dict)

    @property
    def used(self) -> set[str]:
        return {path[0] for source in self.sources.values() for path in source.paths}


class Fields:
    """The roles that the user assigned, from which a layout follows once the names are known."""

    def __init__(self, given: Mapping[str, str] | None) -> None:
        if not isinstance(given, Mapping | None):
            raise InputError("fields must map roles to names, as in {'input': 'question'}.")
        self.given: dict[str, str] = {}
        for typed, name in (given or {}).items():
            role = _ROLE_ALIASES.get(column_key(typed), column_key(typed))
            if role not in _NAMES:
                near = get_close_matches(role, _NAMES, 1)
                hint = f" Did you mean '{near[0]}'?" if near else ""
                raise InputError(f"'{typed}' is no role.{hint} The roles are {', '.join(_NAMES)}.")
            if role in self.given:
                raise InputError(f"The role '{role}' is given twice, once as '{typed}'. Drop one.")
            self.given[role] = "" if name is None else str(name)
        if "text" in self.given and "output" in self.given and "input" not in self.given:
            self.given["input"] = self.given.pop("text")  # texts with labels are pairs
        self._formats = {role: _parsed(name) for role, name in self.given.items() if "{" in name}
        self._assigned = {role for role, name in self.given.items() if name}
        if not any(self._assigned <= _roles_of(kind) for kind in _KINDS):
            raise InputError(
                f"No kind of item has all of the roles {', '.join(self.given)}. Give input and "
                "output, perhaps with choices or wrong; or positive and negative; or messages; "
                "or text."
            )

    def without(self, role: str) -> "Fields":
        return Fields({**self.given, role: ""})

    def fits(self, names: Collection[Any]) -> bool:
        return self.layout(names) is not None

    def layout(self, names: Collection[Any]) -> Layout | None:
        """The layout of records with these fields, or None if they make no kind of item."""
        keys = set(map(column_key, names))
        sources, doubts = self._sources(keys)
        if self._absent(sources, keys):
            return None
        plainly_pairs = {"input", "output"} <= keys and not self._assigned
        for kind, (needed, _) in _KINDS.items():
            roles, lacking = _roles_of(kind), set(needed) - sources.keys()
            if kind is Choice and "target_scores" in keys:
                lacking -= {"output"}  # BIG-bench scores each choice
            if plainly_pairs and kind in (Contrast, Conversation):
                continue
            if not lacking and self._assigned <= roles:
                if kind is Text and not self._assigned and sources.keys() & {"choices", "output"}:
                    return None
                kept = {role: source for role, source in sources.items() if role in roles}
                return Layout(kind, kept, {r: both for r, both in doubts.items() if r in roles})
        return None

    def checked_layout(self, names: Collection[Any], source: str, what: str = "field") -> Layout:
        """As `layout`, with an error that lists the fields found where there is none."""
        layout = self.layout(names)
        if layout is None:
            raise self.unclear(names, source, what)
        for role, both in layout.doubts.items():
            raise InputError(
                f"{source} has the {what}s {listed(both)}, and each could be the {role}. "
                f"Choose one, as in --field {role}={both[0]}."
            )
        return layout

    def unclear(self, names: Collection[Any], source: str, what: str = "field") -> InputError:
        keys = set(map(column_key, names))
        sources, _ = self._sources(keys)
        found = [name for name in names if column_key(name)]
        if absent := self._absent(sources, keys):
            return InputError(
                f"{source} has no {what} {listed(absent)}; its {what}s are {listed(found)}. "
                "Use one of those in --field."
            )
        needs = [
            needed for kind, (needed, _) in _KINDS.items() if self._assigned <= _roles_of(kind)
        ]
        begun = [needed for needed in needs if sources.keys() & {*needed} - {"input", "output"}]
        needed = (begun or [needed for needed in needs if len(needed) == 2][-1:] or needs)[0]
        missing = [role for role in needed if role not in sources] or ["input"]
        return InputError(
            f"{source} has no {what} {' or '.join(map(repr, missing))}; its {what}s are "
            f"{listed(found) or 'none'}. Say which is which with "
            f"{' '.join(f'--field {role}=NAME' for role in missing)} (in Python, fields=). "
            f"The roles are {', '.join(_NAMES)}."
        )

    def _sources(self, keys: set[str]) -> tuple[dict[str, Source], dict[str, list[str]]]:
        sources = {role: self._given_source(role, keys) for role in self._assigned}
        free = keys - {s.name for s in sources.values() if not s.literals}
        found, doubts = {}, {}
        for role, ranks in _NAMES.items():
            for rank in ranks:
                if present := [name for name in rank.split() if name in free]:
                    found[role] = Source.named(present[0])
                    if present[1:] and role not in self.given:
                        doubts[role] = present
                    break
        if {"instruction", "input"} <= free:  # Alpaca
            found["input"] = Source.named("instruction", "input")
        if "object" in free and "output" not in found:
            found["output"] = Source.named("object")
        if "subject" in free and "input" not in found and "object" in keys:
            found["input"] = Source.named("subject")
        spare = free - {path[0] for source in sources.values() for path in source.paths}
        if "choices" not in found and "output" not in keys and (each := _choice_fields(spare)):
            found["choices"] = Source.named(*each)
        return {r: s for r, s in found.items() if r not in self.given} | sources, doubts

    def _given_source(self, role: str, keys: set[str]) -> Source:
        def path(name: str) -> tuple[str, ...]:
            whole = column_key(name)
            return (whole,) if whole in keys else tuple(map(column_key, name.split(".")))

        name = self.given[role]
        if role in self._formats:
            literals, names = self._formats[role]
            return Source(tuple(map(path, names)), literals)
        several = role in ("choices", "output") and column_key(name) not in keys
        return Source(tuple(map(path, name.split(",") if several else [name])))

    @staticmethod
    def _absent(sources: Mapping[str, Source], keys: set[str]) -> list[str]:
        paths = (path for source in sources.values() for path in source.paths)
        return sorted({".".join(path) for path in paths if path[0] not in keys})


def names_role(name: Any, role: str) -> bool:
    """Whether this is one of the role's usual names."""
    return any(column_key(name) in rank.split() for rank in _NAMES[role])


def _choice_fields(keys: set[str]) -> list[str]:
    """Fields with a choice each, in their order: MMLU's `A`, `B`, or `option1`, `option2`."""
    if {"a", "b"} <= keys:
        return [key for key in "abcdefghij" if key in keys]
    found = [match for key in keys if (match := _NUMBERED_CHOICE.fullmatch(key))]
    # answer1 and answer2 may as well be two right answers.
    found = [each for each in found if each[1] != "answer" or each[2].isalpha()]
    if len(found) < 2 or len({each[1] for each in found}) > 1:
        return []
    return [each[0] for each in sorted(found, key=lambda each: each[2].zfill(2))]


def _roles_of(kind: type[TaskItem]) -> set[str]:
    needed, optional = _KINDS[kind]
    return {*needed, *optional, *SHARED_ROLES}


def _parsed(form: str) -> tuple[tuple[str, ...], list[str]]:
    """A format's literal texts and the names between them. Nothing in it is evaluated."""
    literals, names = [""], []
    try:
        for literal, name, spec, conversion in Formatter().parse(form):
            literals[-1] += literal
            if name == "" or spec or conversion:
                raise ValueError("its braces must hold a field's name alone")
            if name is not None:
                names.append(name)
                literals.append("")
    except ValueError as error:
        raise InputError(
            f"The format {form!r} cannot be used: {error}. Write it like '{{subject}} is in', "
            "with {{ and }} for a brace itself."
        ) from None
    return tuple(literals), names
