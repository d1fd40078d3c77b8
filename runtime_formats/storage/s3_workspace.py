"""A job's unfinished work in a bucket: its lease, its uploads, and the receipts of their parts."""

from __future__ import annotations

import json
import queue
import secrets
import threading
from collections.abc import Sequence

from ...canonical.errors import WeightcastError
from ..pieces import Receipt
from . import s3_lease
from .s3_client import Bucket, in_parallel
from .s3_lease import Lease, read_note
from .s3_upload import Upload, open_uploads


class S3Workspace:
    """Lives under a hidden prefix. A job that takes it over aborts the uploads that it cannot use, so a job that had
    only stalled can publish nothing afterwards."""

    def __init__(self, bucket: Bucket, prefix: str, output: str) -> None:
        self.bucket, self.prefix = bucket, prefix
        self.lease = Lease(bucket, f"{prefix}lease.json", output)
        self._unsaved: queue.SimpleQueue[tuple[int, Receipt]] = queue.SimpleQueue()
        self._saving = threading.Lock()
        self._stop = threading.Event()
        self._heart: threading.Thread | None = None
        self._failure: WeightcastError | None = None

    def acquire(self) -> None:
        self.lease.acquire()
        self._stop.clear()
        self._heart = threading.Thread(target=self._beat, name="weightcast-lease", daemon=True)
        self._heart.start()

    def uploads_of(self, key: str | None) -> dict[str, Upload]:
        """By object key: those of an interrupted job, if it had the same `key`."""
        notes = self.lease.notes
        ids = notes["uploads"] if key is not None and notes.get("key") == key else {}
        return {name: Upload(self.bucket, name, id, notes["job"]) for name, id in ids.items()}

    def start_afresh(self, key: str | None, objects: Sequence[str]) -> dict[str, Upload]:
        self.clear()
        job = secrets.token_hex(16)
        self.lease.renew(key=None, job=job, uploads=dict.fromkeys(objects))  # So that a kill now leaves no orphans.
        uploads = in_parallel(lambda name: Upload.start(self.bucket, name, job), objects)
        self.lease.renew(key=key, uploads={upload.key: upload.id for upload in uploads})
        return {upload.key: upload for upload in uploads}

    def record(self, index: int, receipt: Receipt) -> None:
        if self._failure:
            raise self._failure
        self._unsaved.put((index, receipt))

    def save(self) -> None:
        """Objects cannot be appended to, so each batch of receipts is one of its own."""
        with self._saving:
            if batch := [self._unsaved.get() for _ in range(self._unsaved.qsize())]:
                self.bucket.call("put_object", Key=self._journal + secrets.token_hex(8), Body=json.dumps(batch))

    def receipts(self) -> dict[int, Receipt]:
        names = self.bucket.list(self._journal).files
        batches = in_parallel(lambda name: read_note(self.bucket, self._journal + name), names)
        return {index: Receipt(*receipt) for batch in batches if batch for index, receipt in batch.value or ()}

    def clear(self) -> None:
        """Remove everything but the lease."""
        ids = self.lease.notes.get("uploads", {})
        noted = {Upload(self.bucket, name, id, "") for name, id in ids.items() if id}
        in_parallel(Upload.abort, noted.union(open_uploads(self.bucket, ids)))
        hidden = {self.prefix + name for name in self.bucket.list(self.prefix, recursive=True).files}
        self.bucket.delete(hidden - {self.lease.key})

    def release(self, keep: bool) -> None:
        """Does nothing more once it finds that the workspace has become another job's."""
        if self._heart is None:
            return
        try:
            self.lease.renew()
            self.save() if keep else self.clear()
        finally:
            self._stop.set()
            self._heart.join()
            self._heart = None
        if keep or self.lease.notes.get("leftovers"):
            self.lease.renew(release=True)
        else:
            self.bucket.delete([self.lease.key])

    @property
    def _journal(self) -> str:
        return f"{self.prefix}receipts-{self.lease.notes['job']}/"

    def _beat(self) -> None:
        while not self._stop.wait(s3_lease.BEAT_SECONDS):
            try:
                self.lease.renew()
                self.save()
            except WeightcastError as error:
                self._failure = error
                return
