"""The programs that scripts/install-tools installs, and ports for those that are servers."""

import shutil
import socket
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOOPBACK = "127.0.0.1"


def tool(name):
    found = shutil.which(name, path=ROOT / ".tools" / "pipelines" / "bin") or shutil.which(name)
    if not found:
        raise RuntimeError(f"{name} is missing. Run scripts/install-tools.")
    return found


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]
