"""The two passes over a large file. The first learns its layer's digest, and the second sends it, if need be."""

from __future__ import annotations

import hashlib
import queue
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from ....runtime_formats.plan import OutputFile
from ....storage.oci.repository import Repository
from ....storage.ranged import Interrupted
from ....storage.stopping import POLL_SECONDS, check_stop
from ...digests import InOrder

_CHUNK_BYTES = 1 << 20


class Layer:
    """One file with what wraps it."""

    def __init__(self, file: OutputFile, before: bytes, after: bytes) -> None:
        self.file, self.before, self.after = file, before, after
        self.size = len(before) + file.size + len(after)
        self.hash = hashlib.sha256(before)

    @property
    def digest(self) -> str:
        whole = self.hash.copy()
        whole.update(self.after)
        return f"sha256:{whole.hexdigest()}"


class Survey:
    """A sink that hashes the large files, and keeps the small ones."""

    def __init__(self, layers: Iterable[Layer], small: Iterable[OutputFile]) -> None:
        self._hashing = {layer.file.name: InOrder(layer.hash.update) for layer in layers}
        self.small = {file.name: bytearray(file.size) for file in small}

    def write(self, name: str, offset: int, data: memoryview) -> str:
        if name in self.small:
            self.small[name][offset : offset + len(data)] = data
        else:
            self._hashing[name].add(offset, data)
        return ""


class Upload:
    """One attempt to send a layer, on a thread of its own. If it fails, the rest of the file is passed over."""

    def __init__(self, repository: Repository, layer: Layer) -> None:
        self._repository, self._layer = repository, layer
        self._chunks: queue.Queue[bytes] = queue.Queue(2)
        self._thread = threading.Thread(target=self._run, name="weightcast-upload", daemon=True)
        self._is_cancelled = False
        self.error: Exception | None = None
        self.pieces = InOrder(self._add)

    def __len__(self) -> int:
        return self._layer.size

    def __iter__(self) -> Iterator[bytes]:
        left = self._layer.file.size
        yield from filter(None, [self._layer.before])
        while left:
            if self._is_cancelled:
                raise Interrupted("the job has stopped")
            with suppress(queue.Empty):
                chunk = self._chunks.get(timeout=POLL_SECONDS)
                left -= len(chunk)
                yield chunk
        yield from filter(None, [self._layer.after])

    def _run(self) -> None:
        try:
            self._repository.upload(self._layer.digest, self._layer.size, self)
        except Exception as error:
            self.error = error

    def _add(self, data: memoryview) -> None:
        if self._thread.ident is None:
            self._thread.start()
        start = 0
        while start < len(data) and self._thread.is_alive():
            check_stop()
            with suppress(queue.Full):
                self._chunks.put(bytes(data[start : start + _CHUNK_BYTES]), timeout=POLL_SECONDS)
                start += _CHUNK_BYTES
        if self.error and not isinstance(self.error, Interrupted):
            raise self.error

    def finish(self) -> None:
        """Wait for the registry's answer. Raises what the attempt met."""
        while self._thread.is_alive():
            self._thread.join(POLL_SECONDS)
        if self.error:
            raise self.error

    def cancel(self) -> None:
        self._is_cancelled = True


class Sending:
    """A sink that feeds uploads, by their files' names, and ignores any other file."""

    def __init__(self, uploads: Mapping[str, Upload]) -> None:
        self._uploads = uploads

    def write(self, name: str, offset: int, data: memoryview) -> str:
        if name in self._uploads:
            self._uploads[name].pieces.add(offset, data)
        return ""
