"""The SHA-256 of each file, taken from its pieces on their way out. Unlike a CRC, it needs them in order."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence

from ..runtime_formats.plan import OutputFile
from ..storage.stopping import POLL_SECONDS, check_stop
from .pieces import Discard, Schedule, Sink, cut


class InOrder:
    """Hands a file's pieces to `take` one at a time, from first to last, whichever threads bring them."""

    def __init__(self, take: Callable[[memoryview], None]) -> None:
        self._take, self._length, self._turn = take, 0, threading.Condition()

    def add(self, offset: int, data: memoryview) -> None:
        """Wait for the bytes before these. Pieces start in order, so the thread that has those is running."""
        with self._turn:
            while not self._turn.wait_for(lambda: self._length == offset, POLL_SECONDS):
                check_stop()
            self._take(data)
            self._length += len(data)
            self._turn.notify_all()


class HashingSink:
    """For the threads of one process. Every piece of the named files must pass through it."""

    def __init__(self, sink: Sink, names: Iterable[str]) -> None:
        self._sink, self._hashes = sink, {name: hashlib.sha256() for name in names}
        self._digests = {name: InOrder(each.update) for name, each in self._hashes.items()}

    def write(self, name: str, offset: int, data: memoryview) -> str:
        token = self._sink.write(name, offset, data)
        if name in self._digests:
            self._digests[name].add(offset, data)
        return token

    def digests(self) -> dict[str, str]:
        return {name: each.hexdigest() for name, each in self._hashes.items()}


def made_again(files: Sequence[OutputFile], schedule: Schedule) -> Mapping[str, str]:
    """The digests of files that did not pass by whole: they are made once more, and not stored."""
    sink = HashingSink(Discard(), (file.name for file in files))
    for _ in schedule(dict(enumerate(cut(files))), sink):
        pass
    return sink.digests()
