"""What tests take from the machine: the programs of scripts/install-tools, free ports and temporary folders."""

import atexit
import os
import shutil
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOOPBACK = "127.0.0.1"


def tool(name):
    found = shutil.which(name, path=ROOT / ".tools" / "pipelines" / "bin") or shutil.which(name)
    if not found:
        raise RuntimeError(f"{name} is missing. Run scripts/install-tools.")
    return found


def converter_script():
    """llama.cpp's convert_hf_to_gguf.py. CONVERT_HF_TO_GGUF names another release of it than the pinned one."""
    script = Path(os.environ.get("CONVERT_HF_TO_GGUF") or ROOT / ".tools/llama.cpp-converter/convert_hf_to_gguf.py")
    if not script.exists():
        raise RuntimeError(f"{script} is missing. Run scripts/install-llama-cpp-converter.")
    return script


def missing_oracle(reason):
    """Skip a test whose oracle this machine lacks. CI installs all that it asks for, so there the test fails."""
    import pytest

    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def lasting_folder():
    """An empty folder for what tests share. It is removed when the process ends."""
    folder = tempfile.mkdtemp(prefix="weightcast-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def made_once(name, make):
    """A folder that `make(folder)` has filled, once for all the processes of a test run."""
    import fcntl  # Windows lacks it, and runs the tests that need no oracle.

    root = Path(os.environ["WEIGHTCAST_TEST_RUN"])
    folder, done = root / name, root / f"{name}.done"
    with open(root / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            folder.mkdir(exist_ok=True)
            make(folder)
            done.touch()
    return folder


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]
