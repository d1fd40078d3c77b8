"""Renders a chat template as transformers does: a JSON request on stdin, a JSON answer on stdout.

A template is a program from a stranger. Jinja's sandbox keeps it from Python's objects, but not from looping for ever
or filling the memory, so `chat` runs this file as a process of its own. It imports nothing of weightcast.
"""

from __future__ import annotations

import contextlib
import json
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MEMORY_BYTES = 1 << 30
TEXT_CHARACTERS = 1 << 24


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _render(template: str, chats: list[dict[str, Any]], may_refuse: bool) -> list[str | None]:
    """If the template `may_refuse`, a chat that it fails for has None."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False, **style})
    environment.globals.update(raise_exception=_raise_exception, strftime_now=datetime.now().strftime)
    compiled = environment.from_string(template)

    def text_of(chat: dict[str, Any]) -> str | None:
        try:
            text = compiled.render(chat)
        except Exception:
            if may_refuse:
                return None
            raise
        if len(text) > TEXT_CHARACTERS:
            raise TemplateError(f"it wrote {len(text):,} characters")
        return text

    return list(map(text_of, chats))


def main() -> None:
    if sys.platform != "win32":
        import resource

        with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    try:
        answer: dict[str, Any] = {"texts": _render(**json.load(sys.stdin))}
    except Exception as error:
        answer = {"error": f"{str(error) or type(error).__name__:.300}"}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
