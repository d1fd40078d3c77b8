"""The cores and memory that this process may use, by Linux's control groups (cgroups)."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")


def memory_limit() -> int | None:
    limits = [*_settings("", "memory.max"), *_settings("memory", "memory.limit_in_bytes")]
    return min((limit for [limit] in limits), default=None)


def usable_cores() -> int:
    """This process's affinity, cut to its quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_settings("", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def _settings(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for each group that sets a limit. Version 2 of cgroups names no `controller`.

    A container sees its own group as the root. Slurm and systemd put a job further down, and each group above binds it.
    """
    own = PurePosixPath(_own_group(controller).lstrip("/"))
    for group in (own, *own.parents):
        with suppress(OSError, ValueError):  # "max" is no limit, and so is -1.
            numbers = [int(word) for name in names for word in (CGROUP / controller / group / name).read_text().split()]
            if numbers and min(numbers) > 0:
                yield numbers


def _own_group(controller: str) -> str:
    with suppress(OSError, ValueError):
        for line in MEMBERSHIPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                return group
    return "/"
