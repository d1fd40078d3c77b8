"""Results, messages and warnings, as every command prints them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..common.coded import code_of
from .streams import write_message, write_result

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Spell out control characters, so that a name from a checkpoint cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def show(text: str = "") -> None:
    """Print a result."""
    write_result(plain(text) + "\n")


def say(message: str) -> None:
    """Print a message, as one line on stderr."""
    write_message(plain(message).replace("\n", "\\n") + "\n")


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning} [{code_of(warning)}]")


def print_json(result: Mapping[str, Any], ok: bool = True) -> None:
    if "warnings" in result:
        result = {"warning_codes": [code_of(warning) for warning in result["warnings"]], **result}
    write_result(json.dumps({"ok": ok, **result}, indent=2) + "\n")


def error_json(kind: str, message: str, exit_code: int) -> dict[str, Any]:
    return {"error": {"type": kind, "message": message, "exit_code": exit_code}}


def human_bytes(size: float) -> str:
    unit, scale = next((pair for pair in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if size >= pair[1]), ("kB", 1e3))
    return f"{size / scale:.1f} {unit}"
