"""Requests to one bucket, with boto3's settings, patient retries, and errors that are fit to show."""

from __future__ import annotations

import base64
import functools
import hashlib
import os
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ..common.errors import AccessError, InputError, StorageError, WeightcastError, import_extra
from .ranged import FEW_ATTEMPTS, Attempts
from .stopping import worker_pool

T = TypeVar("T")
R = TypeVar("R")

CONNECTIONS = 64
MISSING = ("NoSuchKey", "404")
DENIED = ("AccessDenied", "403")
UNSUPPORTED = ("NotImplemented", "501", "InvalidRequest", "InvalidArgument", "MethodNotAllowed")
"""How stores say that they lack a request or a header."""
_BAD_KEYS = (
    *("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "TokenRefreshRequired"),
    *("ExpiredTokenException", "InvalidClientTokenId", "InvalidIdentityToken"),  # From assuming a role.
)
_STILL_EXPIRED = "ExpiredCredentials"
_NO_LOGIN = (
    *("TokenRetrievalError", "SSOTokenLoadError", "UnauthorizedSSOTokenError", "InvalidGrantException"),
    *("LoginRefreshRequired", "LoginTokenLoadError", "CredentialRetrievalError", _STILL_EXPIRED),
)
"""The profile gets its keys from a login or a program, which has given none that are valid."""
_BAD_SETTINGS = ("ConfigParseError", "InvalidConfigError", "InfiniteLoopConfigError", "UnknownCredentialError")
_TRANSIENT = (
    "SlowDown",
    "RequestTimeout",
    "InternalError",
    "BadDigest",
    "OperationAborted",
    "ConditionalRequestConflict",
)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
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
    with worker_pool(8) as pool:
        return list(pool.map(action, items))


@dataclass
class Link:
    """What this process knows of its way to a bucket."""

    takes_md5: bool
    """S3 Express does not. Bodies are then guarded by a signed SHA-256, which is slower."""
    has_answered: bool = False
    giving_up: bool = False
    """A job that has failed only tidies up, which is not worth another minute."""


class _Failure(NamedTuple):
    code: str
    is_transient: bool


@dataclass(frozen=True)
class Bucket:
    """Holds a name alone, so that it can go to other machines, which use their own AWS settings."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.name,)

    @functools.cached_property
    def _settings(self) -> int:
        return hash(frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")))

    @functools.cached_property
    def link(self) -> Link:
        return Link(takes_md5=not self.name.endswith("--x-s3"))

    def url(self, key: str) -> str:
        return f"s3://{self.name}/{key}".rstrip("/")

    def call(self, operation: str, /, tolerate: Collection[str] = (), **arguments: Any) -> Any:
        """The reply, or None if the server answered with an error code in `tolerate`."""
        attempts, link = Attempts(), self.link
        while True:
            reply = self._send(operation, arguments, link.takes_md5)
            if isinstance(reply, _Failure) and reply.code in UNSUPPORTED and "Body" in arguments and link.takes_md5:
                reply = self._send(operation, arguments, md5=False)
                link.takes_md5 &= isinstance(reply, _Failure)
            if not isinstance(reply, _Failure):
                return reply
            if reply.code in tolerate:
                return None
            if not (reply.is_transient and attempts.retry(most=self._most_attempts(reply))):
                raise _explain(reply.code, operation, self.url(arguments.get("Key") or arguments.get("Prefix", "")))

    def _most_attempts(self, failure: _Failure) -> int | None:
        if (chosen := os.environ.get("AWS_MAX_ATTEMPTS", "")).isdecimal():
            return int(chosen)
        wrong_address = failure.code.startswith(("EndpointConnection", "ConnectTimeout")) and not self.link.has_answered
        return FEW_ATTEMPTS if wrong_address or self.link.giving_up else None

    def _send(self, operation: str, arguments: dict[str, Any], md5: bool) -> Any:
        """One attempt: the reply, or a `_Failure`."""
        exceptions = import_extra("botocore.exceptions", "s3")
        if md5 and "Body" in arguments:
            digest = hashlib.md5(arguments["Body"], usedforsecurity=False).digest()
            arguments = {**arguments, "ContentMD5": base64.b64encode(digest).decode()}
        try:
            with _creating:
                client = _client(os.getpid(), self._settings, signs_bodies=not md5)
            reply = getattr(client, operation)(Bucket=self.name, **arguments)
        except exceptions.ClientError as error:
            code = error.response["Error"].get("Code") or type(error).__name__
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            reply = _Failure(code, code in _TRANSIENT or status in _TRANSIENT_STATUSES)
        except exceptions.BotoCoreError as error:
            network = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
            return _Failure(type(error).__name__, isinstance(error, network))
        except RuntimeError as error:
            if "still expired" not in str(error):  # botocore has no class for this.
                raise
            return _Failure(_STILL_EXPIRED, False)
        self.link.has_answered = True
        return reply

    def pages(self, operation: str, markers: dict[str, str], **arguments: Any) -> Iterator[Any]:
        """`markers` maps each argument that continues a listing to the field of the reply that gives it."""
        while page := self.call(operation, **arguments):
            yield page
            if not page.get("IsTruncated"):
                return
            arguments |= {argument: page[field] for argument, field in markers.items() if field in page}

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

    def erase(self, key: str) -> bool:
        """Delete an object so that a versioned bucket keeps no copy to bill. False if it had to keep one."""
        found = self.call("head_object", MISSING, Key=key)
        versioned = is_versioned(found)
        if versioned and self.call("delete_object", (*DENIED, *UNSUPPORTED), Key=key, VersionId=found["VersionId"]):
            return True
        self.call("delete_object", MISSING, Key=key)
        return not versioned

    def erase_history(self, prefix: str) -> None:
        """Delete the versions below a prefix that are no longer current, if this user may."""
        markers = {"KeyMarker": "NextKeyMarker", "VersionIdMarker": "NextVersionIdMarker"}
        pages = list(self.pages("list_object_versions", markers, tolerate=(*DENIED, *UNSUPPORTED), Prefix=prefix))
        old = [item for page in pages for item in page.get("Versions", ()) if not item["IsLatest"]]
        delete = functools.partial(self.call, "delete_object", (*MISSING, *DENIED, "NoSuchVersion"))
        for items in (old, [item for page in pages for item in page.get("DeleteMarkers", ())]):
            in_parallel(lambda item: delete(Key=item["Key"], VersionId=item["VersionId"]), items)


def is_versioned(reply: Any) -> bool:
    return bool(reply) and reply.get("VersionId", "null") != "null"


@functools.lru_cache(2)
def _client(process: int, settings: int, signs_bodies: bool) -> Any:
    """The first two arguments only renew the client: after a fork, and when the settings change."""
    session = import_extra("boto3", "s3").Session()
    defaults: dict[str, Any] = {"max_pool_connections": CONNECTIONS, "connect_timeout": 10, "tcp_keepalive": True}
    # `call` retries: botocore's waits differ by release, and a job that is told to stop cannot cut them short.
    defaults["retries"] = {"mode": os.environ.get("AWS_RETRY_MODE", "standard"), "total_max_attempts": 1}
    # A signed Content-MD5 guards each body. Many stores reject the newer checksums.
    defaults |= {"request_checksum_calculation": "when_required", "s3": {"payload_signing_enabled": signs_bodies}}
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
    if code in _NO_LOGIN:
        return AccessError(
            f"The AWS login for {url} has expired or failed ({code}). Sign in again, as with `aws sso login`, "
            "or check the profile's credential_process. The same command then resumes."
        )
    if code in _BAD_SETTINGS:
        return InputError(f"The AWS settings for {url} are malformed ({code}). Check the profile in ~/.aws/config.")
    if code == "NoSuchBucket":
        return InputError(f"The bucket of {url} does not exist. Check its name and AWS_ENDPOINT_URL, or create it.")
    if code in _BAD_KEYS:
        return AccessError(f"The store rejects the credentials for {url} ({code}). Renew them, and run again.")
    if code in DENIED:
        return AccessError(f"Access to {url} is denied ({operation}). Check the credentials and the bucket's policy.")
    if code == "NoSuchUpload":
        return StorageError(f"The upload of {url} was ended by another job or by the bucket's rules. Run again.")
    return StorageError(
        f"Cannot {operation.replace('_', ' ')} at {url}: {code}. "
        "Check the network and AWS_ENDPOINT_URL; the same command resumes."
    )
