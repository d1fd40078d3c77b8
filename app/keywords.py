"""The Python API's boundary. Messages are written with flags, and here they get the keywords of the same meaning."""

# ruff: noqa: SIM905
from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..common.coded import Coded
from ..common.errors import WeightcastError, without_secrets

SWITCHES = "checksums-only dry-run force sha256 stream strict verify".split()
REPEATABLE = "allow drop include label lora quant-exclude set".split()
SINGLE = """
batch calibrate calibrate-tokens config context device dtype for format gpus imatrix kv-cache max-kl max-memory
max-shard-size max-size modalities moe-ep moe-tp oci-base oci-format oci-platform parallel-embedding pooling pp profile
quant ray reference rounding save-imatrix shards source text threads tokenizer tp verify-text
""".split()
WORDS = """
all auto builtin cpu cuda extended first gptq hidden keep last mean modelpack nearest none numpy ollama pytorch rank
safetensors search sglang text transformers trtllm upstream vllm vocab
""".split()
"""The values that are plain words. Any other plain word after a flag belongs to the sentence."""

_RENAMED = {"set": "overrides", "for": "engine"}
"""The flags whose keywords have other names."""
_QUOTED = r"'[^']*'|\"[^\"]*\""
_UNQUOTED = r"[^\s`]*[^\s`.,;:)'\"]"
_VALUE = rf"(?:{'|'.join(WORDS)})(?![\w/-])|{_QUOTED}|(?!--|\(|[A-Z]?[a-z]+[.,;:)`]*(?:\s|$)){_UNQUOTED}"
_PAIR = rf"[\w.]+=(?:{_QUOTED}|\{{.*?\}}+|\[.*?\]+|\.\.\.|{_UNQUOTED})|{_QUOTED}|[a-z]+[._][\w.]*\w"
_PLACEHOLDER = re.compile(r"[A-Z][A-Z_]*|\.\.\.")
_COMMAND = re.compile(r"(`(?!--|export )[^`]*`)")
"""A whole command is for a shell, and stays as it is."""
_MESSAGES = {"warnings", "notes", "reasons", "summary", "failures", "shortfalls", "limits", "not_checked"}
_SECTIONS = {"steps", "targets"}
"""The fields of a report that hold messages, and those that hold further reports by name."""


def naming_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` as the package offers it: its errors and reports name keywords."""

    @functools.wraps(function)
    def public(*arguments: Any, **keywords: Any) -> Any:
        given = [str(value) for value in keywords.values() if isinstance(value, str) or hasattr(value, "__fspath__")]
        try:
            return _reworded(function(*arguments, **keywords), given)
        except WeightcastError as error:
            error.args = _reworded(error.args, given)
            if hasattr(error, "report"):
                error.report = _reworded(error.report, given)
            raise

    public.__module__ = "weightcast"  # It is where pickle finds this function again.
    return public


def _reworded(value: Any, given: Sequence[str]) -> Any:
    if isinstance(value, Coded):
        return Coded(value.code, with_keywords(value, given))
    if isinstance(value, str):
        return with_keywords(value, given)
    if type(value) in (list, tuple):
        return type(value)(_reworded(item, given) for item in value)
    if isinstance(value, Mapping):
        return {name: _reworded(item, given) for name, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value) if field.name in _MESSAGES | _SECTIONS)
        return dataclasses.replace(value, **{name: _reworded(getattr(value, name), given) for name in names})
    return value


def with_keywords(message: str, given: Sequence[str] = ()) -> str:
    """Rewrite `add --tp 2 --force` as `add tp=2, force=True`. `given` are the caller's own values."""
    message = without_secrets(message)
    if "--" not in message:
        return message
    values = [rf"{re.escape(value)}(?![\w/-]|\.\w)" for value in sorted(given, key=len, reverse=True) if value]
    flag = (
        rf"--(?:{'|'.join(SWITCHES)})(?![\w-])"
        rf"|--(?:set|label)(?![\w-])(?: (?:{_PAIR}))?"
        r"|--allow [\w-]+"
        rf"|--(?:{'|'.join([*REPEATABLE, *SINGLE])})(?![\w-])(?: (?:{'|'.join([*values, _VALUE])}))?"
    )
    series = re.compile(rf"(?:(?<=`)export (?P<target>[\w-]+) |(?<![\w/-]))(?P<flags>(?:{flag})(?: (?:{flag}))*)")

    def rewritten(match: re.Match[str]) -> str:
        keywords = [f'target="{match["target"]}"'] if match["target"] else []
        flags = (each[2:].partition(" ") for each in re.findall(flag, match["flags"]))
        for name, group in itertools.groupby(flags, key=lambda parts: parts[0]):
            keywords.append(_keyword(name, [value for _, _, value in group if value]))
        return ", ".join(keywords)

    parts = _COMMAND.split(message)
    parts[::2] = [series.sub(rewritten, part) for part in parts[::2]]
    return "".join(parts)


def _keyword(flag: str, values: Sequence[str]) -> str:
    name = _RENAMED.get(flag, flag.replace("-", "_"))
    if flag in SWITCHES:
        return f"{name}=True"
    if values and flag in ("set", "label"):
        pairs = (_unquoted(value).partition("=") for value in values)
        entries = ", ".join(f"{_literal(key)}: {_literal(value or '...')}" for key, _, value in pairs)
        return f"{name}={{{entries}}}"
    literals = ", ".join(map(_literal, values))
    if len(values) > 1 or (values and flag in REPEATABLE and flag != "lora"):
        return f"{name}=[{literals}]"
    return f"{name}={literals}"


def _literal(value: str) -> str:
    """A flag's value as Python spells it."""
    if _PLACEHOLDER.fullmatch(value):
        return value
    value = _unquoted(value)
    with suppress(ValueError):
        return value if isinstance(parsed := json.loads(value), float) else repr(parsed)
    return json.dumps(value, ensure_ascii=False)


def _unquoted(value: str) -> str:
    return value[1:-1] if re.fullmatch(_QUOTED, value) else value
