"""Container registries on loopback: two real ones, a token service, and mocks of what hosted ones document."""

import base64
import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import contextmanager, suppress
from urllib.parse import parse_qs, urlsplit

from .servers import Server
from .tools import LOOPBACK, ROOT, free_ports, lasting_folder, missing_oracle

USER, PASSWORD, IDENTITY_TOKEN = "dummy", "dummy-password", "dummy-identity"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
CLIENTS = ROOT / ".tools" / "registry" / "bin"


def program(name):
    found = shutil.which(name, path=CLIENTS) or shutil.which(name)
    if not found:
        missing_oracle(f"{name} is missing. .ci/run shows how to install it.")
    return found


def output_of(name, *arguments, **keywords):
    return subprocess.run([program(name), *map(str, arguments)], check=True, capture_output=True, **keywords).stdout


@contextmanager
def _serving(command, port):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        for _ in range(600):
            with suppress(OSError), socket.create_connection((LOOPBACK, port)):
                break
            time.sleep(0.05)
        yield f"{LOOPBACK}:{port}"
    finally:
        process.kill()
        process.wait()


def crane_registry():
    (port,) = free_ports(1)
    return _serving([program("crane"), "registry", "serve", "--address", f"{LOOPBACK}:{port}"], port)


def docker_registry(tokens=None, folder=None):
    """With `tokens`, a TokenService, it takes only what that has signed."""
    folder, (port,) = folder or lasting_folder(), free_ports(1)
    config = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}, "delete": {"enabled": True}},
        "http": {"addr": f"{LOOPBACK}:{port}"},
    }
    if tokens:
        trust = {"realm": f"{tokens.endpoint}/token", "service": "tests", "issuer": "tests"}
        config["auth"] = {"token": trust | {"rootcertbundle": str(tokens.certificate)}}
    (folder / "config.yml").write_text(json.dumps(config))
    return _serving([program("docker-registry"), "serve", folder / "config.yml"], port)


class TokenService(Server):
    """It gives USER every scope, and anyone the right to pull from public/."""

    def __init__(self):
        super().__init__()
        folder = lasting_folder()
        self.key, self.certificate, self.lifetime, self.issued = folder / "key", folder / "certificate", 300, []
        request = "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=tests"
        output_of("openssl", *request, "-keyout", self.key, "-out", self.certificate)

    def answer(self, request, body):
        asked = parse_qs(body.decode() or urlsplit(request.target).query)
        given = request.headers.get("Authorization") or asked.get("refresh_token", [None])[0]
        if given not in (None, f"Basic {BASIC}", IDENTITY_TOKEN):
            return 401, {}, b""
        scopes = [scope.split(":") for each in asked.get("scope", []) for scope in each.split()]
        access = [
            {"type": kind, "name": name, "actions": actions.split(",") if given else ["pull"]}
            for kind, name, actions in scopes
            if given or name.startswith("public/")
        ]
        self.issued.append(self._signed(access))
        key = "access_token" if request.method == "POST" else "token"
        return 200, {}, json.dumps({key: self.issued[-1], "expires_in": self.lifetime}).encode()

    def _signed(self, access):
        def encoded(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        now, chain = int(time.time()), ["".join(self.certificate.read_text().splitlines()[1:-1])]
        claims = {"iss": "tests", "aud": "tests", "nbf": now - 9, "exp": now + 300, "jti": uuid.uuid4().hex}
        parts = {"typ": "JWT", "alg": "RS256", "x5c": chain}, claims | {"access": access}
        signed = b".".join(encoded(json.dumps(part).encode()) for part in parts)
        return (
            signed + b"." + encoded(output_of("openssl", "dgst", "-sha256", "-sign", self.key, input=signed))
        ).decode()


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _error(status, code):
    return status, {}, json.dumps({"errors": [{"code": code, "message": code.lower()}]}).encode()


class BlobStore(Server):
    """The other host, to which hosted registries redirect. Like S3, it rejects a signed URL with a token."""

    def __init__(self):
        super().__init__()
        self.blobs = {}

    def answer(self, request, body):
        if request.headers.get("Authorization") or request.query.get("signature") != "se+cret":
            return 400, {}, b""
        if request.method == "PUT":
            return self.take(request, body)
        data = self.blobs[request.path.rpartition("/")[2]]
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
            first, last = map(int, wanted.groups())
            return 206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]
        return 200, {}, data

    def take(self, request, body):
        if digest_of(body) != request.query["digest"]:
            return _error(400, "DIGEST_INVALID")
        self.blobs[digest_of(body)] = body
        return 201, {}, b""


class Hosted(Server):
    """A registry that takes no chunks and deletes nothing, and sends readers on to a BlobStore.

    ghcr wants tokens, each good for a few requests, and gives relative locations. Amazon's ECR wants a password and a
    repository that exists, and serves only blobs that an image names. Google's takes uploads on another host.
    """

    def __init__(self, like, store, tokens):
        super().__init__()
        self.like, self.store, self.tokens, self.manifests, self.uses = like, store, tokens, {}, {}
        self.host = self.endpoint.removeprefix("http://")

    def answer(self, request, body):
        if not self._is_signed_in(request.headers.get("Authorization", "")):
            bearer = f'Bearer realm="{self.tokens.endpoint}/token",service="tests"'
            return 401, {"WWW-Authenticate": 'Basic realm="ecr"' if self.like == "ecr" else bearer}, b""
        name, kind, rest = re.fullmatch(r"/v2/(.*)/(blobs|manifests)/(.*)", request.path).groups()
        if self.like == "ecr" and name != "created":
            return _error(404, "NAME_UNKNOWN")
        if request.method in ("PATCH", "DELETE"):
            return _error(405, "UNSUPPORTED")
        if kind == "manifests":
            return self._manifest(request, rest, body)
        if request.method == "POST":
            host = self.store.endpoint if self.like == "google" else ""
            return 202, {"Location": f"{host}/v2/{name}/blobs/uploads/1?signature=se%2Bcret"}, b""
        if request.method == "PUT":
            return self.store.take(request, body)
        if rest not in self.store.blobs or request.method == "HEAD":
            return 200 if rest in self.store.blobs else 404, {}, b""
        if self.like == "ecr" and not any(rest.encode() in each for each in self.manifests.values()):
            return _error(404, "BLOB_UNKNOWN")
        return 307, {"Location": f"{self.store.endpoint}/{rest}?signature=se%2Bcret"}, b""

    def _is_signed_in(self, header):
        if self.like == "ecr":
            return header == f"Basic {BASIC}"
        self.uses[header] = self.uses.get(header, 0) + 1
        return header.removeprefix("Bearer ") in self.tokens.issued and (self.like != "ghcr" or self.uses[header] <= 9)

    def _manifest(self, request, version, body):
        if request.method != "PUT":
            return (200, {}, self.manifests[version]) if version in self.manifests else _error(404, "MANIFEST_UNKNOWN")
        described = json.loads(body)
        if any(each["digest"] not in self.store.blobs for each in (described["config"], *described["layers"])):
            return _error(400, "MANIFEST_BLOB_UNKNOWN")
        self.manifests |= {version: body, digest_of(body): body}
        return 201, {}, b""


def sign_in(monkeypatch, folder, host, way="password"):
    """Leave dummy credentials where that way keeps them, and hide the user's own."""
    for name in ("DOCKER_CONFIG", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(folder))
    monkeypatch.delenv("REGISTRY_AUTH_FILE", raising=False)
    (folder / "containers").mkdir(parents=True, exist_ok=True)
    helper = folder / "docker-credential-dummy"
    answer = json.dumps({"Username": USER, "Secret": PASSWORD})
    helper.write_text(f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get {host}' ] && echo '{answer}'\n")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join([str(folder), str(CLIENTS), os.environ["PATH"]]))
    name, config = {
        "none": ("config.json", {"credHelpers": {host: "absent"}}),
        "password": ("config.json", {"auths": {f"https://{host}/v1/": {"auth": BASIC}}}),
        "wrong": ("config.json", {"auths": {host: {"username": USER, "password": "wrong-password"}}}),
        "identity": ("config.json", {"auths": {host: {"identitytoken": IDENTITY_TOKEN}}}),
        "helper": ("config.json", {"credHelpers": {host: "dummy"}}),
        "store": ("config.json", {"credsStore": "dummy", "auths": {host: {}}}),
        "podman": ("containers/auth.json", {"auths": {host: {"auth": "eDp5"}, f"{host}/team": {"auth": BASIC}}}),
    }[way]
    (folder / "config.json").unlink(missing_ok=True)
    (folder / name).write_text(json.dumps(config), encoding="utf-8-sig" if way == "store" else "utf-8")
