"""What an export may use: threads, memory and other machines. The bytes do not depend on them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..common.errors import InputError, import_extra
from ..common.fields import byte_count
from ..jobs.container import memory_limit, usable_cores
from ..jobs.destinations.base import Destination
from ..jobs.memory import held, peak_resident, refuse_beyond, require_room
from ..jobs.pieces import Schedule, cut
from ..jobs.threads import on_threads
from ..jobs.workers import Workers, this_process
from ..runtime_formats.plan import Plan

if TYPE_CHECKING:
    from ..verification.memory import Needs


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

    @property
    def cores(self) -> int:
        return self.threads or usable_cores()

    def require_room(
        self, plan: Plan, destination: Destination, network: bool, other_steps: Callable[[Plan], int]
    ) -> None:
        """`other_steps` gives what calibrating and verifying need beyond what the process holds."""
        if self.max_memory is not None:
            pieces = cut(plan.files, destination.least_span)
            before_writing = max(self._own_peak(), held(network) + other_steps(plan))
            require_room(self.max_memory, pieces, network, before_writing)

    def spare_memory(self) -> int | None:
        """What is left within --max-memory and the container's limit, if there is either."""
        limits = [limit for limit in (self.max_memory, memory_limit()) if limit]
        return min(limits) - held(network=False) if limits else None

    def workers(self, threads: int, device: str | None, has_tasks: bool) -> AbstractContextManager[Workers]:
        if self.ray is None or not has_tasks:
            return nullcontext(this_process(threads))
        from ..jobs.ray_schedule import ray_workers

        return ray_workers(self.ray, needs_gpu=device == "cuda")

    def threads_for(self, needs: Needs, job: str) -> int:
        """How many may verify or compare. It refuses a --max-memory that not even one fits into."""
        if self.max_memory is not None:
            refuse_beyond(self.max_memory, max(self._own_peak(), held(network=False) + needs.least), job)
        return needs.threads_within(self.spare_memory(), self.cores)

    def _own_peak(self) -> int:
        peak = peak_resident()
        return peak if peak > self.earlier_peak else 0

    def schedules(self, network: bool) -> tuple[Schedule, Schedule]:
        """The one that writes, and the one on this machine. Without Ray they are the same."""
        here = on_threads(self.threads, network, self.max_memory)
        if self.ray is None:
            return here, here
        from ..jobs.ray_schedule import on_ray

        return on_ray(self.ray), here


def torch_device(asked: str | None) -> str | None:
    """torch's name for --device, or None for the processor, on which numpy does the work."""
    if asked in (None, "cpu"):
        return None
    torch = import_extra("torch", "torch")
    if not torch.cuda.is_available():
        raise InputError("--device cuda needs a GPU, and torch finds none. Leave it out, or install torch with CUDA.")
    square = torch.eye(2, device=asked)
    torch.linalg.cholesky(square @ square)  # CUDA's libraries load now, so that --max-memory counts them.
    return asked
