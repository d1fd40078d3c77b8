"""The vLLM of `scripts/install-environment vllm`, a build for CPUs. It stays on loopback, and reports nothing."""

import atexit
import functools
import os
import shlex
import signal
import socket
import subprocess
import time
from contextlib import contextmanager

from support.tools import LOOPBACK, ROOT, free_ports, lasting_folder

from ..workers import RejectedError as RejectedError
from ..workers import ask

PROGRAMS = ROOT / ".tools" / "vllm" / "bin"
FOR_A_SMALL_CPU = shlex.split(
    "--enforce-eager --max-num-seqs 1 --max-model-len 128 --kv-cache-memory-bytes 64M --gpu-memory-utilization 0.1"
)


def compute(command, ids):
    """Run the engine that a line of `vllm serve` would serve. Returns the log-probabilities and `stand_ins.FILLS`."""
    program, action, *arguments = shlex.split(command)
    assert (program, action) == ("vllm", "serve"), command
    return ask(_worker(), "engine", "compute", ([*arguments, *FOR_A_SMALL_CPU], list(ids)))


@contextmanager
def serving(command):
    """Run a line that starts with `vllm serve`, with no stand-ins, on a free port. Yields the port."""
    program, *arguments = shlex.split(command)
    assert arguments[arguments.index("--host") + 1] == LOOPBACK, command
    (port,) = free_ports(1)
    words = [PROGRAMS / program, *arguments, *FOR_A_SMALL_CPU, "--port", str(port)]
    with subprocess.Popen(words, env=_environment(), start_new_session=True) as server:
        try:
            while not _is_listening(port):
                assert server.poll() is None, "vLLM stopped."
                time.sleep(1)
            yield port
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@functools.cache
def _worker():
    words = [PROGRAMS / "python", "-c", f"from {__name__}.worker import serve; serve()"]
    worker = subprocess.Popen(words, env=_environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(worker.communicate)
    return worker


@functools.cache
def _environment():
    assert PROGRAMS.is_dir(), "Run scripts/install-environment vllm."
    home = lasting_folder()
    alias = home / "vllm-0.32.0.dist-info"  # The program asks for the version of "vllm", and this is "vllm-cpu".
    alias.mkdir()
    (alias / "METADATA").write_text("Name: vllm\nVersion: 0.32.0+cpu\n")
    return {
        "PATH": os.defpath,
        "HOME": str(home),
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(home)]),
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": LOOPBACK,
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "TORCHDYNAMO_DISABLE": "1",
        "TORCH_COMPILE_DISABLE": "1",
    }
