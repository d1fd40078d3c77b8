"""llama.cpp's own way to a quantised file, and its measure of any file's KL divergence, on one real model."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import weightcast
from weightcast.calibration.sample import HELD_OUT, builtin_text
from weightcast.jobs.container import usable_cores

from .harness import WEIGHTCAST, Command, Run, timed
from .models import cached

THREADS = int(os.environ.get("WEIGHTCAST_BENCH_THREADS", usable_cores()))
CHUNK_TOKENS, CHUNKS = 512, 18
_PROGRAMS = [os.environ.get("WEIGHTCAST_BENCH_LLAMA_CPP", ""), str(Path(__file__).parents[1] / ".tools/llama.cpp/bin")]


def found_program(name: str) -> str | None:
    """From the folder WEIGHTCAST_BENCH_LLAMA_CPP if it is there, else as scripts/install-llama-cpp installs it."""
    return shutil.which(name, path=os.pathsep.join(filter(None, _PROGRAMS)))


def program(name: str) -> str:
    found = found_program(name)
    if not found:
        raise RuntimeError(f"{name} is missing. Run scripts/install-llama-cpp.")
    return found


class Peer:
    """Each step's file is kept between runs, with what the step cost."""

    def __init__(self, folder: Path, model: str) -> None:
        self.model, self.folder = model, folder / f"llama.cpp-{Path(model).name}"

    def text(self) -> Path:
        """The built-in sample as plain text, which both sides cut into the same chunks."""

        def build(path: Path) -> None:
            tokenizer = weightcast.load(self.model).require_tokenizer("--calibrate")
            sequences = builtin_text(tokenizer).sequences(tokenizer, CHUNK_TOKENS)
            (path / "text.txt").write_text("\n\n".join(map(tokenizer.decode, sequences)), encoding="utf-8")

        return cached(self.folder / "text", build) / "text.txt"

    def floats(self) -> Path:
        """weightcast writes this file, in less time and memory than llama.cpp's converter."""
        return self._step("floats", [WEIGHTCAST, "export", "gguf", self.model, "{}", "--threads", THREADS])

    def imatrix(self) -> Path:
        flags = ["-f", self.text(), "-c", CHUNK_TOKENS, "--chunks", CHUNKS, "--parse-special", "--no-ppl"]
        return self._step("imatrix", [program("llama-imatrix"), "-m", self.floats(), "-o", "{}", *flags, "-t", THREADS])

    def quantized(self, mix: str, with_imatrix: bool) -> Path:
        flags = ["--imatrix", self.imatrix()] if with_imatrix else []
        name = f"{mix}-imatrix" if with_imatrix else mix
        return self._step(name, [program("llama-quantize"), *flags, self.floats(), "{}", mix, THREADS])

    def divergence(self, file: Path) -> float:
        """From the 16-bit file, on the held-out text."""
        perplexity = [program("llama-perplexity"), "-c", CHUNK_TOKENS, "-b", CHUNK_TOKENS, "-t", THREADS]
        truth = self._step("logits", [*perplexity, "-m", self.floats(), "-f", HELD_OUT, "--kl-divergence-base", "{}"])
        command = [*perplexity, "-m", file, "--kl-divergence-base", truth, "--kl-divergence"]
        printed = subprocess.run(list(map(str, command)), capture_output=True, check=True, text=True)
        return float(re.findall(r"Mean\s+KLD:\s+(\S+)", printed.stdout + printed.stderr)[0])

    def own_divergence(self, file: Path) -> float:
        """The same for one of its own files, which is measured once."""
        kept = file.with_name("divergence")
        if not kept.exists():
            kept.write_text(str(self.divergence(file)))
        return float(kept.read_text())

    def _step(self, name: str, command: Command) -> Path:
        """The file that `command` writes in the place of "{}"."""

        def build(path: Path) -> None:
            run = timed([path / "file.gguf" if word == "{}" else word for word in command])
            (path / "cost.json").write_text(json.dumps(dataclasses.asdict(run)))

        return cached(self.folder / name, build) / "file.gguf"


def cost_of(*files: Path) -> Run:
    """That of the steps which made them: the sum of their times, and the highest peak."""
    runs = [Run(**json.loads(file.with_name("cost.json").read_text())) for file in files]
    seconds = sum(run.seconds for run in runs)
    return Run(seconds, max(run.megabytes for run in runs), sum(run.cpu_seconds for run in runs))
