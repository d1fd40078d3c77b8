"""`apply`: bring the outputs that a recipe file lists up to date."""

from __future__ import annotations

import dataclasses
import itertools
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..common.errors import InputError, WeightcastError, suggestion
from ..common.fields import Fields, boolean, count, list_of, text
from ..jobs.destinations import destination_for
from ..jobs.writer import Progress
from ..runtime_formats.text import decode
from ..storage.local import LocalLocation
from ..storage.resolve import is_hub_id, scheme_of
from . import registry
from .exporting import ExportReport, export
from .loading import PathLike
from .planning import parse_options

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
SHARED_KEYS = ("tokenizer", "lora", "set", "drop", "verify", "stream")
"""At the top they hold for every export; in an export, for that one."""

Step = Callable[[Progress | None], ExportReport]


def apply(
    recipe: PathLike,
    *,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
    ray: str | None = None,
    progress: Progress | None = None,
) -> list[ExportReport]:
    """Make a recipe's exports, in order. One that is up to date is skipped, and one that is outdated is replaced.

    Args:
        recipe: A TOML file. Its paths are relative to it.
        force: Write every output again, whatever stands there from an earlier export.
        dry_run, threads, ray, progress: As for `export`.
    """
    return [step(progress) for step in checked_steps(recipe, dry_run=dry_run, force=force, threads=threads, ray=ray)]


def checked_steps(recipe: PathLike, *, dry_run: bool, force: bool, threads: int | None, ray: str | None) -> list[Step]:
    """Every export has had its dry run, so that a mistake in the last is found before the first is written."""

    def checked(label: str, arguments: dict[str, Any]) -> Step:
        with _named(label):
            single_file = registry.exporter(arguments["target"]).suffix is not None
            replace = force or destination_for(arguments["out"], single_file).current() is not None
            arguments |= {"force": replace, "skip_unchanged": not force, "threads": threads, "ray": ray}
            planned = export(**arguments, dry_run=True)

        def step(progress: Progress | None) -> ExportReport:
            with _named(label):
                return planned if dry_run or planned.status == "skipped" else export(**arguments, progress=progress)

        return step

    return [checked(label, arguments) for label, arguments in read_recipe(Path(recipe)).items()]


def read_recipe(path: Path) -> dict[str, dict[str, Any]]:
    """The arguments of `export` for each output, under a label for messages."""
    try:
        top = Fields(tomllib.loads(decode(LocalLocation(path).read_bytes(), str(path))), str(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = " Write Windows paths with / or in single quotes." if "\\" in str(error) or "hex" in str(error) else ""
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from None
    if (version := top.get("version", count, FORMAT_VERSION)) > FORMAT_VERSION:
        raise InputError(f"{path} has version {version}, for a newer weightcast. Upgrade weightcast.")
    _refuse_unknown(top, ("version", "source", "export", *SHARED_KEYS))
    shared = {"source": _input(top.get("source", _place), path.parent), **_settings(top, path.parent)}
    tables = top.get("export", list_of(lambda table: table), ())
    if not tables:
        raise InputError(f"{path} lists no export. Add an [[export]] table with a target and an out.")
    entries = [Fields(table, f"{path}, export {number}") for number, table in enumerate(tables, 1)]
    exports = {entry.origin: _arguments(entry, shared, path.parent) for entry in entries}
    _refuse_overlap(exports)
    return exports


def _arguments(entry: Fields, shared: dict[str, Any], base: Path) -> dict[str, Any]:
    own_keys = ("target", "out", *SHARED_KEYS)
    if "target" not in entry:  # It may be misspelt.
        _refuse_unknown(entry, {*own_keys, *(name for target in registry.targets() for name in _options(target))})
    target = entry.get("target", text)
    with _named(entry.origin):
        known = _options(target)
    _refuse_unknown(entry, (*own_keys, *known))
    options = {name: entry.raw(name) for name in known if name in entry}
    with _named(entry.origin):
        parse_options(registry.exporter(target), options)
    settings = _settings(entry, base)
    overrides = shared.get("overrides", {}) | settings.get("overrides", {})
    out = _beside(entry.get("out", _place), base)
    return {**shared, **settings, **options, "overrides": overrides, "target": target, "out": out}


def _options(target: str) -> list[str]:
    return [field.name for field in dataclasses.fields(registry.exporter(target).options)]


def _settings(fields: Fields, base: Path) -> dict[str, Any]:
    """Those of the shared keys that a table gives."""
    settings = {
        "tokenizer": fields.get("tokenizer", lambda value: _input(_place(value), base), None),
        "lora": fields.get("lora", lambda value: _input(_place(value), base), None),
        "overrides": dict(fields.section("set").values) or None,
        "drop": fields.get("drop", list_of(text), None),
        "verify": fields.get("verify", boolean, None),
        "stream": fields.get("stream", boolean, None),
    }
    return {name: value for name, value in settings.items() if value is not None}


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
    places = {label: Path(arguments["out"]) for label, arguments in exports.items()}
    for (label, place), (_, other) in itertools.permutations(reversed(places.items()), 2):
        if place.is_relative_to(other):
            raise InputError(f"{label}: its out is, or lies inside, that of another export. Give each its own.")


@contextmanager
def _named(label: str) -> Iterator[None]:
    """Say which export an error is about."""
    try:
        yield
    except WeightcastError as error:
        error.args = (f"{label}: {error}",)
        raise
