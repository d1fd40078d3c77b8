"""A chat template as a table: the text that it puts between one message and the next.

The table is read off the template's output for conversations of markers, and then proved on conversations of awkward
text. So no model is known by name here, and a template that is more than such a table is found out.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ....canonical.tokenizer import Tokenizer
from ....canonical.tokenizer.chat import try_chats

SYSTEM = "@@system@@"
"""Stands in a gap for the system prompt, which some templates put in the first or the last user's turn."""
DATE = {"%Y": "@@year@@", "%m": "@@month@@", "%d": "@@day@@", "%B": "@@long month@@", "%b": "@@short month@@"}
END_OF_REASONING = "</think>"

_STRIPPED = ("", "\n", " \t\n\v\f\r")
"""What templates strip from an end of a message: nothing, line breaks, or all whitespace."""
_ROLES = {"S": "system", "U": "user", "A": "assistant"}
_USUAL = ("U", "UAU", "UAUAU", "UAUAUAU")
_UNUSUAL = {
    "a greeting by the assistant": ("AU", "AUAU", "AUAUAU"),
    "a later system message": ("UASU", "UASUAU", "UAUASUAU"),
    "a system message after the user's": ("US", "USAU", "UAUS"),
    "a reply that is begun": ("UA", "UAUA"),
}
"""Conversations by the initials of their roles. Each is tried with and without a system prompt."""
_AWKWARD = ("\n Be {{ brief }}. \n", '\n\t"""Hi", <b> & é\\\t\n', " \n2 + 2\n\nis 4.\n ", "\n\n 日本語 %s? \n\n")
_REASONED = f"<think>\nSo.\n{END_OF_REASONING}\n\n Yes. "
_SAMPLE_DATE = {"%Y": "2031", "%m": "03", "%d": "01", "%B": "March", "%b": "Mar"}
_CLOCK = (
    "{% macro strftime_now(format) %}{% set text = format"
    + "".join(f" | replace('{code}', sample_date['{code}'])" for code in DATE)
    + " %}{{ raise_exception('It tells the time.') if '%' in text else text }}{% endmacro %}\n"
)
_TOOL = {"name": "sample_tool", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
_SWITCHES: dict[str, dict[str, Any]] = {
    "tools": {"tools": [{"type": "function", "function": _TOOL}]},
    "switching reasoning on": {"enable_thinking": True},
    "switching reasoning off": {"enable_thinking": False},
}


class Message(NamedTuple):
    role: str
    content: str


class Place(NamedTuple):
    """Where a gap is. A role is empty at the start and at the end. The system prompt is no message here."""

    previous: str
    role: str
    has_system: bool
    is_last: bool
    """Whether the message after the gap is the last."""


@dataclass(frozen=True)
class Turns:
    gaps: Mapping[Place, str] = field(default_factory=dict)
    stripped: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """By role: the characters that a message loses at its start, and at its end."""
    after_reasoning: str | None = None
    """If earlier replies lose their reasoning: the characters that are dropped after it."""
    closing: str = ""
    """What ends the last reply."""
    lacks: Sequence[str] = ()
    """What the chat template does and this table does not."""

    def render(self, messages: Sequence[Message]) -> str:
        """What the Go template of this table gives, with markers for the date."""
        system = self._content(messages[0]) if messages[0].role == "system" else ""
        contents = [*map(self._content, _without_system(messages)), ""]
        gaps = (self.gaps[place].replace(SYSTEM, system) for place in _places(messages))
        return "".join(gap + content for gap, content in zip(gaps, contents, strict=True))

    def _content(self, message: Message) -> str:
        start, end = self.stripped[message.role]
        text = message.content.lstrip(start).rstrip(end)
        if message.role == "assistant" and self.after_reasoning is not None and END_OF_REASONING in text:
            return text.rpartition(END_OF_REASONING)[2].lstrip(self.after_reasoning)
        return text


def derive_turns(tokenizer: Tokenizer) -> Turns | None:
    """None if no table gives the template's text for usual conversations."""
    outputs = _Outputs(tokenizer)
    turns = outputs.extended(Turns(), _USUAL)
    if turns is None or not turns.gaps:
        return None
    choices = itertools.product(itertools.product(_STRIPPED, _STRIPPED), repeat=len(_ROLES))
    candidates = [replace(turns, stripped=dict(zip(_ROLES.values(), ends, strict=True))) for ends in choices]
    turns = next((each for each in candidates if outputs.prove(each, _USUAL)), None)
    if turns is None:
        return None
    lacks = [name for name in _SWITCHES if outputs.texts[name] not in (None, outputs.texts["markers", "U"])]
    for name, shapes in _UNUSUAL.items():
        if (wider := outputs.extended(turns, shapes)) and outputs.prove(wider, shapes):
            turns = wider
        else:
            lacks.append(name)
    candidates = [replace(turns, after_reasoning=dropped) for dropped in (None, *_STRIPPED)]
    reasoning = next((each for each in candidates if outputs.prove(each, ["UAU"], "reasoned")), None)
    if reasoning is None:
        lacks.append("reasoning in earlier replies")
    closing = (outputs.texts["markers", "UA"] or "").partition(_marker(1))[2]
    return replace(reasoning or turns, closing=closing, lacks=lacks)


class _Outputs:
    """The template's text for each sample, by its kind and shape. None where the template refuses it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        shapes = _with_system([*_USUAL, *itertools.chain(*_UNUSUAL.values())])
        chats: dict[object, dict[str, Any]] = {
            (kind, shape): _variables(kind, shape) for kind in ("markers", "awkward", "reasoned") for shape in shapes
        }
        chats |= {name: _variables("markers", "U") | switch for name, switch in _SWITCHES.items()}
        texts = try_chats(tokenizer, f"{_CLOCK}{tokenizer.chat_template}", list(chats.values()))
        self.texts = dict(zip(chats, texts, strict=True))

    def extended(self, turns: Turns, shapes: Sequence[str]) -> Turns | None:
        """With the gaps of these conversations. None if they lack a message, or disagree about a gap."""
        gaps = dict(turns.gaps)
        for shape in _with_system(shapes):
            if (text := self.texts["markers", shape]) is None:
                continue
            messages = _messages("markers", shape)
            parts = re.split(r"(@@\d+@@)", text)
            if parts[1::2] != [message.content for message in _without_system(messages)]:
                return None
            if shape.endswith("A"):
                parts[-1] = ""  # The model is to go on with this reply.
            for place, gap in zip(_places(messages), parts[::2], strict=True):
                if gaps.setdefault(place, gap) != gap:
                    return None
        return replace(turns, gaps=gaps)

    def prove(self, turns: Turns, shapes: Sequence[str], kind: str = "awkward") -> bool:
        for shape in _with_system(shapes):
            if shape.endswith("A") or self.texts["markers", shape] is None:
                continue
            text = turns.render(_messages(kind, shape))
            for code, marker in DATE.items():
                text = text.replace(marker, _SAMPLE_DATE[code])
            if text != self.texts[kind, shape]:
                return False
        return True


def _with_system(shapes: Sequence[str]) -> list[str]:
    return [opening + shape for opening in ("", "S") for shape in shapes]


def _without_system(messages: Sequence[Message]) -> Sequence[Message]:
    return messages[1:] if messages[0].role == "system" else messages


def _places(messages: Sequence[Message]) -> list[Place]:
    roles = ["", *(message.role for message in _without_system(messages)), ""]
    has_system = messages[0].role == "system"
    pairs = enumerate(itertools.pairwise(roles), 1)
    return [Place(previous, role, has_system, number == len(roles) - 2) for number, (previous, role) in pairs]


def _marker(index: int) -> str:
    return f"@@{index}@@"


def _messages(kind: str, shape: str) -> list[Message]:
    def content(index: int) -> str:
        if kind == "markers":
            return SYSTEM if (index, shape[0]) == (0, "S") else _marker(index)
        if kind == "reasoned" and shape[index] == "A":
            return _REASONED
        return _AWKWARD[index % len(_AWKWARD)]

    return [Message(_ROLES[initial], content(index)) for index, initial in enumerate(shape)]


def _variables(kind: str, shape: str) -> dict[str, Any]:
    return {
        "messages": [message._asdict() for message in _messages(kind, shape)],
        "add_generation_prompt": not shape.endswith("A"),
        "sample_date": DATE if kind == "markers" else _SAMPLE_DATE,
    }
