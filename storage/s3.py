"""Reading from S3 and stores that speak its protocol."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from ..common.errors import InputError, suggestion
from ..tensors.stored import ByteSource
from .location import Location
from .ranged import CHUNK_BYTES, Interrupted, RangedFile
from .s3_client import DENIED, MISSING, Bucket, Listing, Stat, split_url


class S3File(RangedFile):
    def __init__(self, bucket: Bucket, key: str, stat: Stat) -> None:
        self.bucket, self.key, self.etag = bucket, key, stat.etag
        self.name, self.size, self.identity = bucket.url(key), stat.size, f"{stat.size}:{stat.etag}".replace('"', "")

    def fetch(self, start: int, stop: int) -> Iterator[bytes]:
        reply = self.bucket.call(
            "get_object", (*MISSING, "InvalidRange"), Key=self.key, Range=f"bytes={start}-{stop - 1}"
        )
        if reply is None:
            raise self.changed()
        with closing(reply["Body"]):
            if reply["ETag"].strip('"') != self.etag.strip('"'):
                raise self.changed()
            self.check_range(reply.get("ContentRange"), start, stop)
            yield from body_of(reply)


def body_of(reply: Any) -> Iterator[bytes]:
    from botocore.exceptions import BotoCoreError
    from urllib3.exceptions import HTTPError

    try:
        yield from reply["Body"].iter_chunks(CHUNK_BYTES)
    except (BotoCoreError, HTTPError, OSError) as error:
        raise Interrupted(type(error).__name__) from None


class S3Location(Location):
    """Each folder is listed once, so a job sees one version of it, and looking for a file costs no request."""

    def __init__(self, bucket: Bucket, key: str, relative: S3Location | None = None) -> None:
        super().__init__(relative.opened if relative else None)
        self.bucket, self.key = bucket, key
        self._listings: dict[str, Listing] = relative._listings if relative else {}

    def __str__(self) -> str:
        return self.bucket.url(self.key)

    @property
    def name(self) -> str:
        return posixpath.basename(self.key) or self.bucket.name

    @property
    def parent(self) -> Location:
        return S3Location(self.bucket, posixpath.dirname(self.key), self)

    def is_file(self) -> bool:
        return self._stat() is not None

    def is_dir(self) -> bool:
        if around := self._around():
            return self.name in around.folders
        return not self.key or bool(self.names())

    def names(self) -> list[str]:
        if self.key not in self._listings:
            self._listings[self.key] = self.bucket.list(self.key and f"{self.key}/")
        files, folders = self._listings[self.key]
        return sorted({*files, *folders})

    def overlook(self, prefix: str, names: Iterable[str]) -> None:
        """From now on, this location and its relatives take these files of a folder to be absent."""
        for name in names:
            folder, _, file = (prefix + name).rpartition("/")
            S3Location(self.bucket, folder, self).names()
            self._listings[folder].files.pop(file, None)

    def _around(self) -> Listing | None:
        """The parent's listing, if we have it. We may have no right to ask for it."""
        return self._listings.get(posixpath.dirname(self.key)) if self.key else None

    def _stat(self) -> Stat | None:
        if around := self._around():
            return around.files.get(self.name)
        if not self.key or self.names():
            return None
        reply = self.bucket.call("head_object", (*MISSING, *DENIED), Key=self.key)
        return Stat(reply["ContentLength"], reply["ETag"]) if reply else None

    def _child(self, name: str) -> Location:
        self.names()
        return S3Location(self.bucket, posixpath.normpath(posixpath.join(self.key, name)), self)

    def _open(self) -> ByteSource:
        if (stat := self._stat()) is None:
            raise InputError(f"{self} is missing. Upload it again.")
        return S3File(self.bucket, self.key, stat)


def locate_s3(url: str) -> Location:
    location = S3Location(*split_url(url))
    if location.names() or location.is_file():
        return location
    try:
        neighbours = location.parent.names()
    except InputError:
        neighbours = []
    hint = suggestion(location.name, neighbours) if neighbours and location.name not in neighbours else ""
    raise InputError(f"There is nothing at {location}. {hint or 'Check the key.'}")
