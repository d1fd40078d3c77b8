"""Answering a registry's challenge: with a password, or with a token that is renewed before it expires."""

from __future__ import annotations

import re
import threading
import time
from urllib.parse import urlencode

from ...common.errors import AccessError
from ..ranged import Interrupted
from . import http
from .credentials import Credentials, credentials_for
from .reference import Reference

_USUAL_SECONDS = 60


class Authorization:
    def __init__(self, reference: Reference, scopes: list[str]) -> None:
        self._reference, self.scopes = reference, scopes
        self._challenge = self._header = ""
        self._renew_at = 0.0
        self._has_credentials = False
        self._lock = threading.Lock()

    def challenged(self, challenge: str) -> None:
        """Take a 401's WWW-Authenticate. The next header is a new one."""
        with self._lock:
            self._challenge, self._renew_at = challenge, 0.0

    def add_scope(self, scope: str) -> None:
        with self._lock:
            self.scopes, self._renew_at = [*dict.fromkeys([*self.scopes, scope])], 0.0

    def headers(self) -> dict[str, str]:
        with self._lock:
            if self._challenge and time.monotonic() >= self._renew_at:
                self._header, seconds = self._answer()
                self._renew_at = time.monotonic() + seconds / 2
            return {"Authorization": self._header} if self._header else {}

    def denied(self, status: int) -> AccessError:
        host, name = self._reference.host, self._reference.name
        advice = "Check the name, and that your account may use it, or sign" if self._has_credentials else "Sign"
        return AccessError(
            f"{host} refuses access to {name} (HTTP {status}). {advice} in with `docker login {host}` or Podman."
        )

    def _answer(self) -> tuple[str, float]:
        """The header, and the seconds for which it holds."""
        credentials = credentials_for(self._reference.host, self._reference.name)
        self._has_credentials = credentials is not None
        if not self._challenge.lower().startswith("bearer"):
            return credentials.basic if credentials else "", float("inf")
        parameters = {key.lower(): value for key, value in re.findall(r'(\w+)="([^"]*)"', self._challenge)}
        realm = parameters.get("realm", "")
        if not (realm.startswith("https://") or (realm.startswith("http://") and self._reference.allows_http(realm))):
            raise AccessError(
                f"{self._reference.host} wants a sign-in that is not over HTTPS. If you trust the network, write oci+http://."
            )
        answer = self._ask(realm, parameters.get("service", ""), credentials)
        token, seconds = answer.get("token") or answer.get("access_token"), answer.get("expires_in")
        if not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token):
            raise Interrupted("the sign-in gave no token")
        return f"Bearer {token}", seconds if isinstance(seconds, int | float) else _USUAL_SECONDS

    def _ask(self, realm: str, service: str, credentials: Credentials | None) -> dict[str, object]:
        if credentials and credentials.is_identity_token:
            form = {"grant_type": "refresh_token", "refresh_token": credentials.secret, "client_id": "weightcast"}
            body = urlencode({**form, "service": service, "scope": " ".join(self.scopes)}).encode()
            asking = http.request("POST", realm, {"Content-Type": "application/x-www-form-urlencoded"}, body)
        else:
            url = with_query(realm, service=service, scope=self.scopes)
            asking = http.request("GET", url, {"Authorization": credentials.basic} if credentials else {})
        with asking as reply:
            if reply.status in (400, 401, 403):
                raise self.denied(reply.status)
            if reply.status != 200:
                raise Interrupted(f"HTTP {reply.status} from the sign-in")
            return reply.json()


def with_query(url: str, **values: str | list[str]) -> str:
    """The URL's own query is kept as it is, since it may be signed."""
    return url + ("&" if "?" in url else "?") + urlencode(values, doseq=True)
