"""Multipart uploads. One shows nothing until it is finished, and nobody can finish one that was aborted."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...common.arithmetic import ceil_div
from ...common.errors import StorageError
from ...storage.s3 import S3File
from ...storage.s3_client import DENIED, MISSING, UNSUPPORTED, Bucket, in_parallel

LEAST_PART = 5 << 20
MOST_PARTS = 10_000
COPY_PART = 256 << 20
"""A copy must answer within the client's read timeout."""
_GONE = ("NoSuchUpload", "404")
_TAG = "weightcast-job"


def least_part(size: int) -> int:
    """Even S3's largest object, of 5 TiB, then has parts far below the limit of 5 GiB."""
    return max(LEAST_PART, ceil_div(size, MOST_PARTS))


def part_number(offset: int, span: int) -> int:
    return offset // span + 1


@dataclass(frozen=True)
class Upload:
    bucket: Bucket
    key: str
    id: str
    job: str
    """Tags the finished object, which is how a job knows its own after a lost reply or a kill."""

    @classmethod
    def start(cls, bucket: Bucket, key: str, job: str) -> Upload:
        return cls(bucket, key, bucket.call("create_multipart_upload", Key=key, Metadata={_TAG: job})["UploadId"], job)

    def put(self, number: int, data: bytes) -> str:
        return str(self._call("upload_part", PartNumber=number, Body=data)["ETag"])

    def copy(self, source: S3File) -> list[str]:
        """Fill the upload from another object: within the store, or through this machine if the store cannot."""
        size = source.size
        step = max(COPY_PART, least_part(size))

        def copy_part(start: int, tolerate: Collection[str] = ()) -> str | None:
            request: dict[str, Any] = {"CopySource": {"Bucket": self.bucket.name, "Key": source.key}}
            if size > step:
                request["CopySourceRange"] = f"bytes={start}-{min(start + step, size) - 1}"
            reply = self._call("upload_part_copy", tolerate=tolerate, PartNumber=part_number(start, step), **request)
            return reply.get("CopyPartResult", {}).get("ETag") if reply else None

        if size and (first := copy_part(0, (*UNSUPPORTED, *DENIED))):
            return [first, *map(str, in_parallel(copy_part, range(step, size, step)))]
        span = least_part(size)
        return in_parallel(lambda at: self.put(part_number(at, span), source.read(at, span)), range(0, size or 1, span))

    def parts(self) -> dict[int, str]:
        """The ETag of each part that the store holds. None are held once the upload is over."""
        markers = {"PartNumberMarker": "NextPartNumberMarker"}
        pages = self.bucket.pages("list_parts", markers, tolerate=_GONE, Key=self.key, UploadId=self.id)
        return {part["PartNumber"]: part["ETag"] for page in pages for part in page.get("Parts", ())}

    def is_finished(self) -> bool:
        reply = self.bucket.call("head_object", MISSING, Key=self.key)
        return bool(reply) and {name.lower(): value for name, value in reply["Metadata"].items()}.get(_TAG) == self.job

    def finish(self, etags: Sequence[str]) -> None:
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]
        try:
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except StorageError:
            if not self.is_finished():  # It is, if only the first attempt's reply was lost.
                raise

    def abort(self) -> None:
        self._call("abort_multipart_upload", tolerate=_GONE)

    def _call(self, operation: str, **arguments: Any) -> Any:
        return self.bucket.call(operation, Key=self.key, UploadId=self.id, **arguments)


def open_uploads(bucket: Bucket, keys: Collection[str]) -> list[Upload]:
    """Also those whose ids were never noted, after a kill or a lost reply."""
    if not keys:
        return []
    markers = {"KeyMarker": "NextKeyMarker", "UploadIdMarker": "NextUploadIdMarker"}
    prefix = os.path.commonprefix(list(keys))  # noqa: RUF071  (prefixes of keys are text, not paths)
    prefix = prefix[: prefix.rfind("/") + 1]  # S3 Express lists whole folders only.
    pages = bucket.pages("list_multipart_uploads", markers, tolerate=(*DENIED, *UNSUPPORTED, *_GONE), Prefix=prefix)
    found = (item for page in pages for item in page.get("Uploads", ()) if item["Key"] in keys)
    return [Upload(bucket, item["Key"], item["UploadId"], "") for item in found]


@dataclass(frozen=True)
class PartSink:
    uploads: Mapping[str, Upload]
    spans: Mapping[str, int]

    def write(self, name: str, offset: int, data: memoryview) -> str:
        return self.uploads[name].put(part_number(offset, self.spans[name]), bytes(data))
