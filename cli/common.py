"""The flags and the printing that commands share."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import click

from ..common.coded import code_of
from .streams import write_message, write_result

F = TypeVar("F", bound=Callable[..., Any])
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


def human_bytes(size: float) -> str:
    unit, scale = next((pair for pair in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if size >= pair[1]), ("kB", 1e3))
    return f"{size / scale:.1f} {unit}"


def _pairs(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise click.BadParameter(f"{pair} is not KEY=VALUE.")
        if values.setdefault(key, value) != value:
            raise click.BadParameter(f"{key} takes one value, but is given {values[key]} and {value}.")
    return values


def _overrides(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    overrides: dict[str, Any] = _pairs(context, parameter, pairs)
    for key, value in overrides.items():
        with suppress(ValueError):  # What is not JSON is text.
            overrides[key] = json.loads(value, parse_constant=str)
    return overrides


def strict_flags(command: F) -> F:
    command = click.option("--allow", metavar="CODE", multiple=True, help="Let --strict accept this warning.")(command)
    return click.option("--strict", is_flag=True, help="Fail for any warning, and for anything left unchecked.")(
        command
    )


def source_flags(command: F) -> F:
    """--tokenizer, --config, --lora and --set, as the parameters of `load`."""
    command = click.option(
        "--set",
        "overrides",
        metavar="KEY=VALUE",
        multiple=True,
        callback=_overrides,
        help="Supply or override a config value, by its key in a Hugging Face config.json.",
    )(command)
    merge = "Merge this PEFT adapter. Several are merged in the order given."
    command = click.option("--lora", metavar="PATH", multiple=True, help=merge)(command)
    describe = "For what a trainer saved: the config.json, folder or hub id of the model that it began with."
    command = click.option("--config", metavar="PATH", help=describe)(command)
    return tokenizer_flag(command)


max_kl_flag = click.option(
    "--max-kl", type=float, metavar="X", help="Verify, and fail if the KL divergence from the source is above X."
)
verify_text_flag = click.option(
    "--verify-text", metavar="FILE", help="Verify on this text, and report the perplexity before and after."
)
drop_flag = click.option(
    "--drop", metavar="FEATURE", multiple=True, help="Leave out a feature that the target lacks, such as rope-scaling."
)
dry_run_flag = click.option("--dry-run", is_flag=True, help="Check and list what would be written, reading no weights.")
threads_flag = click.option("--threads", type=int, metavar="N", help="Default: by the cores and memory available.")
max_memory_flag = click.option("--max-memory", metavar="SIZE", help="Hold no more than this, such as 512MB.")
label_flag = click.option(
    "--label", metavar="KEY=VALUE", multiple=True, callback=_pairs, help="Record a fact of your own in the manifest."
)
ray_flag = click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster.")
tokenizer_flag = click.option("--tokenizer", metavar="PATH", help="Use this tokenizer file or folder.")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
quiet_flag = click.option("--quiet", "-q", is_flag=True, help="Print only warnings and errors.")
