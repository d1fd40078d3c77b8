"""The calls of the OCI distribution specification, on one repository."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import urljoin, urlsplit

from ...common.errors import InputError, StorageError, damaged
from ..ranged import FEW_ATTEMPTS, Attempts, Interrupted
from . import http
from .authorization import Authorization, with_query
from .credentials import DOCKER_HUB
from .reference import Reference

T = TypeVar("T")
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_READABLE = (
    MANIFEST,
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_MOST_REDIRECTS = 5


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Repository:
    def __init__(self, reference: Reference, pushes: bool = False) -> None:
        self.reference, self.name = reference, reference.name
        self._host = reference.host
        if reference.host in DOCKER_HUB:
            self._host = DOCKER_HUB[-1]
            self.name = self.name if "/" in self.name else f"library/{self.name}"
        self.scheme = "http" if reference.allows_http(f"//{self._host}") else "https"
        self._authorization = Authorization(reference, [f"repository:{self.name}:{'pull,push' if pushes else 'pull'}"])
        self._has_answered = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine signs in by itself."""
        return Repository, (self.reference,)

    def __str__(self) -> str:
        return f"{self.reference.host}/{self.reference.name}"

    @contextmanager
    def call(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str] | None = None,
        body: bytes | Iterable[bytes] | None = None,
        also: Collection[int] = (),
    ) -> Iterator[http.Reply]:
        """A reply that is a success, or has a status of `also`. Raises Interrupted if another attempt may do better.

        `path` lies below the repository, or is a URL that the registry gave. Only the registry itself gets our token.
        """
        url = urljoin(f"{self.scheme}://{self._host}/v2/{self.name}/", path)
        can_repeat, is_first = body is None or isinstance(body, bytes), True
        for _ in range(_MOST_REDIRECTS):
            if not url.startswith("https://") and not self.reference.allows_http(url):
                raise InputError(f"{self} sends us on to plain HTTP. If you trust the network, write oci+http://.")
            is_own = urlsplit(url)[:2] == (self.scheme, self._host)
            signed = {**(headers or {}), **(self._authorization.headers() if is_own else {})}
            with http.request(method, url, signed, body) as reply:
                had_answered, self._has_answered = self._has_answered, True
                if reply.status == 401 and is_own and is_first:
                    self._authorization.challenged(reply.headers.get("WWW-Authenticate", ""))
                    is_first = False
                elif reply.status == 400 and not had_answered and self.scheme == "http":  # It speaks TLS after all.
                    self.scheme, url = "https", url.replace("http", "https", 1)
                elif reply.status in (301, 302, 303, 307, 308) and "Location" in reply.headers:
                    url = urljoin(url, reply.headers["Location"])
                elif reply.status < 300 or reply.status in also:
                    yield reply
                    return
                else:
                    raise self._failure(reply, is_own)
            if not can_repeat:
                raise Interrupted(f"HTTP {reply.status}")
        raise StorageError(f"{self} redirects without end. Check its configuration.")

    def _failure(self, reply: http.Reply, is_own: bool) -> Exception:
        if reply.status >= 500 or reply.status in (408, 429) or not is_own:  # A signed URL may have expired.
            wait = reply.headers.get("Retry-After", "")
            return Interrupted(f"HTTP {reply.status}", int(wait) if wait.isdecimal() else 0)
        if reply.status in (401, 403):
            return self._authorization.denied(reply.status)
        errors = reply.json().get("errors")
        first = errors[0] if isinstance(errors, list) and errors and isinstance(errors[0], dict) else {}
        if first.get("code") == "BLOB_UPLOAD_UNKNOWN":
            return Interrupted("the registry lost the upload")
        said = " ".join(f"{first.get('code', '')} {first.get('message', '')}".split())[:200]
        advice = {
            404: "Check the name. Some registries need the repository to be created first.",
            413: "The registry or its proxy limits a layer's size: lower --max-shard-size.",
        }.get(reply.status, "Check the registry's rules for this repository.")
        return InputError(f"{self} answers HTTP {reply.status} ({said or 'no reason given'}). {advice}")

    def retrying(self, action: Callable[[], T]) -> T:
        """A registry that has never answered is probably misspelt, so that gets few attempts."""
        attempts = Attempts()
        while True:
            try:
                return action()
            except Interrupted as error:
                if not attempts.retry(error.wait, None if self._has_answered else FEW_ATTEMPTS):
                    raise StorageError(
                        f"Cannot reach {self} after {attempts.failures} attempts: {error}. "
                        "Check the address and the network, and run the same command again."
                    ) from None

    def _fetch(self, path: str, headers: Mapping[str, str], limit: int) -> bytes | None:
        def fetch() -> bytes | None:
            with self.call("GET", path, headers, also=[404]) as reply:
                return None if reply.status == 404 else reply.read(limit)

        return self.retrying(fetch)

    def _send(self, method: str, path: str, headers: Mapping[str, str], body: bytes | None, *also: int) -> http.Reply:
        """For a reply whose body does not matter."""

        def send() -> http.Reply:
            with self.call(method, path, headers, body, also) as reply:
                return reply

        return self.retrying(send)

    def manifest(self, tag_or_digest: str) -> tuple[dict[str, Any], str] | None:
        """An image's manifest or an index, and its digest."""
        data = self._fetch(f"manifests/{tag_or_digest}", {"Accept": ", ".join(_READABLE)}, http.MOST_JSON_BYTES)
        if data is None:
            return None
        if ":" in tag_or_digest:
            self._check(data, tag_or_digest)
        return parsed(data, f"The manifest of {self}"), digest_of(data)

    def blob(self, digest: str, size: int) -> bytes:
        """All of a small blob."""
        data = self._fetch(f"blobs/{digest}", {}, size)
        if data is None:
            raise InputError(f"{self} lacks the blob {digest}, which its image names. Push the image again.")
        self._check(data, digest)
        return data

    def _check(self, data: bytes, digest: str) -> None:
        if digest_of(data) != digest:
            raise damaged(f"{self}@{digest}", "its bytes have another digest")

    def has_blob(self, digest: str) -> bool:
        return self._send("HEAD", f"blobs/{digest}", {}, None, 404).status != 404

    def mount(self, digest: str, source: Repository) -> bool:
        """Whether the registry took the blob from another of its repositories."""
        if source._host != self._host:
            return False
        self._authorization.add_scope(f"repository:{source.name}:pull")
        path = with_query("blobs/uploads/", mount=digest, **{"from": source.name})
        return self._send("POST", path, {}, b"", 400, 403, 404).status == 201

    def upload(self, digest: str, size: int, body: bytes | Iterable[bytes]) -> None:
        """One attempt, in one request: the only form that every registry takes. The registry checks the digest."""
        with self.call("POST", "blobs/uploads/", body=b"") as reply:
            location = reply.headers.get("Location")
        if not location:
            raise InputError(f"{self} does not say where to upload to. Check that it is a container registry.")
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
        with self.call("PUT", with_query(urljoin("blobs/uploads/", location), digest=digest), headers, body):
            pass

    def put_blob(self, data: bytes) -> None:
        if not self.has_blob(digest := digest_of(data)):
            self.retrying(lambda: self.upload(digest, len(data), data))

    def put_manifest(self, tag_or_digest: str, data: bytes) -> None:
        self._send("PUT", f"manifests/{tag_or_digest}", {"Content-Type": MANIFEST}, data)


def parsed(data: bytes, what: str) -> dict[str, Any]:
    try:
        found = json.loads(data)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise InputError(f"{what} is no JSON object. Check that the address is that of a container registry.")
    return found
