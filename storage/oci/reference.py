"""The address of an image, or of a file in one: oci://HOST/NAME:TAG/FILE."""

from __future__ import annotations

import ipaddress
import re
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from ...common.errors import InputError

DIGEST = r"sha256:[0-9a-f]{64}"
_WORD = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_ADDRESS = re.compile(
    rf"(?P<scheme>(?i:oci|oci\+http))://(?P<host>(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::\d{{1,5}})?)/(?P<name>{_WORD}(?:/{_WORD})*)"
    rf"(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>{DIGEST}))?(?:/(?P<path>[^?#]*))?",
    re.ASCII,
)


class Reference(NamedTuple):
    scheme: str
    host: str
    name: str
    tag: str | None
    digest: str | None

    def __str__(self) -> str:
        return f"{self.scheme}://{self.for_tools}"

    @property
    def for_tools(self) -> str:
        """As Docker and Kubernetes write it."""
        tag = f":{self.tag}" if self.tag else ""
        digest = f"@{self.digest}" if self.digest else ""
        return f"{self.host}/{self.name}{tag}{digest}"

    def pinned(self, digest: str) -> Reference:
        return self._replace(tag=None, digest=digest)

    def allows_http(self, url: str) -> bool:
        """Whether a request about this image may go to `url` unencrypted."""
        return self.scheme == "oci+http" or (_is_loopback(f"//{self.host}") and _is_loopback(url))


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def parse_reference(address: str) -> tuple[Reference, str]:
    """The image, and the path within it. A refusal does not quote the address, in which a password may stand."""
    if "@" in address.partition("://")[2].partition("/")[0]:
        raise InputError("An oci:// address takes no user or password. Sign in with `docker login` or `podman login`.")
    match = _ADDRESS.fullmatch(address.rstrip("/"))
    if not match:
        raise InputError(
            "That is no image's address. Write oci://HOST/NAME:TAG or oci://HOST/NAME@sha256:DIGEST, with the name in "
            "lower case, and a tag of letters, digits, '_', '.' and '-'."
        )
    reference = Reference(match["scheme"].lower(), match["host"].lower(), match["name"], match["tag"], match["digest"])
    return reference, match["path"] or ""
