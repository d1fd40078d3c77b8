"""Worker threads that stop soon after their job does.

Python cannot interrupt a thread, and one task may read gigabytes or wait a minute for a network. So every read and
every wait asks whether its job is still wanted.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
POLL_SECONDS = 0.1


class Stopped(BaseException):
    """Ends a task whose result nobody will ask for."""


class _Worker(threading.local):
    stop: threading.Event | None = None


_worker = _Worker()


@contextmanager
def worker_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """On leaving, the tasks that wait are dropped, and those that run end at their next read."""
    stop = threading.Event()
    pool = ThreadPoolExecutor(threads, "weightcast", setattr, (_worker, "stop", stop))
    try:
        yield pool
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def check_stop() -> None:
    if _worker.stop and _worker.stop.is_set():
        raise Stopped


def pause(seconds: float) -> None:
    if _worker.stop:
        _worker.stop.wait(seconds)
        check_stop()
    else:
        time.sleep(seconds)


def stoppable(action: Callable[[], T]) -> T:
    """Wait for a library's long call, which is left to itself if the job stops."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="weightcast-call", daemon=True).start()
    while not wait([future], POLL_SECONDS).done:
        check_stop()
    return future.result()
