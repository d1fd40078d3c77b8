"""A registry's credentials, from where Docker and Podman keep them."""

from __future__ import annotations

import base64
import json
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...common.errors import AccessError
from ...common.fields import Fields, text

DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io")
_DOCKER_HUB_KEY = "https://index.docker.io/v1/"
_IDENTITY_TOKEN = "<token>"
_HELPER_SECONDS = 60


@dataclass(frozen=True)
class Credentials:
    user: str
    secret: str = field(repr=False)

    @property
    def is_identity_token(self) -> bool:
        return self.user == _IDENTITY_TOKEN

    @property
    def basic(self) -> str:
        return "Basic " + base64.b64encode(f"{self.user}:{self.secret}".encode()).decode()


def credentials_for(host: str, name: str) -> Credentials | None:
    """Those of the first file that has any. They are looked up anew each time, as a helper's may expire."""
    for file in filter(Path.is_file, _files()):
        try:
            found = _in_file(Fields(json.loads(file.read_bytes()), str(file)), host, name)
        except (OSError, ValueError):  # The error might quote a secret.
            raise AccessError(f"Cannot read the credentials in {file}. Mend it, or remove it and sign in.") from None
        if found:
            return found
    return None


def _files() -> Iterator[Path]:
    variables, home = os.environ, os.path.expanduser("~")
    if variables.get("REGISTRY_AUTH_FILE"):
        yield Path(variables["REGISTRY_AUTH_FILE"])
    yield Path(variables.get("DOCKER_CONFIG") or Path(home, ".docker"), "config.json")
    if variables.get("XDG_RUNTIME_DIR"):
        yield Path(variables["XDG_RUNTIME_DIR"], "containers", "auth.json")
    yield Path(variables.get("XDG_CONFIG_HOME") or Path(home, ".config"), "containers", "auth.json")


def _in_file(config: Fields, host: str, name: str) -> Credentials | None:
    hosts = DOCKER_HUB if host in DOCKER_HUB else (host,)
    helper = _entry(config.section("credHelpers"), hosts, name) or config.get("credsStore", text, None)
    if helper and (found := _from_helper(str(helper), _DOCKER_HUB_KEY if host in DOCKER_HUB else host)):
        return found
    entry = _entry(config.section("auths"), hosts, name)
    if not isinstance(entry, dict):
        return None
    if entry.get("identitytoken"):
        return Credentials(_IDENTITY_TOKEN, str(entry["identitytoken"]))
    if entry.get("auth"):
        user, _, secret = base64.b64decode(str(entry["auth"])).decode().partition(":")
        return Credentials(user, secret)
    return Credentials(str(entry["username"]), str(entry.get("password"))) if entry.get("username") else None


def _entry(table: Fields, hosts: tuple[str, ...], name: str) -> object:
    """A key is a host, a URL, or for Podman a host and the start of a name. The longest that fits counts."""
    keys = {re.sub(r"^https?://([^/]*).*", r"\1", key): key for key in table.values}
    fitting = [key for key in keys if any(f"{host}/{name}/".startswith(f"{key}/") for host in hosts)]
    return table.values[keys[max(fitting, key=len)]] if fitting else None


def _from_helper(helper: str, server: str) -> Credentials | None:
    """None if the program is absent or knows none: the registry may take an anonymous request."""
    if not re.fullmatch(r"[\w.-]+", helper):
        return None
    with suppress(OSError, ValueError, KeyError, TypeError, subprocess.SubprocessError):
        command = [f"docker-credential-{helper}", "get"]
        reply = subprocess.run(command, input=server.encode(), capture_output=True, timeout=_HELPER_SECONDS, check=True)
        found = json.loads(reply.stdout)
        return Credentials(found["Username"], found["Secret"]) if found["Secret"] else None
    return None
