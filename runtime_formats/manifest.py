"""The manifest: what an export was made from, how, and which files it consists of.

These structs are version 1 as it is stored, key by key and in order. No key is ever renamed or removed. A new key has a
default, at which it is left out, so that it changes no file that has no use for it. Unknown keys are ignored.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from ..common.coded import UNCODED, Coded, code_of
from ..common.errors import InputError
from ..common.fields import Fields, count
from ..common.texts import BUILTIN
from ..storage.location import Location
from .local_paths import RecordedPaths
from .text import json_bytes, read_fields

FORMAT_VERSION = 1
FOLDER_MANIFEST = "weightcast.json"
_PATH_OPTIONS = ("calibrate", "imatrix", "save_imatrix")


class FileRecord(Struct, frozen=True, omit_defaults=True):
    name: str
    size: int
    crc32: str | None
    """Eight hex digits; None in a dry run. CRCs of pieces combine, so it does not depend on how the file was cut."""
    sha256: str | None = None
    """If it was asked for."""


class Input(Struct, frozen=True, omit_defaults=True):
    path: str | None
    """None for a model in memory."""
    identity: str | None
    """A digest of the names, sizes and versions of the files that were read."""
    stamp: str | None = None
    """For local files, one that also tells them from others of the same sizes and times. A copy has another."""
    commit: str | None = None
    """For a model on the hub."""


class Job(Struct, frozen=True, omit_defaults=True):
    """Equal jobs give equal bytes, within one release."""

    target: str
    options: dict[str, Any]
    """The target's flags by name, with the defaults filled in."""
    source: Input
    lora: Input | None
    tokenizer: Input | None
    overrides: dict[str, Any]
    drop: tuple[str, ...]
    more_loras: tuple[Input, ...] = ()
    """The adapters that are merged after `lora`, in order."""
    config: Input | None = None

    @property
    def _option_paths(self) -> dict[str, str]:
        given = {name: self.options.get(name) for name in _PATH_OPTIONS}
        return {name: path for name, path in given.items() if isinstance(path, str) and path != BUILTIN}

    @property
    def paths(self) -> list[str]:
        inputs = (self.source, self.lora, *self.more_loras, self.tokenizer, self.config)
        paths = [*(each.path for each in inputs if each), *self._option_paths.values()]
        return [path for path in paths if isinstance(path, str)]

    def with_paths(self, respell: Callable[[str], str]) -> Job:
        """The same job, with `respell` applied to each of its paths."""

        def respelled(given: Input) -> Input:
            return given if given.path is None else replace(given, path=respell(given.path))

        options = self.options | {name: respell(path) for name, path in self._option_paths.items()}
        return replace(
            self,
            options=options,
            source=respelled(self.source),
            lora=self.lora and respelled(self.lora),
            more_loras=tuple(map(respelled, self.more_loras)),
            tokenizer=self.tokenizer and respelled(self.tokenizer),
            config=self.config and respelled(self.config),
        )


class Verified(Struct, frozen=True, omit_defaults=True):
    """What `export --verify` found."""

    steps: dict[str, str]
    """The status of each step."""
    figures: dict[str, int | float] = field(default_factory=dict)
    """Those of the logits step."""
    max_kl: float | None = None
    text_sha256: str | None = None
    """Of the text that was scored, if it was the user's."""


class Manifest(Struct, frozen=True, omit_defaults=True, kw_only=True):
    tool_version: str
    job: Job
    warnings: tuple[str, ...]
    warning_codes: tuple[str, ...] = ()
    """That of each warning. Manifests from before there were codes have none."""
    labels: dict[str, str] = field(default_factory=dict)
    """The user's own facts."""
    choice: dict[str, str] = field(default_factory=dict)
    """The scheme that `--quant auto` chose for each matrix."""
    gptq_checksums: dict[str, str] = field(default_factory=dict)
    """Of the values that GPTQ chose, by matrix: see `quantization/checksum.py`."""
    verification: Verified | None = None
    files: tuple[FileRecord, ...]

    def warned(self, warnings: Iterable[str]) -> Manifest:
        """With these warnings too."""
        every = tuple(dict.fromkeys([*self.warnings, *warnings]))
        return replace(self, warnings=every, warning_codes=tuple(map(code_of, every)))

    def to_publish(self, paths: RecordedPaths) -> Manifest:
        """The manifest without absolute paths."""
        warnings = (Coded(code_of(each), paths.in_message(each, self.job.paths)) for each in self.warnings)
        return replace(self, job=self.job.with_paths(paths.recorded), warnings=tuple(warnings))

    def to_bytes(self) -> bytes:
        stored = msgspec.to_builtins(self, enc_hook=str)  # The hook is for `Coded`.
        return json_bytes({"format_version": FORMAT_VERSION, **stored})


def manifest_name(output_name: str, single_file: bool) -> str:
    return f"{output_name}.{FOLDER_MANIFEST}" if single_file else FOLDER_MANIFEST


def read_manifest(output: Location) -> Manifest | None:
    """The manifest in an exported folder or beside an exported file, if there is one. Its paths are made absolute."""
    file = output.folder / manifest_name(output.name, single_file=not output.is_dir())
    if not file.is_file():
        return None
    manifest = parse_manifest(read_fields(file))
    return replace(manifest, job=manifest.job.with_paths(RecordedPaths(output.folder).resolved))


def parse_manifest(fields: Fields) -> Manifest:
    version = fields.get("format_version", count)
    if version > FORMAT_VERSION:
        raise InputError(f"{fields.origin} has format version {version}, from a newer weightcast. Upgrade weightcast.")
    try:
        manifest = msgspec.convert(fields.values, Manifest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{fields.origin} is not a whole manifest: {error}. Export the model again.") from None
    codes = itertools.chain(manifest.warning_codes, itertools.repeat(UNCODED))
    return replace(manifest, warnings=tuple(map(Coded, codes, manifest.warnings)))
