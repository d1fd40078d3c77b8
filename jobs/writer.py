"""The streaming writer: stage a plan's pieces, complete the files, then publish them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from zlib_ng.zlib_ng import crc32, crc32_combine

from ..common.errors import DiskFullError, InputError, VerificationError
from ..runtime_formats.manifest import FileRecord, Manifest, file_crc32
from ..runtime_formats.plan import Late, OutputFile, Plan, size_of
from ..storage.location import Location
from .destinations.base import Destination, Patch
from .pieces import Piece, Receipt, Schedule, cut

Progress = Callable[[int, int], None]
"""Told the bytes written and the bytes in all. The first call has what an interrupted job left."""


def write(
    plan: Plan,
    destination: Destination,
    manifest: Manifest,
    *,
    schedule: Schedule,
    key: str | None = None,
    progress: Progress | None = None,
    approve: Callable[[Location], None] | None = None,
) -> Manifest:
    """Write `plan` to a destination that has checked it, and return `manifest` with the files filled in.

    A job resumes an interrupted one that had the same `key`. `approve` may refuse the staged output by raising.
    """
    resumable = key is not None
    try:
        if not destination.can_patch:
            plan = replace(plan, files=[_without_late(file, schedule) for file in plan.files])
        pieces = cut(plan.files, destination.least_span)
        receipts = _write_pieces(plan, pieces, destination, schedule, key, progress or (lambda done, total: None))
        checksums = _segment_checksums(plan.files, pieces, receipts)
        patches, records = [], []
        for file in plan.files:
            for position, data in _late_bytes(file, checksums[file]).items():
                patches.append(Patch(file.name, file.offsets[position], data))
                checksums[file][position] = crc32(data)
            records.append(FileRecord(file.name, file.size, file_crc32(checksums[file], map(size_of, file.segments))))
        manifest = replace(manifest, files=tuple(records))
        destination.complete(receipts, patches, manifest.to_bytes())
        if approve:
            approve(destination.staged())
        destination.publish()
        return manifest
    except (InputError, VerificationError, DiskFullError):
        resumable = False  # The same job would fail again, and its files only take room.
        raise
    finally:
        destination.close(keep=resumable)


def _write_pieces(
    plan: Plan, pieces: Sequence[Piece], destination: Destination, schedule: Schedule, key: str | None, tell: Progress
) -> dict[int, Receipt]:
    sink, receipts = destination.begin(plan, pieces, key)
    done, total = sum(pieces[index].size for index in receipts), plan.size
    finished = schedule({index: piece for index, piece in enumerate(pieces) if index not in receipts}, sink)
    try:
        tell(done, total)
        for index, receipt in finished:
            receipts[index] = receipt
            destination.record(index, receipt)
            tell(done := done + pieces[index].size, total)
    finally:
        getattr(finished, "close", lambda: None)()  # Nothing may still be writing when the staging is cleared.
    return receipts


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


class _Discard:
    def write(self, name: str, offset: int, data: memoryview) -> str:
        return ""


def _without_late(file: OutputFile, schedule: Schedule) -> OutputFile:
    """Learn a file's late segments by making it once without storing it."""
    if not any(isinstance(segment, Late) for segment in file.segments):
        return file
    pieces = cut([file])
    receipts = dict(schedule(dict(enumerate(pieces)), _Discard()))
    known = _late_bytes(file, _segment_checksums([file], pieces, receipts)[file])
    return replace(file, segments=[known.get(at, segment) for at, segment in enumerate(file.segments)])
