"""Step 1: the files against their manifest."""

from __future__ import annotations

from concurrent.futures import Executor

from ..common.errors import listing
from ..runtime_formats.checksums import crc32_of, file_crc32, sha256_of
from ..runtime_formats.manifest import FileRecord, Manifest, manifest_name
from ..storage.location import Location
from .report import Step, counted, judged

_PART_BYTES = 64 << 20


def check_checksums(output: Location, manifest: Manifest, pool: Executor) -> Step:
    faults = (_fault(output.folder / record.name, record, pool) for record in manifest.files)
    summary, unlisted = f"{counted(len(manifest.files), 'file')} as in the manifest", _unlisted(output, manifest)
    if all(file.sha256 for file in manifest.files):
        summary += ", by SHA-256"
    remark = f"Files that the manifest does not list, which a consumer may read too: {listing(unlisted, 12)}."
    return judged(summary, filter(None, faults), not_checked=(remark,) if unlisted else ())


def _unlisted(output: Location, manifest: Manifest) -> list[str]:
    """All else in an exported folder, or what is named after an exported file."""
    is_folder = output.is_dir()
    listed = {manifest_name(output.name, not is_folder), *(file.name.partition("/")[0] for file in manifest.files)}
    stem = "" if is_folder else output.name.rpartition(".")[0] + "."
    return [name for name in output.folder.names() if name.startswith(stem) and name not in listed and name[0] != "."]


def _fault(file: Location, record: FileRecord, pool: Executor) -> str | None:
    if not file.is_file():
        return f"{file} is missing. Copy it again."
    source = file.open()
    if source.size != record.size:
        return f"{file} has {source.size:,} bytes, but was written with {record.size:,}. Copy it again."
    digest = pool.submit(sha256_of, source) if record.sha256 else None
    starts = range(0, source.size, _PART_BYTES)
    sizes = [min(_PART_BYTES, source.size - start) for start in starts]
    whole = file_crc32(pool.map(crc32_of, [source] * len(sizes), starts, sizes), sizes)
    if whole != record.crc32:
        return f"{file} has changed since it was written: its CRC-32 is {whole}, not {record.crc32}. Copy it again."
    if digest and digest.result() != record.sha256:
        return f"{file} is not the file that was written: its SHA-256 is {digest.result()}, not {record.sha256}."
    return None
