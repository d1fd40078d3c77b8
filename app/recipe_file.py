"""Version 1 of the recipe file: its keys and its reader. Users write recipes, so there is no writer."""

from __future__ import annotations

import dataclasses
import itertools
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from ..common.errors import InputError, WeightcastError, suggestion
from ..common.fields import Fields, boolean, byte_count, count, list_of, number, text
from ..common.texts import BUILTIN
from ..exporters.base import flag_of
from ..jobs.destinations.source_files import inode_of
from ..runtime_formats.text import read_text
from ..storage.local import LocalLocation
from ..storage.resolve import is_hub_id, scheme_of
from . import registry
from .planning import parse_options

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
TOP_KEYS = ("version", "source", "export")
"""Only above the first [[export]]."""
EXPORT_KEYS = ("target", "out")
"""Only in an [[export]], which also takes the flags of its target by name."""


class SharedKey(NamedTuple):
    """At the top it holds for every export; in an export, for that one."""

    argument: str
    """The keyword of `export` that takes the value."""
    kind: Callable[[Any], Any]


def shared_keys(base: Path) -> dict[str, SharedKey]:
    """By their names in the file, none of which is ever renamed or removed. Paths are relative to `base`."""

    def address(value: Any) -> str:
        return _input(_place(value), base)

    return {
        "tokenizer": SharedKey("tokenizer", address),
        "lora": SharedKey("lora", list_of(address)),
        "config": SharedKey("config", address),
        "set": SharedKey("overrides", _table),
        "drop": SharedKey("drop", list_of(text)),
        "verify": SharedKey("verify", boolean),
        "stream": SharedKey("stream", boolean),
        "max_kl": SharedKey("max_kl", number),
        "verify_text": SharedKey("verify_text", lambda value: _beside(_place(value), base)),
        "strict": SharedKey("strict", boolean),
        "allow": SharedKey("allow", list_of(text)),
        "sha256": SharedKey("sha256", boolean),
        "label": SharedKey("label", _table),
        "max_memory": SharedKey("max_memory", byte_count),
        **{name: SharedKey(name, text) for name in ("oci_format", "oci_base", "oci_platform")},
    }


def read_recipe(path: Path) -> dict[str, dict[str, Any]]:
    """The arguments of `export` for each output, under a label for messages."""
    try:
        top = Fields(tomllib.loads(read_text(LocalLocation(path))), str(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = " Write Windows paths with / or in single quotes." if "\\" in str(error) or "hex" in str(error) else ""
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from None
    if (version := top.get("version", count, FORMAT_VERSION)) > FORMAT_VERSION:
        raise InputError(f"{path} has version {version}, for a newer weightcast. Upgrade weightcast.")
    _refuse_unknown(top, (*TOP_KEYS, *shared_keys(path.parent)))
    shared = {"source": _input(top.get("source", _place), path.parent), **_settings(top, path.parent)}
    tables = top.get("export", list_of(lambda table: table), ())
    if not tables:
        raise InputError(f"{path} lists no export. Add an [[export]] table with a target and an out.")
    entries = [Fields(table, f"{path}, export {number}") for number, table in enumerate(tables, 1)]
    exports = {entry.origin: _arguments(entry, shared, path.parent) for entry in entries}
    _refuse_overlap(exports)
    return exports


def _arguments(entry: Fields, shared: dict[str, Any], base: Path) -> dict[str, Any]:
    own_keys = (*EXPORT_KEYS, *shared_keys(base))
    if "target" not in entry:  # It may be misspelt.
        _refuse_unknown(entry, {*own_keys, *(name for target in registry.targets() for name in _options(target))})
    target = entry.get("target", text)
    with labelled_errors(entry.origin):
        known = _options(target)
    _refuse_unknown(entry, (*own_keys, *known))
    options = {name: entry.raw(name) for name in known if name in entry}
    with labelled_errors(entry.origin):
        parse_options(registry.exporter(target), options)
    if options.get("calibrate") and options["calibrate"] != BUILTIN:
        options["calibrate"] = _beside(entry.get("calibrate", _place), base)
    for name in {"imatrix", "save_imatrix"} & options.keys():
        options[name] = _beside(entry.get(name, _place), base)
    settings = _settings(entry, base)
    tables = {name: shared.get(name, {}) | settings.get(name, {}) for name in ("overrides", "label")}
    if "allow" in settings:
        settings["allow"] = (*shared.get("allow", ()), *settings["allow"])
    given = entry.get("out", _place)
    out = _beside(given, base) + ("/" if given.endswith("/") and not scheme_of(given) else "")  # It names a folder.
    return {**shared, **settings, **options, **tables, "target": target, "out": out}


def _options(target: str) -> list[str]:
    return [flag_of(field) for field in dataclasses.fields(registry.exporter(target).options)]


def _settings(fields: Fields, base: Path) -> dict[str, Any]:
    """Those of the shared keys that a table gives."""
    return {key.argument: fields.get(name, key.kind) for name, key in shared_keys(base).items() if name in fields}


def _table(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("an object")
    return value


def _place(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise ValueError("a path or an address (write Windows paths with / or in single quotes)")
    return value


def _input(place: str, base: Path) -> str:
    """A hub id becomes an address, so that nothing in the working directory can be taken for it."""
    if is_hub_id(place, base):
        repo, at, revision = place.partition("@")
        return f"hf://{repo}{at}{quote(revision, safe='')}"
    return _beside(place, base)


def _beside(place: str, base: Path) -> str:
    return place if scheme_of(place) else os.path.abspath(base / os.path.expanduser(place))


def _refuse_unknown(fields: Fields, known: Collection[str]) -> None:
    for key in fields.values:
        if key not in known:
            misplaced = key in ("version", "source")
            hint = "It goes above the first [[export]]." if misplaced else suggestion(key.lower(), known)
            raise InputError(f"{fields.origin}: unknown key {key}. {hint}")


def _refuse_overlap(exports: dict[str, dict[str, Any]]) -> None:
    """Two exports to one place would replace each other on every run."""
    places = {label: _enclosing(arguments["out"]) for label, arguments in exports.items()}
    for (label, place), (_, other) in itertools.permutations(reversed(places.items()), 2):
        if other[0] in place:
            raise InputError(f"{label}: its out is, or lies inside, that of another export. Give each its own.")


def _enclosing(out: str) -> list[object]:
    """A place and each folder above it, in a form that is the same through any link or mount."""
    path = Path(out if scheme_of(out) else os.path.normcase(os.path.realpath(out)))
    places: list[object] = []
    for each in reversed((path, *path.parents)):
        inode = None if scheme_of(out) else inode_of(each)
        places.append(inode or (places[-1] if places else None, each.name))
    return places[::-1]


@contextmanager
def labelled_errors(label: str) -> Iterator[None]:
    """Say which export an error is about."""
    try:
        yield
    except WeightcastError as error:
        error.args = (f"{label}: {error}",)
        raise
