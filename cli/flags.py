"""The flags that commands share."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def parse_pairs(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise click.BadParameter(f"{pair} is not KEY=VALUE.")
        if values.setdefault(key, value) != value:
            raise click.BadParameter(f"{key} takes one value, but is given {values[key]} and {value}.")
    return values


def _overrides(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    overrides: dict[str, Any] = parse_pairs(context, parameter, pairs)
    for key, value in overrides.items():
        with suppress(ValueError):  # What is not JSON is text.
            overrides[key] = json.loads(value, parse_constant=str)
    return overrides


def strict_flags(command: F) -> F:
    strict = click.option("--strict", is_flag=True, help="Fail for any warning, and for anything left unchecked.")
    allow = click.option("--allow", metavar="CODE", multiple=True, help="Let --strict accept this warning.")
    return strict(allow(command))


def quality_flags(command: F) -> F:
    max_kl = click.option(
        "--max-kl", type=float, metavar="X", help="Verify, and fail if the KL divergence from the source is above X."
    )
    text = click.option(
        "--verify-text", metavar="FILE", help="Verify on this text, and report the perplexity before and after."
    )
    return max_kl(text(command))


def job_flags(command: F) -> F:
    """How an export is run and reported."""
    threads = click.option(
        "--threads", type=int, metavar="N", help="How many threads work at once. Default: by the cores and memory."
    )
    ray = click.option(
        "--ray", metavar="ADDRESS", help="Write on this running Ray cluster: auto, HOST:PORT or ray://HOST:PORT."
    )
    quiet = click.option("--quiet", "-q", is_flag=True, help="Print only warnings and errors.")
    return threads(max_memory_flag(ray(json_flag(quiet(command)))))


def source_flags(command: F) -> F:
    """--tokenizer, --config, --lora and --set, as the parameters of `load`."""
    config = click.option(
        "--config",
        metavar="PATH",
        help="For what a trainer saved: the config.json, folder or hub id of the model that it began with.",
    )
    lora = click.option(
        "--lora", metavar="PATH", multiple=True, help="Merge this PEFT adapter. Several are merged in the order given."
    )
    overrides = click.option(
        "--set",
        "overrides",
        metavar="KEY=VALUE",
        multiple=True,
        callback=_overrides,
        help="Supply or override a config value, by its key in a Hugging Face config.json.",
    )
    return tokenizer_flag(config(lora(overrides(command))))


drop_flag = click.option(
    "--drop", metavar="FEATURE", multiple=True, help="Leave out a feature that the target lacks, such as rope-scaling."
)
dry_run_flag = click.option("--dry-run", is_flag=True, help="Check and list what would be written, reading no weights.")
max_memory_flag = click.option(
    "--max-memory", metavar="SIZE", help="Stay within this much memory, such as 512MB, or refuse at once."
)
tokenizer_flag = click.option("--tokenizer", metavar="PATH", help="Use this tokenizer file or folder.")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
