"""The manifest: what an export was made from, how, and which files it consists of."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..common.coded import UNCODED, Coded, code_of
from ..common.errors import InputError
from ..common.fields import Fields, count, integer, list_of, text
from ..storage.location import Location
from .schema import Key, ListOf, Schema, mapping
from .text import json_bytes, read_fields

FORMAT_VERSION = 1
FOLDER_MANIFEST = "weightcast.json"


@dataclass(frozen=True)
class FileRecord:
    name: str
    size: int
    crc32: str | None = None
    """Eight hex digits; None in a dry run. CRCs of pieces combine, so it does not depend on how the file was cut."""
    sha256: str | None = None
    """If it was asked for."""


@dataclass(frozen=True)
class Input:
    path: str | None
    """None for a model in memory."""
    identity: str | None
    """A digest of the names, sizes and versions of the files that were read."""
    stamp: str | None = None
    """For local files, one that also tells them from others of the same sizes and times. A copy has another."""
    commit: str | None = None
    """For a model on the hub."""


@dataclass(frozen=True)
class Job:
    """Equal jobs give equal bytes, within one release."""

    target: str
    options: Mapping[str, Any]
    """The target's flags by name, with the defaults filled in."""
    source: Input
    lora: Input | None
    tokenizer: Input | None
    overrides: Mapping[str, Any]
    drop: tuple[str, ...]
    more_loras: tuple[Input, ...] = ()
    """The adapters that are merged after `lora`, in order."""
    config: Input | None = None


@dataclass(frozen=True)
class Manifest:
    tool_version: str
    job: Job
    warnings: tuple[str, ...]
    files: tuple[FileRecord, ...]
    warning_codes: tuple[str, ...] = ()
    """That of each warning. Manifests from before there were codes have none."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """The user's own facts."""

    def warned(self, warnings: Iterable[str]) -> Manifest:
        """With these warnings too."""
        every = tuple(dict.fromkeys([*self.warnings, *warnings]))
        return replace(self, warnings=every, warning_codes=tuple(map(code_of, every)))

    def to_bytes(self) -> bytes:
        return json_bytes({"format_version": FORMAT_VERSION, **MANIFEST_V1.write(self)})


# Version 1 as it is stored. No key is ever renamed or removed.
# A new key is one line: a `Key` with a default and without `always_written`.
FILE_V1 = Schema(
    FileRecord,
    [
        Key("name", text),
        Key("size", integer),
        Key("crc32", text),
        Key("sha256", text, None),
    ],
)
INPUT_V1 = Schema(
    Input,
    [
        Key("path", text, None, always_written=True),
        Key("identity", text, None, always_written=True),
        Key("stamp", text, None),
        Key("commit", text, None),
    ],
)
JOB_V1 = Schema(
    Job,
    [
        Key("target", text),
        Key("options", mapping, {}, always_written=True),
        Key("source", INPUT_V1),
        Key("lora", INPUT_V1, None, always_written=True),
        Key("tokenizer", INPUT_V1, None, always_written=True),
        Key("overrides", mapping, {}, always_written=True),
        Key("drop", list_of(text), (), always_written=True),
        Key("more_loras", ListOf(INPUT_V1), ()),
        Key("config", INPUT_V1, None),
    ],
)
MANIFEST_V1 = Schema(
    Manifest,
    [
        Key("tool_version", text),
        Key("job", JOB_V1),
        Key("warnings", list_of(text), (), always_written=True),
        Key("warning_codes", list_of(text), ()),
        Key("labels", mapping, {}),
        Key("files", ListOf(FILE_V1)),
    ],
)


def manifest_name(output_name: str, single_file: bool) -> str:
    return f"{output_name}.{FOLDER_MANIFEST}" if single_file else FOLDER_MANIFEST


def read_manifest(output: Location) -> Manifest | None:
    """The manifest in an exported folder or beside an exported file, if there is one."""
    file = output.folder / manifest_name(output.name, single_file=not output.is_dir())
    return parse_manifest(read_fields(file)) if file.is_file() else None


def parse_manifest(fields: Fields) -> Manifest:
    version = fields.get("format_version", count)
    if version > FORMAT_VERSION:
        raise InputError(f"{fields.origin} has format version {version}, from a newer weightcast. Upgrade weightcast.")
    manifest = MANIFEST_V1.read(fields)
    codes = itertools.chain(manifest.warning_codes, itertools.repeat(UNCODED))
    return replace(manifest, warnings=tuple(map(Coded, codes, manifest.warnings)))
