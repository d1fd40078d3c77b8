"""Input past each limit gets one message within 1 GB. `python -m benchmarks limits` times the same cases."""

import shutil
import subprocess
import sys

import pytest

from support.models import tiny
from support.oversized import CASES, cap_memory
from weightcast.common import limits
from weightcast.runtime_formats.torch.reader import read_torch
from weightcast.runtime_formats.torch.writer import torch_file
from weightcast.storage.local import LocalLocation


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the cap.")
@pytest.mark.parametrize("name", CASES)
def test_input_past_a_limit_is_refused(tmp_path, name):
    command = [sys.executable, "-m", "weightcast", *CASES[name].command(tmp_path / "source", tiny("llama").path)]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap_memory)
    shutil.rmtree(tmp_path / "source")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert CASES[name].message in done.stderr


def test_the_largest_vocabulary_that_is_written_into_a_pickle_can_be_read(tmp_path):
    tokens = [f"{id:x}" for id in range(limits.VOCABULARY)]
    segments = torch_file("model.pt", {"vocab": {"src": tokens, "tgt": tokens}}).segments
    data = b"".join(part if isinstance(part, bytes) else part.fill([0] * len(segments)) for part in segments)
    (tmp_path / "model.pt").write_bytes(data)
    assert read_torch(LocalLocation(tmp_path / "model.pt")) == {"vocab": {"src": tokens, "tgt": tokens}}
