"""Running pieces as Ray tasks. Ray places them, and runs again those whose worker or machine dies."""

from __future__ import annotations

import functools
import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

from ..common.errors import InputError, StorageError, WeightcastError, import_extra
from ..version import __version__
from .pieces import Piece, Receipt, Schedule, Sink
from .threads import MOST_THREADS, on_threads
from .workers import Task, Workers

T = TypeVar("T")
TASK_BYTES = 512 << 20
"""At most this is done again when a worker dies."""
TASKS_PER_CPU = 4
THREADS_PER_TASK = 3
"""A task holds one CPU, and mostly waits for the network."""
RETRIES = 5

_shipped: dict[str, tuple[Mapping[int, Piece], Sink]] = {}
"""In a worker: the latest job, so that it is unpickled once and not for each task."""


def on_ray(address: str) -> Schedule:
    """`address` is that of a running cluster: auto, HOST:PORT or ray://HOST:PORT."""
    ray, head = _ray_at(address)

    def schedule(pieces: Mapping[int, Piece], sink: Sink) -> Iterator[tuple[int, Receipt]]:
        if not pieces:
            return
        with _connected(ray, address, head):
            job = ray.put((dict(pieces), sink))
            task = ray.remote(num_cpus=1, max_retries=RETRIES, scheduling_strategy="SPREAD")(_do_task)
            batches = _batches(pieces, int(ray.cluster_resources().get("CPU", 1)))
            # Inside another object, the job travels as a reference, and Ray does not fetch it for every task.
            running = [
                task.remote(functools.partial(_write_batch, job, batch), THREADS_PER_TASK, __version__)
                for batch in batches
            ]
            try:
                while running:
                    done, running = ray.wait(running, timeout=1)
                    for result in done:
                        yield from _outcome(ray, result)
            finally:
                for result in running:
                    ray.cancel(result, force=True)
                if running:
                    ray.wait(running, num_returns=len(running), timeout=30)

    return schedule


@contextmanager
def ray_workers(address: str, needs_gpu: bool) -> Iterator[Workers]:
    """A task takes up to `MOST_THREADS` of a machine's cores, and a GPU if it needs one."""
    ray, head = _ray_at(address)
    with _connected(ray, address, head):
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        threads = int(min([MOST_THREADS, *(each["CPU"] / each.get("GPU", 1) for each in machines)])) or 1
        count = sum(each.get("GPU", 0) if needs_gpu else each["CPU"] // threads for each in machines)
        if needs_gpu and not count:
            raise InputError("--device cuda needs a GPU on the machines of --ray, and they have none. Leave one out.")
        remote = ray.remote(num_cpus=threads, num_gpus=int(needs_gpu), max_retries=RETRIES)(_do_task)
        started = []

        def start(task: Task) -> Callable[[], None]:
            started.append(remote.remote(task, threads, __version__))
            return functools.partial(_outcome, ray, started[-1])

        try:
            yield Workers(int(count) + 1, start)  # With one more, no machine waits while the next is prepared.
        finally:
            for result in started:
                ray.cancel(result, force=True)


def _ray_at(address: str) -> tuple[Any, tuple[str, int] | None]:
    ray = import_extra("ray", "ray")
    head = _head_of(address)
    if address.startswith("ray://"):
        import_extra("grpc", "ray")  # Only Ray's client needs it.
    return ray, head


def _do_task(task: Callable[[int], T], threads: int, version: str) -> T | Exception:
    """Runs on a worker. Our errors are returned, since Ray would wrap and log a raised one."""
    if version != __version__:
        return InputError(f"A Ray worker has weightcast {__version__}, but this is {version}. Install the same on all.")
    try:
        return task(threads)
    except WeightcastError as error:
        return error


def _batches(pieces: Mapping[int, Piece], cpus: int) -> list[list[int]]:
    sizes = [piece.size for piece in pieces.values()]
    length = max(1, min(TASK_BYTES // max(1, *sizes), len(sizes) // (TASKS_PER_CPU * cpus)))
    indices = list(pieces)
    return [indices[start : start + length] for start in range(0, len(indices), length)]


def _write_batch(job: Any, batch: Sequence[int], threads: int) -> list[tuple[int, Receipt]]:
    if (name := job.hex()) not in _shipped:
        _shipped.clear()
        _shipped[name] = import_extra("ray", "ray").get(job)
    pieces, sink = _shipped[name]
    return list(on_threads(threads)({index: pieces[index] for index in batch}, sink))


def _outcome(ray: Any, result: Any) -> Any:
    try:
        outcome = ray.get(result)
    except ray.exceptions.RayError as error:
        raise StorageError(
            f"A Ray task failed for good ({type(getattr(error, 'cause', None) or error).__name__}). Check that every "
            "machine has weightcast and its extras installed, and memory to spare; the same command resumes."
        ) from error
    if isinstance(outcome, StorageError):
        outcome.args = (f"{outcome} (On a Ray worker: each needs the same paths and AWS settings as this machine.)",)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _head_of(address: str) -> tuple[str, int] | None:
    """None for auto, which Ray looks up itself."""
    with suppress(ValueError):
        parts = urlsplit(address if address.startswith("ray://") else f"//{address}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    if address != "auto":
        raise InputError("--ray takes the address of a running cluster: auto, HOST:PORT or ray://HOST:PORT.")
    return None


@contextmanager
def _connected(ray: Any, address: str, head: tuple[str, int] | None) -> Iterator[None]:
    """A connection that the caller's program has made is used, and left open."""
    if ray.is_initialized():
        yield
        return
    handler = signal.getsignal(signal.SIGTERM)
    try:
        if head:
            socket.create_connection(head, timeout=10).close()  # Ray itself would keep trying for minutes.
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, ImportError) as error:
        where = f"at {head[0]}:{head[1]}" if head else "on this machine"
        raise StorageError(
            f"Cannot join a Ray cluster {where} ({getattr(error, 'strerror', None) or type(error).__name__}). "
            "Start one with `ray start --head`, on the same versions of Python and Ray."
        ) from error
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray installs its own, which a library must not.
    try:
        yield
    finally:
        ray.shutdown()
