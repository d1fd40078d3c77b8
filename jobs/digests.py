"""The SHA-256 of each file, taken from its pieces on their way out. Unlike a CRC, it needs them in order."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Iterable, Mapping, Sequence

from ..runtime_formats.plan import OutputFile
from ..storage.stopping import POLL_SECONDS, check_stop
from .pieces import Discard, Schedule, Sink, cut


class _Digest:
    def __init__(self) -> None:
        self.hash, self._length, self._turn = hashlib.sha256(), 0, threading.Condition()

    def add(self, offset: int, data: memoryview) -> None:
        """Wait for the bytes before these. Pieces start in order, so the thread that has those is running."""
        with self._turn:
            while not self._turn.wait_for(lambda: self._length == offset, POLL_SECONDS):
                check_stop()
            self.hash.update(data)
            self._length += len(data)
            self._turn.notify_all()


class HashingSink:
    """For the threads of one process. Every piece of the named files must pass through it."""

    def __init__(self, sink: Sink, names: Iterable[str]) -> None:
        self._sink, self._digests = sink, {name: _Digest() for name in names}

    def write(self, name: str, offset: int, data: memoryview) -> str:
        token = self._sink.write(name, offset, data)
        if name in self._digests:
            self._digests[name].add(offset, data)
        return token

    def digests(self) -> dict[str, str]:
        return {name: digest.hash.hexdigest() for name, digest in self._digests.items()}


def made_again(files: Sequence[OutputFile], schedule: Schedule) -> Mapping[str, str]:
    """The digests of files that did not pass by whole: they are made once more, and not stored."""
    sink = HashingSink(Discard(), (file.name for file in files))
    for _ in schedule(dict(enumerate(cut(files))), sink):
        pass
    return sink.digests()
