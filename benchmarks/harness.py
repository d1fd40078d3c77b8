"""Timing whole commands against a baseline in the same run, and collecting the figures."""

from __future__ import annotations

import json
import os
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .models import LLAMA_1B, UNKNOWN, cached, copy_tokenizer, llama

WEIGHTCAST = str(Path(sys.executable).with_name("weightcast"))
QUICK_LAYERS = 2
Command = Sequence[object]

# A child inherits its parent's peak memory, so the command is started by a fresh, small interpreter.
_LAUNCHER = """
import json, os, subprocess, sys, time
started = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=sys.stderr)
_, status, usage = os.wait4(child.pid, 0)
os.sync()
seconds, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
print(json.dumps([os.waitstatus_to_exitcode(status), seconds, usage.ru_maxrss, cpu]))
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    """Wall time, with a sync at the end."""
    megabytes: float
    """Peak resident memory."""
    cpu_seconds: float


def timed(command: Command, exit_code: int = 0, **popen: Any) -> Run:
    os.sync()
    done = subprocess.run([sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)], capture_output=True, **popen)
    status, seconds, peak, cpu = json.loads(done.stdout) if done.returncode == 0 else (1, 0, 0, 0)
    if status != exit_code:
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


def is_installed(peer: str, found: object) -> bool:
    """Says that a peer is left out, unless it was `found`."""
    if not found:
        print(f"{peer} is left out: it is not installed.", flush=True)
    return bool(found)


@dataclass
class Bench:
    folder: Path
    """Holds the models, which are kept between runs."""
    runs: int
    results: list[dict[str, Any]] = field(default_factory=list)
    quick: bool = False
    """Whether to cut models to a few layers, and leave out the slow peers and the rows that show how a figure grows."""

    def layers(self, count: int) -> int:
        """How many of a model's `count` layers to build."""
        return min(count, QUICK_LAYERS) if self.quick else count

    def cached(self, name: str, build: Callable[[Path], None]) -> Path:
        """A folder that is kept between runs. Its contents may depend on `quick`."""
        return cached(self.folder / (f"{name}-quick" if self.quick else name), build)

    @property
    def config(self) -> dict[str, Any]:
        """That of `model`."""
        return LLAMA_1B | {"num_hidden_layers": self.layers(LLAMA_1B["num_hidden_layers"])}

    @property
    def model(self) -> Path:
        """The 1.17B model, or a few of its layers."""
        return llama(self.folder, f"llama-{QUICK_LAYERS}-layers", **self.config) if self.quick else llama(self.folder)

    @property
    def model_by_name(self) -> Path:
        """The very weights of `model`, under an unknown model type."""

        def build(path: Path) -> None:
            (path / "config.json").write_text(json.dumps(self.config | UNKNOWN))
            os.link(self.model / "model.safetensors", path / "model.safetensors")
            copy_tokenizer(path)

        return self.cached("unknown-1.17b", build)

    @property
    def out(self) -> Path:
        """The folder that commands write into."""
        return self.folder / f"out-{os.getpid()}"

    def clear(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir(parents=True)

    def prepare(self, source: Path, cold: bool) -> None:
        """Before each timed command."""
        (evict if cold else warm)(source)

    def output(self, kind: str) -> Path:
        return self.out / ("model" + {"opennmt": ".pt", "yalm": ".yalm", "gguf": ".gguf"}.get(kind, ""))

    def command(self, kind: str, source: Path | str, *flags: object) -> Command:
        """`weightcast export KIND`, into `self.out`."""
        return [WEIGHTCAST, "export", kind, source, self.output(kind), *flags]

    def against_cp(
        self, source: Path, commands: Mapping[str, Command], *, target: str = "", cold: bool = False
    ) -> dict[str, float]:
        """Time commands that write below `self.out`, in turns with `cp` of the larger of source and output."""
        runs, source_copies, output_copies = defaultdict(list), [], defaultdict(list)

        def copy(path: Path) -> Run:
            self.clear()
            self.prepare(path, cold)
            return timed(["cp", "-rL", "--reflink=never", path, self.out / "copy"])

        for _ in range(self.runs):
            for name, command in commands.items():
                self.clear()
                self.prepare(source, cold)
                runs[name].append(timed(command))
                if size_of(self.out) > 1.01 * size_of(source):
                    output_copies[name].append(copy(kept := self.out.rename(f"{self.out}-kept")))
                    shutil.rmtree(kept)
            if len(output_copies) < len(commands):
                source_copies.append(copy(source))
        self.clear()
        ratios = {}
        for name, command in commands.items():
            run, baseline = summary(runs[name]), summary(output_copies.get(name, source_copies))
            ratios[name] = run.seconds / baseline.seconds
            figures = {"seconds": run.seconds, "cp_seconds": baseline.seconds, "cpu_seconds": run.cpu_seconds}
            ours = command[0] == WEIGHTCAST
            self.report(name, target if ours else "", times_cp=ratios[name], megabytes=run.megabytes, **figures)
        return ratios

    def export(self, name: str, kind: str, source: Path, *flags: object, target: str = "", cold: bool = False) -> float:
        """`against_cp` for one export."""
        return self.against_cp(source, {name: self.command(kind, source, *flags)}, target=target, cold=cold)[name]

    def seconds(self, name: str, target: str, command: Command, exit_code: int = 0, **popen: Any) -> None:
        """Time a command whose goal is in seconds, as it moves no weights."""
        run = summary([timed(command, exit_code, **popen) for _ in range(self.runs)])
        self.report(name, target, seconds=run.seconds, megabytes=run.megabytes)

    def report(self, name: str, target: str = "", **figures: float) -> None:
        """Print one result and keep it. `target` says what it is meant to reach."""
        self.results.append({"name": name, "target": target, **figures})
        shown = "  ".join(f"{key} {value:{'.0f' if value >= 1000 else '.4g'}}" for key, value in figures.items())
        print(f"{name:<43} {shown}" + (f"  [target: {target}]" if target else ""), flush=True)
