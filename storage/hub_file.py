"""One file of a hub model: from the cache if it is there, else by range or by download."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, utils

from ..common.errors import InputError, StorageError
from ..tensors.dtypes import Array
from .local import LocalFile
from .ranged import CHUNK_BYTES, Interrupted, RangedFile

# huggingface_hub is built on requests before its 1.0, which transformers 4 needs, and on httpx since.
NETWORK_ERRORS = (OSError, errors.HTTPError)  # type: ignore[attr-defined]
READ_SECONDS = 60
_downloading = threading.Lock()


def cache_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))


def status_of(error: BaseException) -> str:
    """The client's own messages are never passed on: they quote URLs, which may be signed."""
    response = getattr(error, "response", None)
    if response is not None:
        return f"HTTP {response.status_code}"
    return getattr(error, "strerror", None) or type(error).__name__


def refusal(error: BaseException, repo: str, revision: str) -> InputError | None:
    """What to tell the user if the hub said no, and asking again would not help."""
    sign_in = "sign in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return InputError(f"{repo} is gated. Accept its terms on its Hugging Face page, then {sign_in}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{repo} has no branch, tag or commit {revision!r} on the Hugging Face hub.")
    if isinstance(error, errors.RepositoryNotFoundError) or status_of(error) == "HTTP 404":
        return InputError(
            f"{repo} is neither a local path nor a model on the Hugging Face hub. "
            f"Check the spelling; for a private model, {sign_in}."
        )
    if status_of(error) in ("HTTP 401", "HTTP 403"):
        return InputError(
            f"The Hugging Face hub refuses access to {repo} ({status_of(error)}). "
            f"Check that your token is valid and may read it: {sign_in}."
        )
    return None


class HubFile(RangedFile):
    """Headers are read by range in any case, so that an export is refused or skipped before any weights are fetched."""

    def __init__(
        self, name: str, repo: str, revision: str, commit: str, path: str, size: int | None, stream: bool
    ) -> None:
        self.name, self.identity, self.stream = name, commit, stream
        self.repo, self.revision, self.commit, self.path = repo, revision, commit, path
        self._url: str | None = None
        """Where the hub last sent us. Going there directly spares its rate limit."""
        cached = cache_folder(repo) / "snapshots" / commit / path
        self._local = LocalFile(cached) if os.path.isfile(cached) and size in (None, cached.stat().st_size) else None
        self.size = self._local.size if self._local else size if size is not None else self._ask_size()
        if self._local or not stream:
            self.block_bytes = LocalFile.block_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine has its own cache and token, and needs only some of the file."""
        return HubFile, (self.name, self.repo, self.revision, self.commit, self.path, self.size, True)

    def read(self, offset: int, size: int) -> bytes:
        if self._local or (offset == 0 and size >= self.size):
            return super().read(offset, size)
        out = bytearray(max(0, min(size, self.size - offset)))
        super().read_into(memoryview(out), offset)
        return bytes(out)

    def read_into(self, out: memoryview, offset: int) -> None:
        local = self._on_disk()
        return local.read_into(out, offset) if local else super().read_into(out, offset)

    def read_rows(self, out: Array, offset: int, stride: int) -> None:
        local = self._on_disk()
        return local.read_rows(out, offset, stride) if local else super().read_rows(out, offset, stride)

    def _ask_size(self) -> int:
        try:
            return get_hf_file_metadata(hf_hub_url(self.repo, self.path, revision=self.commit)).size or 0
        except NETWORK_ERRORS as error:
            raise refusal(error, self.repo, self.revision) or StorageError(
                f"Cannot open {self.name}: {status_of(error)}. Check the network and run again."
            ) from None

    def _on_disk(self) -> LocalFile | None:
        if not self._local and not self.stream:
            with _downloading:
                self._local = self._local or self._download()
        return self._local

    def _download(self) -> LocalFile:
        try:
            with _no_progress_bars():
                file = LocalFile(Path(hf_hub_download(self.repo, self.path, revision=self.commit)))
            if self.revision != self.commit:  # The client notes this only when it resolves the revision itself.
                reference = cache_folder(self.repo) / "refs" / self.revision
                reference.parent.mkdir(parents=True, exist_ok=True)
                if not reference.exists() or reference.read_text() != self.commit:
                    reference.write_text(self.commit)
        except (*NETWORK_ERRORS, RuntimeError) as error:  # The Xet downloader raises the last.
            raise refusal(error, self.repo, self.revision) or StorageError(
                f"Cannot download {self.name} into {constants.HF_HUB_CACHE}: {status_of(error)}. "
                "Run again, set HF_HOME to a folder with room, or use --stream, which keeps no copy."
            ) from None
        if file.size != self.size:
            raise InputError(f"{file.name} has {file.size:,} bytes, not the hub's {self.size:,}. Delete it.")
        return file

    def fetch(self, start: int, stop: int) -> Iterator[bytes]:
        origin = hf_hub_url(self.repo, self.path, revision=self.commit)
        url = self._url or origin
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        if urlsplit(url)[:2] == urlsplit(origin)[:2]:  # The token is for the hub alone.
            headers |= utils.build_hf_headers()
        try:
            with _get(url, headers) as (response, chunks):
                utils.hf_raise_for_status(response)
                self.check_range(response.headers.get("Content-Range"), start, stop)
                self._url = str(response.url)
                yield from chunks
        except NETWORK_ERRORS as error:
            self._url = None  # It may have expired.
            if url == origin and (refused := refusal(error, self.repo, self.revision)):
                raise refused from None
            raise Interrupted(status_of(error)) from None


@contextlib.contextmanager
def _get(url: str, headers: dict[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """Through the hub's own session, which knows the user's proxies and certificates."""
    session: Any = utils.get_session()
    if callable(session.stream):
        with session.stream("GET", url, headers=headers, timeout=READ_SECONDS, follow_redirects=True) as response:
            yield response, response.iter_bytes()
    else:
        with session.get(url, headers=headers, timeout=READ_SECONDS, stream=True) as response:
            yield response, response.iter_content(CHUNK_BYTES)


@contextlib.contextmanager
def _no_progress_bars() -> Iterator[None]:
    """The library prints nothing, unless the user asked the hub's client to."""
    if utils.are_progress_bars_disabled() or constants.HF_HUB_DISABLE_PROGRESS_BARS is False:
        yield
        return
    utils.disable_progress_bars()
    try:
        yield
    finally:
        utils.enable_progress_bars()
