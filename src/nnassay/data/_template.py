"""How a task's pairs are written in a prompt."""

import re
from collections.abc import Sequence

from nnassay.data._kinds import Item

_FIELD = r"\{(?:input|output)\}"


class Template:
    """How a pair is written. The space before the output belongs to the answer's first token."""

    DEFAULT = " {input} -> {output}\n"

    def __init__(self, template: str) -> None:
        self._before, between, self._after = re.split(_FIELD, template)
        self._arrow = between.rstrip(" ")
        self.gap = between[len(self._arrow) :]

    @staticmethod
    def checked(template: str, *, has_examples: bool = True) -> str:
        """The template, for a setting's validator. Raises `ValueError` if it cannot serve."""
        if re.findall(_FIELD, template) != ["{input}", "{output}"]:
            raise ValueError("It needs {input} and then {output}, once each")
        if has_examples and template.startswith("{input}") and template.endswith("{output}"):
            raise ValueError("Its examples would run together: end it with a line break")
        return template

    def parts(self, items: Sequence[Item]) -> list[str]:
        """Examples and then a query (the last item), cut after each arrow."""
        answers = ["", *(self.gap + item.outputs[0] + self._after for item in items[:-1])]
        return [
            f"{answer}{self._before}{item.input}{self._arrow}"
            for answer, item in zip(answers, items, strict=True)
        ]

    def prompt(self, items: Sequence[Item]) -> str:
        return "".join(self.parts(items))
