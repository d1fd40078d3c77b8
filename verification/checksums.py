"""Step 1: the files against their manifest."""

from __future__ import annotations

from concurrent.futures import Executor

from ..runtime_formats.manifest import FileRecord, Manifest, crc32_of, file_crc32
from ..storage.location import Location
from .report import Step, counted, judged

_PART_BYTES = 64 << 20


def check_checksums(output: Location, manifest: Manifest, pool: Executor) -> Step:
    faults = (_fault(output.folder / record.name, record, pool) for record in manifest.files)
    return judged(f"{counted(len(manifest.files), 'file')} as in the manifest", filter(None, faults))


def _fault(file: Location, record: FileRecord, pool: Executor) -> str | None:
    if not file.is_file():
        return f"{file} is missing. Copy it again."
    source = file.open()
    if source.size != record.size:
        return f"{file} has {source.size:,} bytes, but was written with {record.size:,}. Copy it again."
    starts = range(0, source.size, _PART_BYTES)
    sizes = [min(_PART_BYTES, source.size - start) for start in starts]
    whole = file_crc32(pool.map(crc32_of, [source] * len(sizes), starts, sizes), sizes)
    if whole != record.crc32:
        return f"{file} has changed since it was written: its CRC-32 is {whole}, not {record.crc32}. Copy it again."
    return None
