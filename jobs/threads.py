"""Running pieces on this machine's threads, within the limits of its container."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait

from ..storage.stopping import worker_pool
from .container import memory_limit, usable_cores
from .memory import threads_within
from .pieces import Piece, Receipt, Schedule, Sink

MOST_THREADS = 8
"""Enough to fill a fast disk. More would only add memory."""
BUFFER_BUDGET = 128 << 20
NETWORK_BUDGET = 192 << 20
"""A network is filled by many requests at once, however few the cores, and its pieces are larger."""


def on_threads(threads: int | None = None, network: bool = False, max_memory: int | None = None) -> Schedule:
    """No more threads are used than fit into `max_memory` and the container's limit, whatever `threads` says."""

    def schedule(pieces: Mapping[int, Piece], sink: Sink) -> Iterator[tuple[int, Receipt]]:
        workers = threads or default_threads(max((piece.size for piece in pieces.values()), default=1), network)
        for limit in filter(None, (max_memory, memory_limit())):
            workers = max(1, min(workers, threads_within(limit, pieces.values(), network)))
        waiting = iter(pieces.items())
        running: dict[Future[Receipt], int] = {}
        with worker_pool(workers) as pool:
            while True:
                for index, piece in itertools.islice(waiting, 2 * workers - len(running)):
                    running[pool.submit(piece.write, sink)] = index
                if not running:
                    return
                for future in sorted(wait(running, return_when=FIRST_COMPLETED).done, key=running.__getitem__):
                    yield running.pop(future), future.result()

    return schedule


def default_threads(piece_bytes: int, network: bool = False) -> int:
    """Two more than the cores, since a thread sleeps while its piece is written, as far as memory allows."""
    limit = memory_limit()
    wanted, budget = (MOST_THREADS, NETWORK_BUDGET) if network else (usable_cores() + 2, BUFFER_BUDGET)
    budget = min(budget, limit // 4) if limit else budget
    return max(1, min(wanted, MOST_THREADS, budget // max(1, piece_bytes)))
