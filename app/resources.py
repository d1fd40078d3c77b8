"""What an export may use: threads, memory and other machines. The bytes never depend on them."""

from __future__ import annotations

from dataclasses import dataclass

from ..common.errors import InputError
from ..common.fields import byte_count
from ..jobs.destinations.base import Destination
from ..jobs.memory import peak_resident, require_room
from ..jobs.pieces import Schedule, cut
from ..jobs.threads import on_threads
from ..runtime_formats.plan import Plan


@dataclass(frozen=True)
class Resources:
    threads: int | None
    max_memory: int | None
    ray: str | None
    earlier_peak: int
    """The most that the process had held before this export, which is not the export's doing."""

    @classmethod
    def of(cls, threads: int | None, max_memory: int | str | None, ray: str | None) -> Resources:
        if threads is not None and threads < 1:
            raise InputError(f"--threads must be 1 or more, not {threads}.")
        try:
            return cls(threads, None if max_memory is None else byte_count(max_memory), ray, peak_resident())
        except ValueError as error:
            raise InputError(f"--max-memory must be {error}, not {max_memory}.") from None

    def require_room(self, plan: Plan, destination: Destination, network: bool) -> None:
        if self.max_memory is not None:
            pieces, peak = cut(plan.files, destination.least_span), peak_resident()
            require_room(self.max_memory, pieces, network, peak if peak > self.earlier_peak else 0)

    def notes(self, *, verifies: bool, calibrates: bool) -> list[str]:
        """The steps that run the model take what its prompt and vocabulary need, whatever the bound."""
        steps = [flag for flag, is_asked in (("--verify", verifies), ("--calibrate", calibrates)) if is_asked]
        return [f"--max-memory does not bound {' or '.join(steps)}."] if steps and self.max_memory else []

    def schedules(self, network: bool) -> tuple[Schedule, Schedule]:
        """The one that writes, and the one on this machine. Without Ray they are the same."""
        here = on_threads(self.threads, network, self.max_memory)
        if self.ray is None:
            return here, here
        from ..jobs.ray_schedule import on_ray

        return on_ray(self.ray), here
