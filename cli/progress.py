"""Progress on stderr: a bar on a terminal, plain lines in a log."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

from .printing import human_bytes, say

SECONDS_BETWEEN_LINES = 5.0


@contextmanager
def progress_display(quiet: bool = False) -> Iterator[Callable[[int, int], None] | None]:
    """Lend a `progress` argument for one export."""
    with ExitStack() as stack:
        yield None if quiet else _Bar(stack) if sys.stderr.isatty() else _Lines()


class _Display:
    _calibration: tuple[int, float] | None = None

    def calibrating(self, done: int, total: int) -> None:
        """A line for each layer, which takes seconds or minutes."""
        now = time.perf_counter()
        first, started = self._calibration = self._calibration or (done, now)
        if done == first:
            say(f"Calibrating {total} layers" + (f", resuming after {done}" if done else ""))
        else:
            left = timedelta(seconds=round((total - done) * (now - started) / (done - first)))
            say(f"Calibrated {done} of {total} layers, {left} left")
        if done == total:  # `--quant auto` goes through the layers more than once.
            self._calibration = None


class _Bar(_Display):
    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack
        self.bar: Any = None

    def __call__(self, done: int, total: int) -> None:
        if self.bar is None:
            from tqdm import tqdm

            self.bar = self.stack.enter_context(tqdm(total=total, initial=done, unit="B", unit_scale=True, leave=False))
        self.bar.update(done - self.bar.n)


class _Lines(_Display):
    def __init__(self) -> None:
        self.resumed: int | None = None
        self.started = self.printed = 0.0

    def __call__(self, done: int, total: int) -> None:
        now = time.perf_counter()
        if self.resumed is None:
            self.resumed, self.started, self.printed = done, now, now
            if done:
                say(f"Resuming after {human_bytes(done)}")
        elif done > self.resumed and (done == total or now - self.printed >= SECONDS_BETWEEN_LINES):
            self.printed, rate = now, (done - self.resumed) / (now - self.started)
            left = timedelta(seconds=round((total - done) / rate))
            say(f"{done / total:4.0%}  {human_bytes(done)} of {human_bytes(total)}, {human_bytes(rate)}/s, {left} left")
