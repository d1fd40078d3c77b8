"""Single HTTP requests, by the library that huggingface_hub brings: requests before its 1.0, and httpx since."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from huggingface_hub import utils

from ...common.errors import InputError, StorageError
from ..hub_requests import NETWORK_ERRORS
from ..ranged import CHUNK_BYTES, Interrupted

_SECONDS = 300
"""A registry may take minutes to store a large layer before it answers."""
MOST_JSON_BYTES = 4 << 20


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    chunks: Iterator[bytes]

    def read(self, limit: int = MOST_JSON_BYTES) -> bytes:
        data = bytearray()
        for chunk in self.chunks:
            data += chunk
            if len(data) > limit:
                raise InputError(
                    f"The registry sent more than the {limit:,} bytes that were expected. Check the image."
                )
        return bytes(data)

    def json(self) -> dict[str, Any]:
        """Empty unless the body is a JSON object."""
        try:
            found = json.loads(self.read())
        except ValueError:
            return {}
        return found if isinstance(found, dict) else {}


@functools.cache
def _session() -> Any:
    """Not the hub's own session, which obeys HF_HUB_OFFLINE and logs URLs."""
    return type(utils.get_session())()


def _unchanged(request: Any) -> Any:
    """As `auth`, this keeps either library from sending a password out of ~/.netrc."""
    return request


@contextmanager
def request(
    method: str, url: str, headers: Mapping[str, str], body: bytes | Iterable[bytes] | None = None
) -> Iterator[Reply]:
    """No redirect is followed. A failure is `Interrupted`, without the library's message, which quotes the URL."""
    session = _session()
    shared = {"headers": {"Accept-Encoding": "identity", **headers}, "timeout": _SECONDS, "auth": _unchanged}
    try:
        if callable(session.stream):
            with session.stream(method, url, content=body, follow_redirects=False, **shared) as reply:
                yield Reply(reply.status_code, reply.headers, reply.iter_bytes())
        else:
            with session.request(method, url, data=body, allow_redirects=False, stream=True, **shared) as reply:
                yield Reply(reply.status_code, reply.headers, reply.iter_content(CHUNK_BYTES))
    except NETWORK_ERRORS as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise StorageError(
                "The registry's certificate is not trusted. Name its authority in SSL_CERT_FILE."
            ) from None
        if "WRONG_VERSION_NUMBER" in str(error) or "RECORD_LAYER_FAILURE" in str(error):
            raise InputError(
                "The registry does not speak HTTPS. If you trust the network, write oci+http://."
            ) from None
        raise Interrupted(type(error).__name__) from None
