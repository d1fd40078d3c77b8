"""Requests to one bucket, with boto3's settings and retries, and errors that are fit to show."""

from __future__ import annotations

import base64
import functools
import hashlib
import os
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ..common.errors import InputError, StorageError, WeightcastError, import_extra

T = TypeVar("T")
R = TypeVar("R")

ATTEMPTS = 6
CONNECTIONS = 64
MISSING = ("NoSuchKey", "404")
DENIED = ("AccessDenied", "403")
_BAD_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_creating = threading.Lock()


class Stat(NamedTuple):
    size: int
    etag: str


class Listing(NamedTuple):
    """Names are relative to the prefix that was listed."""

    files: dict[str, Stat]
    folders: set[str]


def split_url(url: str) -> tuple[Bucket, str]:
    name, _, key = url.partition("://")[2].partition("/")
    if "@" in name or re.search(r"\?.*(signature|credential|token)=", key, re.IGNORECASE):
        raise InputError(
            "An s3:// address takes no credentials. Give s3://BUCKET/KEY, "
            "and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE."
        )
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise InputError("An s3:// address is s3://BUCKET/KEY. Another server is chosen with AWS_ENDPOINT_URL.")
    return Bucket(name), key.strip("/")


def in_parallel(action: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """For many small requests, whose cost is all latency."""
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(action, items))


@dataclass(frozen=True)
class Bucket:
    """Holds a name alone, so that it can go to other machines, which use their own AWS settings."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.name,)

    @functools.cached_property
    def _settings(self) -> int:
        return hash(frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")))

    def url(self, key: str) -> str:
        return f"s3://{self.name}/{key}".rstrip("/")

    def call(self, operation: str, /, tolerate: Collection[str] = (), **arguments: Any) -> Any:
        """The reply, or None if the server answered with an error code in `tolerate`."""
        exceptions = import_extra("botocore.exceptions", "s3")
        if "Body" in arguments:
            digest = hashlib.md5(arguments["Body"], usedforsecurity=False).digest()
            arguments["ContentMD5"] = base64.b64encode(digest).decode()
        try:
            with _creating:
                client = _client(os.getpid(), self._settings)
            return getattr(client, operation)(Bucket=self.name, **arguments)
        except (exceptions.ClientError, exceptions.BotoCoreError) as error:
            code = error.response["Error"].get("Code", "") if isinstance(error, exceptions.ClientError) else ""
            if code and code in tolerate:
                return None
            url = self.url(arguments.get("Key") or arguments.get("Prefix", ""))
            raise _explain(code or type(error).__name__, operation, url) from None

    def pages(self, operation: str, markers: dict[str, str], **arguments: Any) -> Iterator[Any]:
        """`markers` maps each argument that continues a listing to the field of the reply that gives it."""
        while page := self.call(operation, **arguments):
            yield page
            if not page.get("IsTruncated"):
                return
            arguments |= {argument: page[field] for argument, field in markers.items()}

    def list(self, prefix: str, recursive: bool = False) -> Listing:
        found = Listing({}, set())
        depth = {} if recursive else {"Delimiter": "/"}
        markers = {"ContinuationToken": "NextContinuationToken"}
        for page in self.pages("list_objects_v2", markers, Prefix=prefix, **depth):
            found.folders.update(item["Prefix"][len(prefix) : -1] for item in page.get("CommonPrefixes", ()))
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):  # Consoles mark a folder with such an object.
                    found.files[item["Key"][len(prefix) :]] = Stat(item["Size"], item["ETag"])
        return found

    def delete(self, keys: Iterable[str]) -> None:
        """One by one, since not every store has the batch request."""
        in_parallel(lambda key: self.call("delete_object", MISSING, Key=key), keys)


@functools.lru_cache(1)
def _client(process: int, settings: int) -> Any:
    """The arguments only renew the client: after a fork, and when the settings change."""
    session = import_extra("boto3", "s3").Session()
    defaults: dict[str, Any] = {"max_pool_connections": CONNECTIONS, "connect_timeout": 10, "tcp_keepalive": True}
    if "AWS_MAX_ATTEMPTS" not in os.environ:
        defaults["retries"] = {"mode": os.environ.get("AWS_RETRY_MODE", "standard"), "total_max_attempts": ATTEMPTS}
    # A signed Content-MD5 guards each body. Many stores reject the newer checksums, and SHA-256 is far slower.
    defaults |= {"request_checksum_calculation": "when_required", "s3": {"payload_signing_enabled": False}}
    try:
        return session.client("s3", config=import_extra("botocore.config", "s3").Config(**defaults))
    except ValueError:
        raise InputError("An AWS setting is malformed. AWS_ENDPOINT_URL must be like https://HOST:PORT.") from None


def _explain(code: str, operation: str, url: str) -> WeightcastError:
    """Only the code is passed on: the messages of servers and of boto3 quote keys, signatures and endpoints."""
    if code in ("NoCredentialsError", "PartialCredentialsError"):
        return InputError(
            f"There are no AWS credentials for {url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        )
    if code == "ProfileNotFound":
        return InputError(f"The AWS profile chosen for {url} does not exist. Check AWS_PROFILE.")
    if code == "NoSuchBucket":
        return InputError(f"The bucket of {url} does not exist. Check its name and AWS_ENDPOINT_URL, or create it.")
    if code in _BAD_KEYS:
        return InputError(f"The store rejects the credentials for {url} ({code}). Renew them, and run again.")
    if code in DENIED:
        return InputError(f"Access to {url} is denied ({operation}). Check the credentials and the bucket's policy.")
    if code == "NoSuchUpload":
        return StorageError(f"The upload of {url} was ended by another job or by the bucket's rules. Run again.")
    return StorageError(
        f"Cannot {operation.replace('_', ' ')} at {url}: {code}. "
        "Check the network and AWS_ENDPOINT_URL; the same command resumes."
    )
