"""Writing an output to S3: each file is a multipart upload to its final key, and publishing finishes the uploads."""

from __future__ import annotations

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from ...common.errors import AccessError, InputError, StorageError, WeightcastError
from ...runtime_formats.manifest import manifest_name
from ...runtime_formats.plan import Plan
from ...storage.location import Location
from ...storage.s3 import S3File, S3Location
from ...storage.s3_client import Stat, in_parallel, split_url
from ..pieces import Piece, Receipt, Sink
from .base import Destination, Patch
from .overwrite import STAGING, files_to_replace, overlaps_source, whole_export
from .s3_upload import PartSink, Upload, least_part, part_number
from .s3_workspace import S3Workspace


class S3Destination(Destination):
    """An unfinished upload cannot be read. So for `verify` the files go to hidden keys, and are copied from there."""

    can_patch = False

    def __init__(self, url: str, single_file: bool, verify: bool) -> None:
        self.bucket, self.key = split_url(url)
        if single_file and not self.key:
            raise InputError(f"{self}/ is a folder, but this target writes a file: give its name.")
        self.single_file, self.verify = single_file, verify
        self.name = posixpath.basename(self.key) or self.bucket.name
        self._prefix = posixpath.join(posixpath.dirname(self.key) if single_file else self.key, "")
        hidden = f"{self._prefix}.{self.name}{STAGING}/" if single_file else f"{self._prefix}{STAGING}/"
        self._workspace = S3Workspace(self.bucket, hidden, str(self))
        self._staging = f"{hidden}new/" if verify else self._prefix
        self._manifest = manifest_name(self.name, single_file)
        self._finished: set[str] = set()
        self._published = False

    def __str__(self) -> str:
        return self.bucket.url(self.key)

    def least_span(self, size: int) -> int:
        return least_part(size)

    def location(self) -> Location:
        return S3Location(self.bucket, self.key)

    def check(self, plan: Plan, force: bool, sources: Collection[str]) -> None:
        self._plan, self._force, self._sources = plan, force, sources
        self._names = [*(file.name for file in plan.files), self._manifest]
        if not self.single_file and any(source.startswith(f"{self}/") for source in sources):
            raise overlaps_source(self, "holds")
        self._replaced()

    def recover(self) -> None:
        """Only a job that had published everything needs it: the next export finishes any other."""
        job = self._workspace.lease.peek().get("job")
        if job and Upload(self.bucket, self._prefix + self._manifest, "", job).is_finished():
            self._workspace.acquire()
            self._published = self._workspace.lease.notes.get("job") == job
            self.close(keep=True)
            self._published = False
            self.bucket.link.giving_up = False

    def _replaced(self) -> list[str]:
        """The files that must go: an earlier export, or what an interrupted publishing left."""
        output = S3Location(self.bucket, self.key)
        leftovers: list[str] = self._workspace.lease.peek().get("leftovers", [])
        if leftovers and not whole_export(output, self.single_file):
            output.overlook(self._prefix, leftovers)
        replaced = [*files_to_replace(output, self.single_file, self._plan, self._force), *leftovers]
        for name in replaced:
            if self.bucket.url(self._prefix + name) in self._sources:
                raise overlaps_source(name, "is part of")
        return list(dict.fromkeys(replaced))

    def begin(self, plan: Plan, pieces: Sequence[Piece], key: str | None) -> tuple[Sink, dict[int, Receipt]]:
        self._pieces, workspace = pieces, self._workspace
        workspace.acquire()
        self._replaced()  # Another job may have published since the check.
        if self.verify:
            workspace.require_erasable()
        key = key and f"{key}:{self._staging}:{len(pieces)}"
        objects = sorted({prefix + name for prefix in (self._staging, self._prefix) for name in self._names})
        parts = self._parts_held() if workspace.holds(key) else {}
        written = self._written(parts) if parts or self._finished else None
        if written is None:
            workspace.start_afresh(key, objects)
            parts, written, self._finished = {}, {}, set()
        # An upload without parts may have been aborted, which not every store admits until a part is sent.
        workspace.start_uploads([name for name in objects if name not in parts and name not in self._finished])
        self._uploads = workspace.uploads
        spans = {file.name: piece.span for piece in pieces for file in piece.files}
        return PartSink({name: self._uploads[self._staging + name] for name in spans}, spans), written

    def _parts_held(self) -> dict[str, dict[int, str]]:
        """Ask the store how far the interrupted job's uploads came."""
        uploads = self._workspace.uploads
        self._finished = set(itertools.compress(uploads, in_parallel(Upload.is_finished, uploads.values())))
        held = zip(uploads, in_parallel(Upload.parts, uploads.values()), strict=True)
        return {key: parts for key, parts in held if parts}

    def _written(self, parts: Mapping[str, Mapping[int, str]]) -> dict[int, Receipt] | None:
        """The pieces that the store holds as their receipts say. None if a finished file lacks a receipt."""
        receipts, written = self._workspace.receipts(), {}
        for index, piece in enumerate(self._pieces):
            keys, number = [self._staging + file.name for file in piece.files], part_number(piece.offset, piece.span)
            if index in receipts and all(
                key in self._finished or parts.get(key, {}).get(number, "").strip('"') == etag.strip('"')
                for key, etag in zip(keys, receipts[index].tokens, strict=True)
            ):
                written[index] = receipts[index]
            elif self._finished.intersection(keys):
                return None
        return written

    def record(self, index: int, receipt: Receipt) -> None:
        self._workspace.record(index, receipt)

    def complete(self, receipts: Mapping[int, Receipt], patches: Sequence[Patch], manifest: bytes) -> None:
        self._workspace.save()
        self._etags: dict[str, list[str]] = defaultdict(list)
        for index, piece in enumerate(self._pieces):
            for file, etag in zip(piece.files, receipts[index].tokens, strict=True):
                self._etags[self._staging + file.name].append(etag)
        if (key := self._staging + self._manifest) not in self._finished:
            self._etags[key] = [self._uploads[key].put(1, manifest)]
        if self.verify:
            in_parallel(self._finish, [self._staging + name for name in self._names])

    def staged(self) -> Location:
        return S3Location(self.bucket, self._staging + self.name if self.single_file else self._staging.rstrip("/"))

    def amend(self, manifest: bytes) -> None:
        if (key := self._prefix + self._manifest) not in self._finished:
            self._etags[key] = [self._uploads[key].put(1, manifest)]

    def restate(self, manifest: bytes) -> None:
        has_unfinished_job = bool(self._workspace.lease.peek().get("job"))
        self._workspace.acquire()
        try:
            self.bucket.call("put_object", Key=self._prefix + self._manifest, Body=manifest)
        finally:
            self._workspace.release(keep=has_unfinished_job)

    def publish(self) -> None:
        if self.verify:
            for name, stat in self.bucket.list(self._staging, recursive=True).files.items():
                self._copy(name, stat)
        replaced = self._replaced()  # The user may have put something there meanwhile.
        self._workspace.lease.renew(leftovers=list(dict.fromkeys([*replaced, *self._names])))
        try:
            self._replace(replaced)
        except AccessError as error:
            raise StorageError(
                f"{error} With KMS encryption, finishing an upload needs kms:Decrypt. "
                f"{self} is absent for now, but its parts are kept: the same command finishes it."
            ) from None

    def _copy(self, name: str, stat: Stat) -> None:
        key = self._prefix + name
        if name in self._names and key not in self._finished and key not in self._etags:  # An amended manifest is.
            self._etags[key] = self._uploads[key].copy(S3File(self.bucket, self._staging + name, stat))

    def _replace(self, replaced: Sequence[str]) -> None:
        """The entry file is the first to go and the last to come, but for the manifest."""
        entry, *others, manifest = keys = [self._prefix + name for name in self._names]
        old = [self._prefix + name for name in replaced]
        for key in dict.fromkeys([*old[:1], entry, manifest]):
            if key in old and key not in self._finished:
                self.bucket.delete([key])
        self.bucket.delete(set(old).difference(keys))
        in_parallel(self._finish, others)
        self._finish(entry)
        self._finish(manifest)
        self._published = True

    def _finish(self, key: str) -> None:
        if key not in self._finished:
            self._uploads[key].finish(self._etags[key])

    def close(self, keep: bool) -> None:
        if self._published:
            self._workspace.note_published()
        self.bucket.link.giving_up = not self._published
        # Once an old export has begun to go, in this job or an earlier one, the uploads are all that there is.
        keep = keep or bool(self._workspace.lease.notes.get("leftovers"))
        with suppress(WeightcastError):  # The job's own outcome says more, and the next job tidies up.
            self._workspace.release(keep and not self._published)
