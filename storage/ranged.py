"""Reading a file over a network, by range."""

from __future__ import annotations

import random
import time
from abc import abstractmethod
from collections.abc import Iterator

from ..common.errors import StorageError
from ..tensors.stored import ByteSource

ATTEMPTS = 8
FIRST_WAIT, LONGEST_WAIT = 0.25, 20.0
CHUNK_BYTES = 256 << 10


class Interrupted(Exception):
    """A failure that may pass. Its message holds no URL, since a URL may be signed."""


def back_off(failures: int) -> None:
    """The jitter keeps threads that failed together from returning together."""
    time.sleep(min(LONGEST_WAIT, FIRST_WAIT * 2 ** (failures - 1)) * random.uniform(0.5, 1))


class RangedFile(ByteSource):
    """The clients retry a request, but not a reply that breaks off. This asks again for what is still missing."""

    block_bytes = 8 << 20

    @abstractmethod
    def fetch(self, start: int, stop: int) -> Iterator[bytes]:
        """Yield the bytes from `start` to `stop`, or raise Interrupted."""

    def read_into(self, out: memoryview, offset: int) -> None:
        done = failures = 0
        while done < len(out):
            try:
                for chunk in self.fetch(offset + done, offset + len(out)):
                    out[done : done + len(chunk)] = chunk
                    done += len(chunk)
                if done < len(out):
                    raise Interrupted("the reply was cut short")
            except Interrupted as error:
                if (failures := failures + 1) == ATTEMPTS:
                    raise StorageError(
                        f"Cannot read {self.name} after {ATTEMPTS} attempts: {error}. Run the same command to resume."
                    ) from None
                back_off(failures)

    def check_range(self, content_range: str | None, start: int, stop: int) -> None:
        """A server or proxy that ignores ranges would hand us the start of the file for every tensor."""
        whole = content_range is None and (start, stop) == (0, self.size)
        if not whole and content_range != f"bytes {start}-{stop - 1}/{self.size}":
            raise StorageError(
                f"The server of {self.name}, or a proxy before it, does not serve ranges of bytes. "
                "Download the model and export from the copy."
            )
