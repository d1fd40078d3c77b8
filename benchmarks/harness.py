"""Timing whole commands against a baseline in the same run, and collecting the figures."""

from __future__ import annotations

import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

WEIGHTCAST = str(Path(sys.executable).with_name("weightcast"))
Command = Sequence[object]

# A child inherits its parent's peak memory, so the command is started by a fresh, small interpreter.
_LAUNCHER = """
import json, os, subprocess, sys, time
started = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=sys.stderr)
_, status, usage = os.wait4(child.pid, 0)
os.sync()
print(json.dumps([status, time.perf_counter() - started, usage.ru_maxrss, usage.ru_utime + usage.ru_stime]))
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    """Wall time, with a sync at the end."""
    megabytes: float
    """Peak resident memory."""
    cpu_seconds: float


def timed(command: Command, **popen: Any) -> Run:
    os.sync()
    done = subprocess.run([sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)], capture_output=True, **popen)
    status, seconds, peak, cpu = json.loads(done.stdout) if done.returncode == 0 else (1, 0, 0, 0)
    if status:
        raise RuntimeError(f"{command} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
    return Run(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6, cpu)


def summary(runs: Sequence[Run]) -> Run:
    """Median times, and the highest peak."""
    seconds, cpu = (statistics.median(getattr(run, name) for run in runs) for name in ("seconds", "cpu_seconds"))
    return Run(seconds, max(run.megabytes for run in runs), cpu)


def files_in(path: Path) -> list[Path]:
    return [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.is_file())


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_in(path))


def warm(path: Path) -> None:
    buffer = bytearray(8 << 20)
    for name in files_in(path):
        with name.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(path: Path) -> None:
    for name in files_in(path):
        with name.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@dataclass
class Bench:
    folder: Path
    """Holds the models, which are kept between runs."""
    runs: int = 5
    results: list[dict[str, Any]] = field(default_factory=list)

    @property
    def out(self) -> Path:
        """The folder that commands write into."""
        return self.folder / f"out-{os.getpid()}"

    def clear(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir(parents=True)

    def against_cp(self, name: str, command: Command, source: Path, *, target: str = "", cold: bool = False) -> float:
        """Time a command that writes below `self.out`, in turns with `cp` of the larger of source and output."""
        prepare: Callable[[Path], None] = evict if cold else warm
        ours, copies = [], []
        for _ in range(self.runs):
            self.clear()
            prepare(source)
            ours.append(timed(command))
            larger = self.out.rename(f"{self.out}-kept") if size_of(self.out) > 1.01 * size_of(source) else source
            self.clear()
            prepare(larger)
            copies.append(timed(["cp", "-rL", "--reflink=never", larger, self.out / "copy"]))
            shutil.rmtree(f"{self.out}-kept", ignore_errors=True)
        self.clear()
        run, copy = summary(ours), summary(copies)
        ratio = run.seconds / copy.seconds
        figures = {"seconds": run.seconds, "cp_seconds": copy.seconds, "cpu_seconds": run.cpu_seconds}
        self.report(name, target, times_cp=ratio, megabytes=run.megabytes, **figures)
        return ratio

    def export(self, name: str, kind: str, source: Path, *flags: object, target: str = "", cold: bool = False) -> float:
        """`against_cp` for `weightcast export KIND`."""
        out = self.out / ("model" + {"opennmt": ".pt", "yalm": ".yalm"}.get(kind, ""))
        return self.against_cp(
            name, [WEIGHTCAST, "export", kind, source, out, *flags], source, target=target, cold=cold
        )

    def report(self, name: str, target: str = "", **figures: float) -> None:
        """Print one result and keep it. `target` says what it is meant to reach."""
        self.results.append({"name": name, "target": target, **figures})
        shown = "  ".join(f"{key} {value:.{0 if value >= 100 else 2}f}" for key, value in figures.items())
        print(f"{name:<44}{shown}" + (f"  [target: {target}]" if target else ""), flush=True)
