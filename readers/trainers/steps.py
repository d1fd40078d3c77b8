"""From a run's folder to one of its steps."""

from __future__ import annotations

from typing import NamedTuple

from ...common.coded import Coded
from ...common.errors import InputError
from ...runtime_formats.text import read_text
from ...storage.location import Location
from .folders import DEEPSPEED_POINTER, MEGATRON_POINTER, PLAIN, STEP, STEPS_FOLDERS, Container, find_container

_POINTER_BYTES = 4096
_MOST_LEVELS = 3


class Step(NamedTuple):
    folder: Location
    reason: str

    @property
    def note(self) -> str:
        return Coded("step-chosen", f"Took {self.folder}, {self.reason}. For another step, give its folder.")


def choose_step(run: Location, levels: int = _MOST_LEVELS) -> Step | None:
    """The step that the trainer points to, or else the newest whole one. None if this is no run's folder."""
    if not levels or not may_be_a_run(run):
        return None
    names = run.names()
    for pointer in (DEEPSPEED_POINTER, MEGATRON_POINTER):
        if pointer in names and (run / pointer).is_file():
            return Step(_pointed_to(run, pointer), f"which {pointer} names")
    below = (choose_step(run / name, levels - 1) for name in STEPS_FOLDERS if name in names)
    return _newest_whole(run, levels) or next(filter(None, below), None)


def may_be_a_run(folder: Location) -> bool:
    """Whether it has what looks like steps, and no weights of its own."""
    leads = (DEEPSPEED_POINTER, MEGATRON_POINTER, *STEPS_FOLDERS)
    return any(name in leads or STEP.fullmatch(name) for name in folder.names()) and not find_container(folder)


def _pointed_to(run: Location, pointer: str) -> Location:
    """DeepSpeed writes a folder's name. Megatron and verl write a number, and spell their folders differently."""
    file = run / pointer
    tag = read_text(file, _POINTER_BYTES).strip()
    is_number = pointer == MEGATRON_POINTER and tag.isdecimal()
    numbered = [name for name, number in _steps(run) if is_number and number == int(tag)]
    step = run / (numbered[0] if numbered else tag)
    if not tag or not step.is_dir():
        raise InputError(f"{file} names the step {tag!r}, which is not in {run}. Give the folder of a step.")
    return step


def _steps(run: Location) -> list[tuple[str, int]]:
    """From the newest on."""
    found = [(name, int(match[1])) for name in run.names() if (match := STEP.fullmatch(name))]
    return sorted(found, key=lambda step: -step[1])


def _newest_whole(run: Location, levels: int) -> Step | None:
    faults: list[tuple[str, InputError]] = []
    steps = _steps(run)
    for name, _ in steps:
        try:
            inner = choose_step(run / name, levels - 1)  # The Trainer keeps a DeepSpeed run in each of its steps.
            step = inner.folder if inner else run / name
            container = _require_whole(step)
        except InputError as fault:
            faults.append((name, fault))
            continue
        if container.form == PLAIN and not container.is_verls_model and len(steps) == 1:
            return None  # There is no choice to report, and it is found as any model one level down is.
        skipped = f" ({faults[0][0]} is newer, but: {str(faults[0][1]).partition('. ')[0]})" if faults else ""
        return Step(step, f"the newest whole step{skipped}")
    if tried := [fault for name, fault in faults if find_container(run / name)]:
        raise tried[0]
    return None


def _require_whole(step: Location) -> Container:
    from .forms import require_whole

    if (container := find_container(step)) is None:
        raise InputError(f"{step} holds no weights. Use an earlier step.")
    require_whole(container)
    return container
