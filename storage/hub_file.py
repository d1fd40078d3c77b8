"""One file of a hub model: from the cache if it is there, else by range or by download."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, utils

from ..common.errors import InputError, StorageError
from ..tensors.dtypes import Array
from .hub_cache import HubCache
from .hub_requests import NETWORK_ERRORS, failure, get, resolve
from .hub_snapshot import Snapshot, not_cached
from .local import LocalFile
from .ranged import Attempts, RangedFile
from .stopping import check_stop, stoppable

T = TypeVar("T")
_OF_THE_CACHE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ENOENT)
_downloading = threading.Lock()


class HubFile(RangedFile):
    """Headers are read by range in any case, so that an export is refused or skipped before any weights are fetched."""

    def __init__(self, name: str, snapshot: Snapshot, path: str, stream: bool) -> None:
        self.name, self.identity = name, snapshot.commit
        self.snapshot, self.path, self.stream = snapshot, path, stream
        self._origin = hf_hub_url(snapshot.repo, path, revision=snapshot.commit)
        self._url: str | None = None
        """Where the hub last sent us. Going there directly spares its rate limit."""
        self._resolving = threading.Lock()
        size, cached = snapshot.sizes[path], HubCache(snapshot.repo).snapshot(snapshot.commit) / path
        self._local = LocalFile(cached) if os.path.isfile(cached) and size in (None, cached.stat().st_size) else None
        if snapshot.offline and not self._local:
            raise not_cached(f"{name} is not", snapshot.offline)
        self.size = self._local.size if self._local else size if size is not None else self._ask_size()
        if self._local or not stream:
            self.block_bytes = LocalFile.block_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine has its own cache and token, and needs only some of the file."""
        return HubFile, (self.name, replace(self.snapshot, sizes={self.path: self.size}, offline=None), self.path, True)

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

    def fetch(self, start: int, stop: int) -> Iterator[bytes]:
        whole, url = (start, stop) == (0, self.size), self._origin
        try:
            if not whole:
                with self._resolving:
                    url = self._url = self._url or resolve(self._origin)
            with get(url, {} if whole else {"Range": f"bytes={start}-{stop - 1}"}) as (response, chunks):
                self.check_range(response.headers.get("Content-Range"), start, stop)
                yield from chunks
        except NETWORK_ERRORS as error:
            if self._url == url:  # It may have expired.
                self._url = None
            raise failure(error, self.snapshot.repo, self.snapshot.revision) from None

    def _ask_size(self) -> int:
        return self._with_retries(lambda: get_hf_file_metadata(self._origin).size or 0, "open", "Check the network.")

    def _on_disk(self) -> LocalFile | None:
        if not self._local and not self.stream:
            with _downloading:
                check_stop()
                advice = "Run again, set HF_HOME to a folder with room, or use --stream, which keeps no copy."
                self._local = self._local or self._with_retries(self._download, "download", advice)
        return self._local

    def _download(self) -> LocalFile:
        repo, commit = self.snapshot.repo, self.snapshot.commit
        with _no_progress_bars():
            file = LocalFile(Path(stoppable(lambda: hf_hub_download(repo, self.path, revision=commit))))
        if file.size != self.size:
            raise InputError(f"{file.name} has {file.size:,} bytes, not the hub's {self.size:,}. Delete it.")
        HubCache(repo).note(self.snapshot.revision, commit, self.snapshot.sizes)
        return file

    def _with_retries(self, action: Callable[[], T], verb: str, advice: str) -> T:
        """Run `action`, and again after a passing fault. Each call of the hub's client resolves the file anew."""
        attempts = Attempts()
        while True:
            try:
                return action()
            except (*NETWORK_ERRORS, RuntimeError) as error:  # The Xet downloader raises the last.
                found = failure(error, self.snapshot.repo, self.snapshot.revision)
                if isinstance(found, InputError):
                    raise found from None
                if getattr(error, "errno", None) in _OF_THE_CACHE:
                    raise StorageError(
                        f"Cannot keep {self.name} in {constants.HF_HUB_CACHE}: {found}. {advice}"
                    ) from None
                if not attempts.retry(found.wait):
                    raise StorageError(f"Cannot {verb} {self.name}: {found}. {advice}") from None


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
