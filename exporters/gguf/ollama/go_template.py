"""A table of turns as a template in Go's syntax, which is what a Modelfile takes.

All of the model's text is in string literals, so none of it can be taken for an action or end the Modelfile's quotes.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from .turns import DATE, END_OF_REASONING, SYSTEM, Place, Turns

_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_REFUSAL = '{{- template "the chat template has no place for such a message here" . }}'
"""Go has no way to raise an error but to call a template that does not exist."""
_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}


def go_template(turns: Turns, start_token: str) -> str:
    """`start_token` is left out, as Ollama's tokenizer adds it."""
    gaps = {place: gap if place.previous else gap.removeprefix(start_token) for place, gap in turns.gaps.items()}
    pairs: dict[tuple[str, str], dict[Place, str]] = {}
    for place, gap in gaps.items():
        pairs.setdefault((place.previous, place.role), {})[place] = _actions(gap)
    before_a_message = {
        f'and (eq $previous "{previous}") (eq .Role "{role}")': _by_flags(variants)
        for (previous, role), variants in pairs.items()
        if role
    }
    # Ollama shortens a long chat from its start, which can leave a reply there.
    before_a_message.setdefault('and (eq $previous "") (eq .Role "assistant")', "{{ continue }}")
    at_the_end = {
        f'eq $previous "{previous}"': _by_flags(variants) for (previous, role), variants in pairs.items() if not role
    }
    takes_system = any(place.has_system for place in gaps)
    lines = [
        '{{- $previous := "" }}{{ $system := "" }}{{ $hasSystem := false }}{{ $isLast := false }}',
        "{{- range $index, $_ := .Messages }}",
        "{{- $isLast = eq (len (slice $.Messages $index)) 1 }}",
        *_cleaning(turns),
        '{{- if and (eq $index 0) (eq .Role "system") }}',
        "{{- $system = $text }}{{ $hasSystem = true }}{{ continue }}" if takes_system else _REFUSAL,
        "{{- end }}",
        *_cases(before_a_message),
        "{{- $text }}{{ $previous = .Role }}",
        "{{- end }}",
        *_cases(at_the_end),
    ]
    return "\n".join(lines)


def _cases(cases: Mapping[str, str]) -> Iterator[str]:
    for index, (condition, actions) in enumerate(cases.items()):
        yield _action("- else if" if index else "- if", condition) + actions
    yield "{{- else }}" + _REFUSAL
    yield "{{- end }}"


def _by_flags(variants: Mapping[Place, str], flags: Sequence[str] = ("has_system", "is_last")) -> str:
    """The actions for one pair of roles, with a condition for each flag that makes a difference."""
    if len(set(variants.values())) == 1:
        return next(iter(variants.values()))
    flag, *others = flags
    sides = (
        {place: each for place, each in variants.items() if getattr(place, flag) == side} for side in (True, False)
    )
    branches = list(dict.fromkeys(_by_flags(side, others) for side in sides if side))
    if len(branches) == 1:
        return branches[0]
    variable = {"has_system": "$hasSystem", "is_last": "$isLast"}[flag]
    return _action("if", variable) + "{{ else }}".join(branches) + "{{ end }}"


def _actions(gap: str) -> str:
    markers = {
        SYSTEM: "{{ $system }}",
        DATE["%Y"]: "{{ slice currentDate 0 4 }}",
        DATE["%m"]: "{{ slice currentDate 5 7 }}",
        DATE["%d"]: "{{ slice currentDate 8 10 }}",
        DATE["%B"]: _month(_MONTHS),
        DATE["%b"]: _month([name[:3] for name in _MONTHS]),
    }
    parts = re.split(f"({'|'.join(markers)})", gap)
    return "".join(markers.get(part) or _action(_literal(part)) for part in parts if part)


def _month(names: Sequence[str]) -> str:
    cases = (_action(f'if eq (slice currentDate 5 7) "{number:02}"') + name for number, name in enumerate(names, 1))
    return "".join(case + "{{ end }}" for case in cases)


def _cleaning(turns: Turns) -> Iterator[str]:
    """The actions that leave in $text what the template keeps of a message."""
    yield "{{- $text := .Content }}"
    for role, (start, end) in turns.stripped.items():
        if start or end:
            yield _action("- if eq .Role", _literal(role))
            yield from _strip(start, end)
            yield "{{- end }}"
    if turns.after_reasoning is not None:
        yield from _drop_reasoning(turns.after_reasoning)


def _drop_reasoning(dropped_after: str) -> Iterator[str]:
    """Go's templates have no functions for strings, so this looks for the tag at each byte."""
    tag, length = _literal(END_OF_REASONING), len(END_OF_REASONING)
    yield '{{- if and (eq .Role "assistant") (not $isLast) }}{{ $whole := $text }}'
    yield "{{- range $at := len $whole }}{{ $rest := slice $whole $at }}"
    yield _action(f"- if and (ge (len $rest) {length}) (eq (slice $rest 0 {length}) {tag})")
    yield _action(f"- $text = slice $rest {length}")
    yield from _strip(dropped_after, "")
    yield "{{- end }}{{ end }}{{ end }}"


def _strip(start: str, end: str) -> Iterator[str]:
    """They have no arithmetic either, so the last byte's index is the length of all but the first."""
    if start:
        yield "{{- range len $text }}" + _action("if eq (index $text 0)", _codes(start))
        yield "{{- $text = slice $text 1 }}{{ else }}{{ break }}{{ end }}{{ end }}"
    if end:
        yield "{{- range len $text }}{{ $end := len (slice $text 1) }}" + _action(
            "if eq (index $text $end)", _codes(end)
        )
        yield "{{- $text = slice $text 0 $end }}{{ else }}{{ break }}{{ end }}{{ end }}"


def _action(*words: str) -> str:
    """A "-" at its start drops the line break before it."""
    text = " ".join(words)
    return "{{" + (text if text.startswith("-") else f" {text}") + " }}"


def _codes(characters: str) -> str:
    return " ".join(str(ord(character)) for character in characters)


def _literal(text: str) -> str:
    """A Modelfile loses the characters that cannot be printed, so those are escaped too."""
    escaped = (_ESCAPES.get(each) or (each if each.isprintable() else f"\\U{ord(each):08x}") for each in text)
    return f'"{"".join(escaped)}"'
