"""A job's unfinished work in a bucket: its lease, its uploads, and the receipts of their parts."""

from __future__ import annotations

import json
import secrets
import threading
from collections.abc import Iterable, Sequence

from ...common.errors import InputError, WeightcastError
from ...storage.s3_client import Bucket, in_parallel
from ..pieces import Receipt
from . import s3_lease
from .s3_lease import Lease, TakenOverError, read_note
from .s3_upload import Upload, open_uploads


class S3Workspace:
    """Lives under a hidden prefix. A job that takes it over aborts the uploads that it cannot use, so a job that had
    only stalled can publish nothing afterwards."""

    def __init__(self, bucket: Bucket, prefix: str, output: str) -> None:
        self.bucket, self.prefix = bucket, prefix
        self.lease = Lease(bucket, f"{prefix}lease.json", output)
        self._unsaved: list[list[object]] = []
        self._saving = threading.Lock()
        self._stop = threading.Event()
        self._heart: threading.Thread | None = None
        self._failure: WeightcastError | None = None

    def acquire(self) -> None:
        self.lease.acquire()
        self._stop.clear()
        self._heart = threading.Thread(target=self._beat, name="weightcast-lease", daemon=True)
        self._heart.start()

    @property
    def uploads(self) -> dict[str, Upload]:
        """By object key."""
        notes = self.lease.notes
        return {key: Upload(self.bucket, key, id, notes["job"]) for key, id in notes.get("uploads", {}).items() if id}

    def holds(self, key: str | None) -> bool:
        """Whether the work here is that of an interrupted job with the same `key`."""
        return key is not None and self.lease.notes.get("key") == key

    def start_afresh(self, key: str | None, objects: Sequence[str]) -> None:
        """The objects are noted before their uploads start, so that a kill leaves none that cannot be found."""
        self.clear()
        self.lease.renew(key=key, job=secrets.token_hex(16), uploads=dict.fromkeys(objects))

    def start_uploads(self, objects: Sequence[str]) -> None:
        """In place of any that these objects had."""
        in_parallel(Upload.abort, [upload for key, upload in self.uploads.items() if key in objects])
        started = in_parallel(lambda key: Upload.start(self.bucket, key, self.lease.notes["job"]), objects)
        self.lease.renew(uploads=self.lease.notes["uploads"] | {upload.key: upload.id for upload in started})

    def record(self, index: int, receipt: Receipt) -> None:
        if self._failure:
            raise self._failure
        self._unsaved.append([index, [receipt.checksums, receipt.tokens]])

    def save(self) -> None:
        """Renew the lease, and store the new receipts. Objects cannot grow, so each batch is one of its own."""
        self.lease.renew()
        with self._saving:
            if batch := self._unsaved[:]:
                key = self._journal + secrets.token_hex(8)
                self.bucket.call("put_object", Key=key, Body=json.dumps(batch).encode())
                del self._unsaved[: len(batch)]

    def require_erasable(self) -> None:
        """Find out before uploading whether hidden copies could be removed again."""
        if self.lease.versioned:
            self.bucket.call("put_object", Key=f"{self.prefix}probe", Body=b"")
            if not self.bucket.erase(f"{self.prefix}probe"):
                raise InputError(
                    f"--verify stages a hidden copy of {self.lease.output}, which this versioned bucket would keep "
                    "and bill. Allow s3:DeleteObjectVersion, or export without it and run `weightcast verify` after."
                )

    def receipts(self) -> dict[int, Receipt]:
        names = self.bucket.list(self._journal).files
        batches = in_parallel(lambda name: read_note(self.bucket, self._journal + name), names)
        entries = (entry for batch in batches if batch for entry in batch.value or ())
        return {index: Receipt(checksums, tokens) for index, (checksums, tokens) in entries}

    def clear(self) -> None:
        """Remove everything but the lease."""
        found = open_uploads(self.bucket, self.lease.notes.get("uploads", ()))
        in_parallel(Upload.abort, {upload.id: upload for upload in (*found, *self.uploads.values())}.values())
        hidden = {self.prefix + name for name in self.bucket.list(self.prefix, recursive=True).files}
        self._remove(hidden - {self.lease.key})

    def note_published(self) -> None:
        """No file is left over, and none of the noted uploads needs aborting."""
        self.lease.notes |= {"leftovers": [], "uploads": dict.fromkeys(self.lease.notes["uploads"])}

    def release(self, keep: bool) -> None:
        """Does nothing more once it finds that the workspace has become another job's."""
        if self._heart is None:
            return
        try:
            self.save()
            if not keep:
                self.clear()
        finally:
            self._stop.set()
            self._heart.join()
            self._heart = None
        if keep or self.lease.notes.get("leftovers"):
            self.lease.renew(release=True)
        else:
            if self.lease.versioned:
                self.bucket.erase_history(self.prefix)
            self.bucket.delete([self.lease.key])

    def _remove(self, keys: Iterable[str]) -> None:
        if self.lease.versioned:
            in_parallel(self.bucket.erase, keys)
        else:
            self.bucket.delete(keys)

    @property
    def _journal(self) -> str:
        return f"{self.prefix}receipts-{self.lease.notes['job']}/"

    def _beat(self) -> None:
        while not self._stop.wait(s3_lease.BEAT_SECONDS):
            try:
                self.save()
            except TakenOverError as error:
                self._failure = error
                return
            except WeightcastError:
                continue  # The next beat may get through. If the store is gone for good, the uploads say so.
