"""A Hugging Face hub with one model. Like the real one, it sends readers of weights on to a signed URL elsewhere.

That URL is signed for the range that the hub was asked for, if any, and serves no other.
"""

import hashlib
import json
import re
from urllib.parse import quote

from .servers import Server

REPO = "some-org/some-model"
OLD_NAME = "gpt2"
"""Models from before there were owners are redirected."""
SIGNATURE = "secret-signature"


def rate_limited(seconds):
    return 429, {"RateLimit": f'"api";r=0;t={seconds}', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'}, b""


class Storage(Server):
    def __init__(self):
        super().__init__()
        self.blobs, self.generation, self.ranges = {}, 0, True

    def answer(self, request, body):
        if request.query["signature"] != f"{SIGNATURE}-{self.generation}":
            return 403, {}, b"expired"
        if request.query.get("range") not in (None, request.headers.get("Range")):
            return 403, {}, b"signed for another range"
        return _ranged(request, self.blobs[request.path[1:]], {}, self.ranges)


class Hub(Server):
    def __init__(self, storage):
        super().__init__()
        self.storage, self.commits, self.branches = storage, {}, {}
        self.token = None
        """If set, the model is gated."""
        self.lists_sizes = True

    def commit(self, files, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit], self.branches[branch] = files, commit
        return commit

    def answer(self, request, body):
        if moved := re.fullmatch(rf"(/api/models)?/{OLD_NAME}(/.*)", request.target):
            return 307, {"Location": f"{moved[1] or ''}/{REPO}{moved[2]}"}, b""
        listing = re.fullmatch(rf"/api/models/{REPO}/revision/(.+)", request.path)
        if not (match := listing or re.fullmatch(rf"/{REPO}/resolve/(\w+)/(.+)", request.path)):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if (commit := self.branches.get(match[1], match[1])) not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if listing:
            sizes = {name: len(data) if self.lists_sizes else None for name, data in self.commits[commit].items()}
            siblings = [{"rfilename": name, "size": size} for name, size in sizes.items()]
            return 200, {}, json.dumps({"id": REPO, "sha": commit, "siblings": siblings}).encode()
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        return self._file(request, commit, match[2])

    def _file(self, request, commit, name):
        data = self.commits[commit][name]
        digest = hashlib.sha256(data).hexdigest()
        if name.endswith(".json"):
            return _ranged(request, data, {"X-Repo-Commit": commit, "ETag": f'"{digest[:40]}"'})
        self.storage.blobs[digest] = data
        url = f"{self.storage.endpoint}/{digest}?signature={SIGNATURE}-{self.storage.generation}"
        url += f"&range={quote(request.headers['Range'])}" if "Range" in request.headers else ""
        return 302, {"X-Repo-Commit": commit, "X-Linked-Etag": digest, "X-Linked-Size": len(data), "Location": url}, b""


def _ranged(request, data, headers, ranges=True):
    if not ranges or not (match := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
        return 200, headers, data
    start, stop = int(match[1]), int(match[2] or len(data) - 1) + 1
    return 206, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}, data[start:stop]
