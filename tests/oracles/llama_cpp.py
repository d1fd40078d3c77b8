"""llama.cpp itself, as scripts/install-llama-cpp installs it: its programs, and one process of its library."""

import atexit
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

IS_ANOTHER_BUILD = bool(os.environ.get("LLAMA_CPP"))
"""That variable may name another installation, with bin/, lib/ and include/."""
PREFIX = Path(os.environ.get("LLAMA_CPP") or Path(__file__).parents[2] / ".tools" / "llama.cpp")
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


class RejectedError(Exception):
    """llama.cpp does not load or run a file."""


def program(name):
    if not (path := PREFIX / "bin" / name).exists():
        raise RuntimeError(f"{name} is missing. Run scripts/install-llama-cpp.")
    return path


def run(name, *arguments):
    command, environment = [program(name), *map(str, arguments)], os.environ | ONE_THREAD
    done = subprocess.run(command, capture_output=True, env=environment, input="", errors="replace")
    if done.returncode:
        raise RejectedError(done.stderr[-2000:])
    return done


def quantize(source, out, kind, *flags):
    run("llama-quantize", *flags, source, out, kind, 1)
    return out


def logits(file, ids, context=256, flash_attention=False, beta_fast=-1, adapter=None):
    """With an fp32 cache. llama.cpp rounds the context up to a multiple of 256."""
    file = f"{file}\t{adapter}" if adapter else file
    data = _ask("L", file, np.array(ids, "i4").tobytes(), context, flash_attention, beta_fast)
    return np.frombuffer(data, "f4").reshape(len(ids), -1)


def greedy(file, ids):
    return np.frombuffer(_ask("G", file, np.array(ids, "i4").tobytes(), 256), "i4").tolist()


def tokenize(file, text):
    """With BOS if the file asks for it, and with special tokens matched."""
    return np.frombuffer(_ask("T", file, text.encode()), "i4").tolist()


def stop_ids(file):
    return np.frombuffer(_ask("E", file, b""), "i4").tolist()


def _ask(command, file, data, context=0, flash_attention=False, beta_fast=-1):
    process, log = _server()
    log.seek(0, os.SEEK_END)
    start = log.tell()
    line = f"{command} {context} {flash_attention:d} {beta_fast} {file}\n"
    process.stdin.write(line.encode() + len(data).to_bytes(8, "little") + data)
    process.stdin.flush()
    count = process.stdout.read(8)
    if not count:
        process.wait()
        _server.cache_clear()
    if not count or (size := int.from_bytes(count, "little", signed=True)) < 0:
        log.seek(start)
        raise RejectedError(log.read().decode(errors="replace")[:2000])
    return process.stdout.read(size)


@functools.cache
def _driver():
    program("llama-quantize")
    folder = tempfile.TemporaryDirectory(prefix="weightcast-llama-cpp-")
    atexit.register(folder.cleanup)
    built, library = Path(folder.name) / "driver", PREFIX / "lib"
    flags = [
        f"-I{PREFIX / 'include'}",
        f"-L{library}",
        f"-Wl,-rpath,{library}",
        "-Wl,--allow-shlib-undefined",
        "-lllama",
    ]
    subprocess.run(["cc", Path(__file__).with_suffix(".c"), "-o", built, *flags], check=True)
    return built


@functools.cache
def _server():
    log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
    environment = os.environ | ONE_THREAD | {"GGML_NO_BACKTRACE": "1"}
    process = subprocess.Popen([_driver()], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment)
    atexit.register(process.stdin.close)
    return process, log
