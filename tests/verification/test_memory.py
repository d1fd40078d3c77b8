"""--max-memory: too little is refused with the least that would do, and that is then kept to."""

import re
import subprocess
import sys

import pytest

import weightcast
from support.models import tiny

SCRIPT = """
import sys
from weightcast.cli import main
code = main()
print(open("/proc/self/status").read())
sys.exit(code)
"""


def run(*arguments):
    return subprocess.run([sys.executable, "-c", SCRIPT, *arguments], capture_output=True, text=True)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux says how much a process holds.")
@pytest.mark.parametrize("command", ["verify", "verify-text", "compare", "export"])
def test_the_least_that_is_named_is_enough(command, tmp_path):
    source, out, text = tiny(vocab_size=100_000).path, tmp_path / "out", tmp_path / "text"
    weightcast.export(source, out, "onnx", dtype="fp16")
    text.write_text("The quick brown fox jumps over the lazy dog. " * 20)
    arguments = {
        "verify": ["verify", out],
        "verify-text": ["verify", out, "--verify-text", text],
        "compare": ["compare", source, out, "--text", text],
        "export": ["export", "gguf", source, tmp_path / "out.gguf", "--quant", "q4_0", "--verify"],
    }[command]
    refused = run(*arguments, "--max-memory", "60MB")
    assert refused.returncode == 2 and not (tmp_path / "out.gguf").exists()
    least = int(re.search(r"Give it (\d+)MB", refused.stderr)[1])
    done = run(*arguments, "--max-memory", f"{least}MB")
    assert done.returncode == 0, done.stderr
    assert least / 3 < int(re.search(r"VmHWM:\s*(\d+)", done.stdout)[1]) * 1024 / 1e6 <= least
