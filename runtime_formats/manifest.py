"""The manifest: what an export was made from, how, and which files it consists of."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from zlib_ng.zlib_ng import crc32, crc32_combine

from ..common.errors import InputError
from ..common.fields import Fields, count, integer, list_of, text
from ..storage.location import Location
from ..tensors.dtypes import U8
from ..tensors.scratch import scratch
from ..tensors.stored import ByteSource
from .text import json_bytes, read_fields

FORMAT_VERSION = 1
FOLDER_MANIFEST = "weightcast.json"


@dataclass(frozen=True)
class FileRecord:
    name: str
    size: int
    crc32: str | None = None
    """Eight hex digits; None in a dry run. CRCs of pieces combine, so it does not depend on how the file was cut."""


@dataclass(frozen=True)
class Input:
    path: str | None
    """None for a model in memory."""
    identity: str | None
    """A digest of the names, sizes and versions of the files that were read."""


@dataclass(frozen=True)
class Job:
    """Equal jobs give equal bytes, within one release."""

    target: str
    options: Mapping[str, Any]
    source: Input
    lora: Input | None
    tokenizer: Input | None
    overrides: Mapping[str, Any]
    drop: tuple[str, ...]


@dataclass(frozen=True)
class Manifest:
    tool_version: str
    job: Job
    warnings: tuple[str, ...]
    files: tuple[FileRecord, ...]

    def to_bytes(self) -> bytes:
        return json_bytes({"format_version": FORMAT_VERSION, **asdict(self)})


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
    job = fields.section("job")
    files = fields.get("files", list_of(lambda entry: Fields(entry, fields.origin, "files.")))
    return Manifest(
        fields.get("tool_version", text),
        Job(
            job.get("target", text),
            job.section("options").values,
            _input(job.section("source")),
            _input(job.section("lora")) if job.raw("lora") else None,
            _input(job.section("tokenizer")) if job.raw("tokenizer") else None,
            job.section("overrides").values,
            job.get("drop", list_of(text), ()),
        ),
        fields.get("warnings", list_of(text), ()),
        tuple(FileRecord(file.get("name", text), file.get("size", integer), file.get("crc32", text)) for file in files),
    )


def _input(fields: Fields) -> Input:
    return Input(fields.get("path", text, None), fields.get("identity", text, None))


def file_crc32(checksums: Iterable[int], sizes: Iterable[int]) -> str:
    """That of a `FileRecord`, from those of the file's consecutive parts."""
    whole = 0
    for checksum, size in zip(checksums, sizes, strict=True):
        whole = crc32_combine(whole, checksum, size)
    return f"{whole:08x}"


def crc32_of(source: ByteSource, offset: int = 0, size: int | None = None) -> int:
    """The checksum of a file, or of a range of it."""
    checksum, end = 0, source.size if size is None else offset + size
    with scratch((source.block_bytes,), U8) as buffer:
        for start in range(offset, end, len(buffer)):
            block = buffer[: end - start].data
            source.read_into(block, start)
            checksum = crc32(block, checksum)
    return checksum
