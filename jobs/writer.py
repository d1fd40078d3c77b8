"""The streaming writer: stage a plan's pieces, complete the files, then publish them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from msgspec import structs
from zlib_ng.zlib_ng import crc32, crc32_combine

from ..common.errors import AccessError, DiskFullError, InputError, VerificationError
from ..runtime_formats.checksums import file_crc32
from ..runtime_formats.manifest import FileRecord, Manifest, Verified
from ..runtime_formats.plan import Late, OutputFile, Plan, size_of
from ..storage.location import Location
from .destinations.base import Destination, Patch
from .digests import HashingSink, made_again
from .pieces import Discard, Piece, Receipt, Schedule, Sink, cut

Progress = Callable[[int, int], None]
"""Told the bytes written and the bytes in all. The first call has what an interrupted job left."""


def write(
    plan: Plan,
    destination: Destination,
    manifest: Manifest,
    *,
    schedule: Schedule,
    hashing: Schedule | None = None,
    key: str | None = None,
    progress: Progress | None = None,
    approve: Callable[[Location], Verified] | None = None,
) -> Manifest:
    """Write `plan` to a destination that has checked it, and return `manifest` with the files filled in.

    A job resumes an interrupted one that had the same `key`. `approve` verifies the staged output, or raises.
    With `hashing`, a schedule on this machine, each file's SHA-256 is recorded: at least cost if it is `schedule` too.
    """
    resumable, publishing = key is not None, False
    receipts: dict[int, Receipt] = {}
    try:
        if not destination.can_patch:
            plan = replace(plan, files=[_without_late(file, schedule) for file in plan.files])
        pieces = cut(plan.files, destination.least_span)
        destination.survey(plan, pieces, schedule)
        sink, receipts = destination.begin(plan, pieces, key)
        if hashing is schedule:
            sink = HashingSink(sink, _passing_whole(plan.files, [pieces[index] for index in receipts]))
        _write_pieces(pieces, receipts, sink, destination, schedule, progress or (lambda done, total: None))
        checksums = _segment_checksums(plan.files, pieces, receipts)
        late = {file: _late_bytes(file, checksums[file]) for file in plan.files}
        digests = sink.digests() if isinstance(sink, HashingSink) else {}
        if hashing:
            digests |= made_again([_filled(file, late[file]) for file in late if file.name not in digests], hashing)
        records = (_record(file, checksums[file], late[file], digests.get(file.name)) for file in plan.files)
        manifest = structs.replace(manifest, files=tuple(records))
        patches = [Patch(file.name, file.offsets[at], data) for file in plan.files for at, data in late[file].items()]
        destination.complete(receipts, patches, manifest.to_bytes())
        if approve:
            manifest = structs.replace(manifest, verification=approve(destination.staged()))
            destination.amend(manifest.to_bytes())
        publishing = True
        destination.publish()
        return manifest
    except (InputError, VerificationError, DiskFullError) as error:
        # Otherwise the same job would fail again, and its files only take room.
        resumable &= publishing or (bool(receipts) and isinstance(error, AccessError))
        raise
    finally:
        destination.close(keep=resumable)


def _write_pieces(
    pieces: Sequence[Piece],
    receipts: dict[int, Receipt],
    sink: Sink,
    destination: Destination,
    schedule: Schedule,
    tell: Progress,
) -> None:
    """Write those that have no receipt, and add theirs."""
    done, total = sum(pieces[index].size for index in receipts), sum(piece.size for piece in pieces)
    finished = schedule({index: piece for index, piece in enumerate(pieces) if index not in receipts}, sink)
    try:
        tell(done, total)
        for index, receipt in finished:
            receipts[index] = receipt
            destination.record(index, receipt)
            tell(done := done + pieces[index].size, total)
    finally:
        getattr(finished, "close", lambda: None)()  # Nothing may still be writing when the staging is cleared.


def _passing_whole(files: Sequence[OutputFile], resumed: Sequence[Piece]) -> list[str]:
    """The files whose final bytes all go through the sink."""
    begun = {file for piece in resumed for file in piece.files}
    return [file.name for file in files if file not in begun and not _has_late(file)]


def _record(file: OutputFile, checksums: Sequence[int], late: Mapping[int, bytes], sha256: str | None) -> FileRecord:
    final = (crc32(late[at]) if at in late else checksum for at, checksum in enumerate(checksums))
    return FileRecord(file.name, file.size, file_crc32(final, map(size_of, file.segments)), sha256)


def _segment_checksums(
    files: Sequence[OutputFile], pieces: Sequence[Piece], receipts: Mapping[int, Receipt]
) -> dict[OutputFile, list[int]]:
    checksums = {file: [0] * len(file.segments) for file in files}
    for index, piece in enumerate(pieces):
        for file, parts in zip(piece.files, receipts[index].checksums, strict=True):
            so_far = checksums[file]
            for (position, _, begin, end), checksum in zip(piece.fragments(file), parts, strict=True):
                so_far[position] = crc32_combine(so_far[position], checksum, end - begin)
    return checksums


def _late_bytes(file: OutputFile, checksums: Sequence[int]) -> dict[int, bytes]:
    return {at: segment.fill(checksums) for at, segment in enumerate(file.segments) if isinstance(segment, Late)}


def _has_late(file: OutputFile) -> bool:
    return any(isinstance(segment, Late) for segment in file.segments)


def _filled(file: OutputFile, late: Mapping[int, bytes]) -> OutputFile:
    return replace(file, segments=[late.get(at, segment) for at, segment in enumerate(file.segments)])


def _without_late(file: OutputFile, schedule: Schedule) -> OutputFile:
    """Learn a file's late segments by making it once without storing it."""
    if not _has_late(file):
        return file
    pieces = cut([file])
    receipts = dict(schedule(dict(enumerate(pieces)), Discard()))
    return _filled(file, _late_bytes(file, _segment_checksums([file], pieces, receipts)[file]))
