"""Writes each kind of item as the tokens of a prompt and of its answers."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from pydantic import field_validator

from nnassay._errors import InputError, first_line
from nnassay._settings import Settings
from nnassay.data import Choice, Contrast, Conversation, Item, Message, TaskItem, Text
from nnassay.lm._loading import Source
from nnassay.lm._text import Codec, Question, Tokens, common_length

_FIELD = re.compile(r"\{(context|input|output)\}")


class Prompting(Settings):
    """How an item becomes a prompt.

    Attributes:
        chat: Whether to use the tokenizer's chat template, where it has one.
        system: The system prompt. Without a chat template it stands in front, as a paragraph.
        template: A format with `{input}`, and perhaps `{context}` and then `{output}`. By default
            the input follows its context and a space. In a chat it shapes the user's turn.
        start_token: Whether a prompt that is no chat begins with the start token.
    """

    chat: bool = True
    system: str | None = None
    template: str | None = None
    start_token: bool = True

    @field_validator("template")
    @classmethod
    def _has_its_fields(cls, template: str | None) -> str | None:
        fields = ["input"] if template is None else _FIELD.findall(template)
        if "input" not in fields or "output" in fields[:-1]:
            raise ValueError("It needs {input}. It may have {context}, and {output} once, last")
        return template


class Answer(NamedTuple):
    """Tokens to be scored, and those that come before them."""

    prompt: Tokens
    tokens: Tokens
    text: str


@dataclass(frozen=True)
class Encoded:
    """An item as tokens.

    Attributes:
        prompt: What generation continues: the prompt, or a bare text itself.
        answers: A pair's accepted forms, the choices, or the positive and negative responses.
        right: Which of them are right, or positive.
    """

    kind: Literal["pair", "choice", "contrast", "text"]
    prompt: Tokens
    answers: tuple[Answer, ...]
    right: tuple[int, ...]

    @property
    def main(self) -> Answer:
        """The first right answer, or else the only one."""
        return self.answers[self.right[0] if self.right else 0]

    @property
    def length(self) -> int:
        return max(len(answer.prompt) + len(answer.tokens) for answer in self.answers)


def check_items(source: Source, items: Iterable[TaskItem], prompting: Prompting) -> None:
    """Raises `InputError` for an item that the model cannot take. It loads no weights."""
    prompter = Prompter(source.codec, source.context, prompting)
    for item in items:
        prompter.encode(item)


class Prompter:
    """Encodes items for one model.

    Attributes:
        chat: Whether prompts go through a chat template.
    """

    def __init__(self, codec: Codec, context: int, prompting: Prompting) -> None:
        self._codec, self._context, self._prompting = codec, context, prompting
        # Mistral's own tokenizer builds a chat from ids, and has no template to render as text.
        self._by_ids = type(codec.tokenizer).__name__.startswith("MistralCommon")
        has_chat = self._by_ids or bool(codec.chat_template)
        self.chat = prompting.chat and has_chat
        self._form, marked, _ = (prompting.template or "{input}").partition("{output}")
        self._gap = "" if marked else " "

    def encode(self, item: TaskItem, *, as_choice: bool = False) -> Encoded:
        """Raises `InputError`, naming the item, if it is past the window or has no answer."""
        try:
            encoded = self._encode(item, as_choice)
            if encoded.length > self._context:
                raise InputError(
                    f"It takes {encoded.length:,} tokens, and the window of {self._codec.name} "
                    f"holds {self._context:,}. Shorten or remove it, or use a model with a longer "
                    "window."
                )
        except InputError as error:
            raise InputError(f"{where(item)}: {error}") from error.__cause__
        return encoded

    def _encode(self, item: TaskItem, as_choice: bool) -> Encoded:
        match item:
            case Item() if as_choice and item.wrong is not None:
                found = self._reply(item, item.input, [*item.outputs, item.wrong])
                return Encoded("choice", *found, tuple(range(len(item.outputs))))
            case Item():
                prompt, answers = self._reply(item, item.input, item.outputs, whole_prompt=True)
                distinct = tuple({answer.tokens: answer for answer in answers}.values())
                return Encoded("pair", prompt, distinct, tuple(range(len(distinct))))
            case Choice():
                prompt, answers = self._reply(item, item.prompt, item.choices)
                best = answers[item.answer].tokens
                right = tuple(i for i, answer in enumerate(answers) if answer.tokens == best)
                return Encoded("choice", prompt, answers, right)
            case Contrast():
                sides = [side for side in (item.positive, item.negative) if side is not None]
                if len({side.prompt for side in sides}) == 1:
                    parts = [self._reply(item, sides[0].prompt, [s.response for s in sides])]
                else:
                    parts = [self._reply(item, side.prompt, [side.response]) for side in sides]
                answers = tuple(answer for _, each in parts for answer in each)
                return Encoded("contrast", parts[0][0], answers, (0,) if item.positive else ())
            case Conversation():
                return Encoded("text", *self._conversation(item), (0,))
            case Text():
                return Encoded("text", *self._reply(item, "", [item.text]), (0,))
        raise InputError(f"A {type(item).__name__} is no item that a language model can score.")

    def _reply(
        self, item: TaskItem, question: str, answers: Sequence[str], *, whole_prompt: bool = False
    ) -> tuple[Tokens, tuple[Answer, ...]]:
        system = f"{self._prompting.system}\n\n" if self._prompting.system else ""
        if not question:
            _, found = self._plain(system + (item.context or ""), answers, " ", whole_prompt)
            return found[0].prompt + (() if isinstance(item, Choice) else found[0].tokens), found
        text = self._written(question, item.context or "")
        if self.chat:
            # Blanks before a template's {output} belong to the answer, which is another turn.
            asked = text if self._gap else text.rstrip(" ")
            return self._chat([Message("user", asked)], answers, whole_prompt)
        return self._plain(system + text, answers, self._gap, whole_prompt)

    def _written(self, question: str, context: str) -> str:
        values = {"input": question, "context": context}
        text = _FIELD.sub(lambda found: values[found[1]], self._form)
        if "{context}" not in self._form:
            return context + _joint(context, text, " ") + text
        return text.lstrip() if not context and self._form.startswith("{context}") else text

    def _conversation(self, item: Conversation) -> tuple[Tokens, tuple[Answer, ...]]:
        *turns, answer = item.messages
        last = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=None)
        if item.context and last is None:
            turns.append(Message("user", item.context))
        elif item.context and last is not None:
            asked = turns[last].content
            turns[last] = Message("user", item.context + _joint(item.context, asked, " ") + asked)
        if self.chat:
            return self._chat(turns, [answer.content], False)
        lines = [f"{role.capitalize()}: {content}\n" for role, content in self._with_system(turns)]
        return self._plain("".join(lines) + "Assistant:", [answer.content], " ", False)

    def _with_system(self, turns: list[Message]) -> list[Message]:
        system = self._prompting.system
        if system and turns and turns[0].role == "system":
            return [Message("system", f"{system}\n\n{turns[0].content}"), *turns[1:]]
        return turns if system is None else [Message("system", system), *turns]

    def _plain(
        self, prompt: str, answers: Sequence[str], gap: str, whole_prompt: bool
    ) -> tuple[Tokens, tuple[Answer, ...]]:
        # A space before the answer belongs to the answer's first token.
        bare = prompt.rstrip(" ")
        endings = [prompt[len(bare) :] + _joint(prompt, each, gap) + each for each in answers]
        encode = self._codec.prompt if self._prompting.start_token else self._codec.encode
        wholes = [encode(bare + ending) for ending in endings]
        return self._split(encode(bare), wholes, endings, whole_prompt)

    def _chat(
        self, turns: list[Message], answers: Sequence[str], whole_prompt: bool
    ) -> tuple[Tokens, tuple[Answer, ...]]:
        """The template brings its own special tokens, so none is added."""
        encode, rendered = self._codec.encode, self._rendered(self._with_system(turns))
        if not isinstance(rendered, str):
            own, endings = self._codec.checked(rendered), [each.lstrip(" ") for each in answers]
            return self._split(own, [own + encode(each) for each in endings], endings, whole_prompt)
        bare, (gap, trims) = rendered.rstrip(" "), self._reply_form
        endings = [each.strip() if trims else each for each in answers]
        endings = [rendered[len(bare) :] + (gap if e[:1].strip() else "") + e for e in endings]
        wholes = [encode(bare + ending) for ending in endings]
        return self._split(encode(bare), wholes, endings, whole_prompt)

    @cached_property
    def _reply_form(self) -> tuple[str, bool]:
        """The blanks that the template puts before a reply, and whether it trims the reply's."""
        asked = [Message("user", "Which?")]
        bare, spaced = (
            str(self._rendered([*asked, Message("assistant", reply)], answered=True))
            for reply in ("This.", " This.")
        )
        found = re.match(re.escape(str(self._rendered(asked))) + r"(\s*)This\.", bare)
        return found[1] if found else "", bare == spaced

    @cached_property
    def _takes_parts(self) -> bool:
        """A vision-language model's template may write nothing for a turn that is a string."""
        if self._by_ids:
            return False
        asked = [Message("user", "Which?")]
        with suppress(InputError):
            if "Which?" in self._applied(asked, answered=False, parts=False):
                return False
        if "Which?" in self._applied(asked, answered=False, parts=True):
            return True
        raise InputError(
            f"The chat template of {self._codec.name} leaves out the user's words. Set another "
            "template on the tokenizer, or use --no-chat (chat=False)."
        )

    def _rendered(self, turns: list[Message], *, answered: bool = False) -> str | list[int]:
        return self._applied(turns, answered=answered, parts=self._takes_parts)

    def _applied(self, turns: list[Message], *, answered: bool, parts: bool) -> Any:
        tokenizer = self._codec.tokenizer
        # A model that would reason first must answer at once, since its answer is what is scored.
        options: dict[str, Any] = {"return_dict" if self._by_ids else "enable_thinking": False}
        if not (self._by_ids or tokenizer.chat_template):
            options["chat_template"] = self._codec.chat_template
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if parts else text}
            for role, text in turns
        ]
        try:
            return tokenizer.apply_chat_template(
                messages, add_generation_prompt=not answered, tokenize=self._by_ids, **options
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"The chat template of {self._codec.name} refuses it: {first_line(error)}. Change "
                "its turns or the system prompt, or use --no-chat (chat=False)."
            ) from error

    def _split(
        self, own: Tokens, wholes: Sequence[Tokens], endings: Sequence[str], whole_prompt: bool
    ) -> tuple[Tokens, tuple[Answer, ...]]:
        """The prompt and its answers, from the tokens of the prompt alone and of each whole text.

        A token that spans the prompt's end belongs to the answer, and all of an item's answers
        then start there, so that their log-probabilities compare.

        Args:
            whole_prompt: Whether the prompt must keep its own tokens, as generation needs.
        """
        shared = [common_length(own, whole) for whole in wholes]
        if whole_prompt and own:
            wholes = [
                whole if length == len(own) else own + self._codec.within_text(ending)
                for whole, length, ending in zip(wholes, shared, endings, strict=True)
            ]
        # Without a start token, nothing predicts a text's first token.
        cut = max(len(own) if whole_prompt else min(shared), 1)
        if not all(len(whole) > cut for whole in wholes):
            raise InputError("It has an answer with no token to score. Fill it in, or remove it.")
        return own or wholes[0][:1], tuple(
            Answer(whole[:cut], whole[cut:], ending.strip())
            for whole, ending in zip(wholes, endings, strict=True)
        )


def where(item: TaskItem | Question) -> str:
    """The item's line, or else its name, for a message."""
    return getattr(item, "place", "") or f"The item {getattr(item, 'name', item)!r:.70}"


def _joint(before: str, after: str, gap: str) -> str:
    """The gap, unless one side has a blank there already."""
    return gap if before[-1:].strip() and after[:1].strip() else ""
