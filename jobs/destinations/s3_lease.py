"""One job at a time on an output, and that job's notes for the next.

A store has no lock that ends with its process. So the holder rewrites one small object every few seconds, and a lease
that is no longer rewritten may be taken over.
"""

from __future__ import annotations

import json
import secrets
import threading
import time
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from ...common.errors import StorageError
from ...storage.ranged import FEW_ATTEMPTS, Attempts, Interrupted
from ...storage.s3 import body_of
from ...storage.s3_client import MISSING, Bucket, is_versioned

BEAT_SECONDS = 3.0
LAPSE_SECONDS = 15.0
_LOST_RACE = ("PreconditionFailed", *MISSING)


class TakenOverError(StorageError):
    """The lease has become another job's."""


class Note(NamedTuple):
    value: Any
    etag: str
    age: float
    """The least that it can be, by the store's clock, which counts whole seconds."""


def read_note(bucket: Bucket, key: str) -> Note | None:
    """A small JSON object, whichever version stands there now."""
    attempts = Attempts()
    while True:
        if not (reply := bucket.call("get_object", MISSING, Key=key)):
            return None
        try:
            value = json.loads(b"".join(body_of(reply)))
        except Interrupted:
            if attempts.retry():
                continue
            raise StorageError(f"Cannot read {bucket.url(key)}: every reply was cut short. Run again.") from None
        except ValueError:
            value = None
        now = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
        age = (parsedate_to_datetime(now) - reply["LastModified"]).total_seconds() - 1 if now else 0
        return Note(value, reply["ETag"], age)


class Lease:
    def __init__(self, bucket: Bucket, key: str, output: str) -> None:
        self.bucket, self.key, self.output = bucket, key, output
        self.notes: dict[str, Any] = {}
        self._holder = secrets.token_hex(8)
        self.versioned = False
        """Whether the bucket keeps what is overwritten or deleted. Known once the lease is held."""
        self._conditional = True
        self._writing = threading.Lock()

    def peek(self) -> dict[str, Any]:
        """The notes of the last holder, if its job is unfinished."""
        return dict(_field(read_note(self.bucket, self.key), "notes") or {})

    def acquire(self) -> None:
        """Wait to see whether the holder, if any, is alive; refuse if it is."""
        seen = read_note(self.bucket, self.key)
        if seen and _field(seen, "holder"):
            deadline = time.monotonic() + LAPSE_SECONDS - max(seen.age, 0)
            while time.monotonic() < deadline:
                time.sleep(BEAT_SECONDS / 6)
                latest = read_note(self.bucket, self.key)
                if not latest or latest.etag != seen.etag:
                    raise self._busy()
        self.notes = dict(_field(seen, "notes") or {})
        if not self._write(seen, self._holder):
            raise self._busy()

    def renew(self, release: bool = False, **notes: Any) -> None:
        """Raises StorageError if another job has taken over."""
        with self._writing:
            self.notes |= notes
            seen = read_note(self.bucket, self.key)
            if _field(seen, "holder") != self._holder or not self._write(seen, None if release else self._holder):
                raise TakenOverError(f"Another job took over {self.output} while this one stalled. Let that finish.")

    def _write(self, over: Note | None, holder: str | None) -> bool:
        value = {"holder": holder, "beat": secrets.token_hex(8), "notes": self.notes}
        request: dict[str, Any] = {"Key": self.key, "Body": json.dumps(value).encode()}
        condition, attempts = {"IfMatch": over.etag} if over else {"IfNoneMatch": "*"}, Attempts()
        while self._conditional:
            if reply := self.bucket.call("put_object", (*_LOST_RACE, "NotImplemented"), **request, **condition):
                break
            latest = read_note(self.bucket, self.key)
            if (latest and latest.etag) != (over and over.etag):
                return bool(latest and latest.value == value)  # Ours, if only the first attempt's reply was lost.
            # The condition held. A store that refuses it again and again has no conditional writes.
            self._conditional = attempts.retry(most=FEW_ATTEMPTS)
        else:
            reply = self.bucket.call("put_object", **request)
        self.versioned = is_versioned(reply)
        return True

    def _busy(self) -> StorageError:
        return StorageError(f"Another job is writing {self.output}. Wait for it to end, or choose another output.")


def _field(note: Note | None, name: str) -> Any:
    return note.value.get(name) if note and isinstance(note.value, dict) else None
