"""How many threads fit into the memory that a job may use."""

from __future__ import annotations

import math
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..common.errors import InputError
from ..tensors.tensor import Tensor
from .pieces import Piece

USUAL_RESIDENT = 200 << 20
"""Assumed where the system does not say."""
RESERVE = 8 << 20
"""For the receipts, the manifest, and what is imported later."""
NETWORK_RESERVE = 32 << 20
SCRATCH_BYTES, SCRATCH_BLOCKS = 6 << 20, 4
"""A thread keeps a buffer of about a block for each step between the source and the output."""


def thread_bytes(pieces: Collection[Piece], network: bool) -> int:
    """The most that one thread holds. A client copies what it sends."""
    files = {file for piece in pieces for file in piece.files}
    blocks = (part.block_bytes for file in files for part in file.segments if isinstance(part, Tensor))
    largest = max((piece.size for piece in pieces), default=0)
    sent = max((piece.length_in(file) for piece in pieces for file in piece.files), default=0) if network else 0
    return largest + 2 * sent + SCRATCH_BYTES + min(SCRATCH_BLOCKS * max(blocks, default=0), 2 * largest)


def threads_within(limit: int, pieces: Collection[Piece], network: bool) -> int:
    """Less than one if not even one fits."""
    return (limit - held(network)) // thread_bytes(pieces, network)


def require_room(limit: int, pieces: Collection[Piece], network: bool, before_writing: int) -> None:
    refuse_beyond(limit, max(before_writing, held(network) + thread_bytes(pieces, network)), "This export")


def refuse_beyond(limit: int, needed: int, job: str) -> None:
    if needed > limit:
        least = math.ceil(needed / 1e7) * 10 + 10  # Runs differ a little.
        raise InputError(f"{job} does not fit into --max-memory {limit / 1e6:,.0f}MB. Give it {least}MB or more.")


def peak_resident() -> int:
    """The most that this process has ever held."""
    return _status("VmHWM")


def held(network: bool) -> int:
    """What this process holds now, and a reserve."""
    return (_status("VmRSS") or USUAL_RESIDENT) + (NETWORK_RESERVE if network else RESERVE)


def _status(key: str) -> int:
    """In bytes, or 0 where the system does not say."""
    with suppress(OSError, KeyError):
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return int(status[key].split()[0]) * 1024
    return 0
