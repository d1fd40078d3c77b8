"""Reading a file over a network, by range."""

from __future__ import annotations

import random
import time
from abc import abstractmethod
from collections.abc import Iterator

from ..common.errors import StorageError
from ..tensors.stored import ByteSource
from .stopping import check_stop, pause

ATTEMPTS, FEW_ATTEMPTS = 16, 4
FIRST_WAIT, DOUBLINGS = 0.25, 5
"""The waits between all attempts add up to over a minute."""
LONGEST_ASKED_WAIT = 300
"""The hub counts requests over five minutes."""
PATIENCE_SECONDS = 330
CHUNK_BYTES = 256 << 10


class Interrupted(Exception):
    """A failure that another attempt may not meet. Its message holds no URL, since a URL may be signed."""

    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause)
        self.wait = wait
        """The seconds that the server asked for."""


class Attempts:
    """The tries of one request."""

    def __init__(self) -> None:
        self.failures, self._started = 0, time.monotonic()

    def retry(self, asked_wait: float = 0, most: int | None = None) -> bool:
        """Count a failure, and wait. False if it is time to give up."""
        self.failures += 1
        if self.failures >= (most or ATTEMPTS) or time.monotonic() - self._started > PATIENCE_SECONDS:
            return False
        jitter = random.uniform(0.75, 1)  # It keeps threads that failed together from returning together.
        pause(min(asked_wait, LONGEST_ASKED_WAIT) + FIRST_WAIT * 2 ** min(self.failures - 1, DOUBLINGS) * jitter)
        return True


class RangedFile(ByteSource):
    """The clients retry a request, but not a reply that breaks off. This asks again for what is still missing."""

    block_bytes = 8 << 20

    @abstractmethod
    def fetch(self, start: int, stop: int) -> Iterator[bytes]:
        """Yield the bytes from `start` to `stop`, or raise Interrupted."""

    def read_into(self, out: memoryview, offset: int) -> None:
        done, attempts = 0, Attempts()
        while done < len(out):
            check_stop()
            try:
                for chunk in self.fetch(offset + done, offset + len(out)):
                    out[done : done + len(chunk)] = chunk
                    done += len(chunk)
                if done < len(out):
                    raise Interrupted("the reply was cut short")
            except Interrupted as error:
                if not attempts.retry(error.wait):
                    raise StorageError(
                        f"Cannot read {self.name} after {attempts.failures} attempts: {error}. "
                        "Run the same command to resume."
                    ) from None

    def check_range(self, content_range: str | None, start: int, stop: int, total: int | None = None) -> None:
        """A server or proxy that ignores ranges would hand us the start of the file for every tensor.

        `total` is the size of what the server holds, if this file is only a part of that.
        """
        total = total or self.size
        whole = content_range is None and (start, stop) == (0, total)
        if not whole and content_range != f"bytes {start}-{stop - 1}/{total}":
            raise StorageError(
                f"The server of {self.name}, or a proxy before it, does not serve ranges of bytes. "
                "Download the model and export from the copy."
            )
