"""Running `trtllm-build`, so that an engine folder appears whole or not at all."""

from __future__ import annotations

import fnmatch
import importlib.metadata
import itertools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import InputError, StorageError, listing
from ..jobs.destinations.overwrite import CLUTTER, STAGING
from ..jobs.destinations.workspace import Workspace
from ..runtime_formats.text import json_bytes, parse_json
from ..storage import disk

PROGRAM = "trtllm-build"
IMAGE = "nvcr.io/nvidia/tensorrt-llm/release:1.2.1"
_FOLDER_FLAGS = ("--checkpoint_dir", "--output_dir")
_FOLLOW_LENGTH = ("--max_input_len", "--max_num_tokens")
_PATH_FLAGS = (
    "--lora_dir",
    "--model_config",
    "--build_config",
    "--model_cls_file",
    "--input_timing_cache",
    "--output_timing_cache",
    "--visualize_network",
)
_ENGINE_FILES = ("config.json", "rank*.engine", "rank*_managed_weights.safetensors", "lora", "serve.yaml")


@dataclass(frozen=True)
class Build:
    checkpoint: Path
    engine: Path
    ranks: int
    defaults: Mapping[str, object]
    """Values by the builder's flags."""
    passed: Sequence[str]
    """The user's further arguments, which beat the defaults."""
    companions: Mapping[str, bytes]
    """The files to put beside the engines."""
    model_type: str
    """The server reads the engine's config.json as a Hugging Face config too, and stops if that names no family."""

    def __post_init__(self) -> None:
        for flag in _FOLDER_FLAGS:
            if self.passes(flag):
                raise InputError(f"{flag} is set by CHECKPOINT and ENGINE_DIR. Leave it out after `--`.")

    def passes(self, flag: str) -> bool:
        """The builder also takes a flag's first letters."""
        names = (argument.partition("=")[0] for argument in self.passed)
        return any(len(name) > 2 and flag.startswith(name) for name in names)

    @property
    def settings(self) -> dict[str, object]:
        stale = _FOLLOW_LENGTH if self.passes("--max_seq_len") else ()
        return {flag: value for flag, value in self.defaults.items() if not self.passes(flag) and flag not in stale}

    def value_of(self, flag: str) -> str | None:
        """What the builder is given for a flag, by us or by the user."""
        words = [word for argument in self.arguments(self.engine) for word in argument.split("=", 1)]
        values = [value for name, value in itertools.pairwise(words) if len(name) > 2 and flag.startswith(name)]
        return values[-1] if values else None

    @property
    def weight_bytes(self) -> list[int]:
        return [(self.checkpoint / f"rank{rank}.safetensors").stat().st_size for rank in range(self.ranks)]

    def arguments(self, output: Path) -> list[str]:
        """Paths are absolute, as the builder runs in a folder of its own: it leaves its timing cache where it runs."""
        folders = dict(zip(_FOLDER_FLAGS, (self.checkpoint.absolute(), output.absolute()), strict=True))
        own = [str(word) for pair in (folders | self.settings).items() for word in pair]
        return [*own, *_with_absolute_paths(self.passed)]

    def find_program(self) -> str:
        with suppress(importlib.metadata.PackageNotFoundError):
            release = importlib.metadata.version("tensorrt_llm")
            if [int(part) for part in re.findall(r"\d+", release)[:2]] >= [1, 3]:
                source, served = shlex.quote(str(self.checkpoint)), shlex.quote(f"{self.checkpoint}-hf")
                raise InputError(
                    f"TensorRT-LLM {release} is installed, and release 1.3 removed {PROGRAM}. It serves Hugging Face "
                    f"folders instead: run `weightcast export hf {source} {served}`, then `trtllm-serve {served}`. "
                    f"To build an engine, use the image {IMAGE}."
                )
        program = shutil.which(PROGRAM) or shutil.which(PROGRAM, path=sysconfig.get_path("scripts"))
        if program is None:
            raise InputError(
                f"{PROGRAM} is not installed. On a machine with an NVIDIA GPU, run pip install '.[trtllm]' in a clone "
                f"of weightcast, or use the image {IMAGE}. --dry-run prints the command to run there."
            )
        return os.path.abspath(program)

    def replaced(self, force: bool) -> list[str]:
        """The files of an earlier engine that must go, its config first. Nothing else is ever replaced."""
        if self.checkpoint.resolve() in (self.engine.resolve(), *self.engine.resolve().parents):
            raise InputError(f"{self.engine} lies in the checkpoint, which is never written to. Choose another folder.")
        if not self.engine.exists():
            return []
        if not self.engine.is_dir():
            raise InputError(f"{self.engine} is a file, but an engine is a folder. Choose another name.")
        names = sorted(set(os.listdir(self.engine)) - CLUTTER, key=lambda name: name != "config.json")
        patterns = (*_ENGINE_FILES, *self.companions) if "rank0.engine" in names else ()
        if foreign := [name for name in names if not any(fnmatch.fnmatchcase(name, each) for each in patterns)]:
            raise InputError(
                f"{self.engine} holds {listing(sorted(foreign))}, which a build would not write. "
                "Not even --force replaces such files: choose another folder, or move them away."
            )
        if names and not force:
            raise InputError(f"{self.engine} already holds an engine. Add --force to replace it.")
        return names

    def run(self, program: str, force: bool, log: Callable[[str], None]) -> None:
        """A folder that exists may be a mount point, so it is staged inside itself."""
        engine = self.engine.resolve()
        inside = engine.is_dir()
        workspace = Workspace(engine / STAGING if inside else engine.with_name(f".{engine.name}{STAGING}"), str(engine))
        try:
            with disk.writing(engine):
                workspace.acquire()
                workspace.resume(None)
                workspace.old.mkdir()
            self._build(program, workspace, log)
            with disk.writing(engine):
                self._complete(workspace.new)
                moves = [(engine / name, workspace.old / name) for name in self.replaced(force)]
                built = sorted(os.listdir(workspace.new), key=lambda name: name == "config.json")
                moves += [(workspace.new / name, engine / name) for name in built]
                workspace.move(moves if engine.is_dir() else [(workspace.new, engine)])
        finally:
            workspace.release(keep=False)

    def _build(self, program: str, workspace: Workspace, log: Callable[[str], None]) -> None:
        scratch = workspace.old / "scratch"
        scratch.mkdir()
        status = _stream([program, *self.arguments(workspace.new)], scratch, log)
        expected = ["config.json", *(f"rank{rank}.engine" for rank in range(self.ranks))]
        missing = [name for name in expected if not (workspace.new / name).is_file()]
        if status or missing:
            cause = f"failed with exit status {status}" if status else f"wrote no {listing(missing)}"
            raise StorageError(f"{PROGRAM} {cause}; its log says why. {self.engine} was not changed.")

    def _complete(self, folder: Path) -> None:
        config = folder / "config.json"
        values = parse_json(config.read_bytes(), f"The config.json that {PROGRAM} wrote")
        config.write_bytes(json_bytes({**values, "model_type": self.model_type}))
        for name, data in self.companions.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
        for file in filter(Path.is_file, folder.rglob("*")):
            with disk.opened(file, os.O_RDONLY) as descriptor:
                disk.sync(descriptor)


def _with_absolute_paths(arguments: Sequence[str]) -> Iterator[str]:
    flag = ""
    for argument in arguments:
        if argument.startswith("--"):
            flag, equals, value = argument.partition("=")
            yield f"{flag}={os.path.abspath(value)}" if equals and flag in _PATH_FLAGS else argument
        else:
            yield os.path.abspath(argument) if flag in _PATH_FLAGS else argument


def _stream(command: Sequence[str], folder: Path, log: Callable[[str], None]) -> int:
    """Run a command in a process group of its own, so that an interruption ends its workers too."""
    with subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            for line in process.stdout or ():
                log(line.rstrip("\n"))
            return process.wait()
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
