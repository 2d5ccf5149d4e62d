"""Writes out the command or the call that makes a run again."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from nnassay._seeds import digest

_WIDTH = 80


@dataclass(frozen=True)
class Rerun:
    """Code that makes a run again, and what its reader must know to run it."""

    code: str
    advice: str


@dataclass(frozen=True, repr=False)
class Yours:
    """Stands in a call for an object of the user's, with what the run called it, if anything."""

    name: str
    called: str | None = None

    def __repr__(self) -> str:
        return f"your_{self.name}"


def python_call(function: str, *arguments: Any, **keywords: Any) -> Rerun:
    """A call of `nnassay.FUNCTION`. A keyword that is None is left out."""
    given = [("", each) for each in arguments]
    given += [(f"{name}=", each) for name, each in keywords.items() if each is not None]
    lines = [
        f"    {name}{each!r},"
        + (f"  # {repr(each.called)[1:-1]}" if isinstance(each, Yours) and each.called else "")
        for name, each in given
    ]
    return Rerun(
        "\n".join(["import nnassay", "", f"result = nnassay.{function}(", *lines, ")"]),
        "In Python. A name that starts with your_ stands for an object of your own.",
    )


def shell_command(words: Sequence[str], settings: Mapping[str, Any]) -> Rerun:
    """For a POSIX shell. The folder is named by the command, so no other run's is in the way."""
    folder = f"rerun-{digest(list(words), dict(settings))[:6]}"
    lines = []
    if settings:
        # A setting is a number, a truth value, a string or a list, which TOML writes as JSON does.
        toml = (f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in settings.items())
        lines += [f"cat > {folder}.toml <<'END'", *toml, "END"]
        words = [*words, "--config", f"{folder}.toml"]
    parts = ["nnassay"]
    for word in map(shlex.quote, [*words, "--out", folder]):
        if word.startswith("--") and len(parts[-1]) > _WIDTH // 2:
            parts.append(word)
        else:
            parts[-1] += f" {word}"
    return Rerun(
        "\n".join([*lines, " \\\n  ".join(parts)]),
        "In a shell, from the folder where it was first run. It writes a new run folder.",
    )


def settings_in(config: Mapping[str, Any], kind: type[BaseModel]) -> dict[str, Any]:
    """The seed, and those of a manifest's settings that differ from the defaults of their kind."""
    usual = kind().model_dump(mode="json")
    # Through JSON, as a manifest that was never stored holds tuples.
    given = json.loads(json.dumps({name: config[name] for name in usual if name in config}))
    for name in ("device", "dtype"):
        # A run on several models records each one's. Where they differ, none was asked for.
        if isinstance(each := given.get(name), list):
            given[name] = each[0] if len(set(each)) == 1 else None
    return {
        name: value
        for name, value in given.items()
        if name == "seed" or value not in (None, usual[name])
    }
