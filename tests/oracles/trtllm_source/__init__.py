"""TensorRT-LLM's own Python as an oracle, given its source tree in TENSORRT_LLM_SOURCE.

Its config classes, weight loaders, graph builder and option parsers run unchanged in one worker process, which has the
transformers 4.57 that it pins. The other modules here run in that process, and stand in for its compiled parts.
"""

import atexit
import functools
import os
import shlex
import subprocess
from pathlib import Path

from ..workers import RejectedError as RejectedError
from ..workers import ask

_TESTS = Path(__file__).parents[2]


def needs_source():
    """The mark of every test that uses this oracle. Such a test runs only where TENSORRT_LLM_SOURCE is set."""
    import pytest

    return pytest.mark.trtllm_source


def build(line, sm=90, tolerated=()):
    """Run a `trtllm-build` line for a GPU of that generation, and return the engine's folder.

    A missing, unused or misshapen tensor fails it, unless the loader's warning holds one of the `tolerated` words.
    """
    words = shlex.split(line)
    call("builder", "build", words, sm, tolerated)
    return Path(words[words.index("--output_dir") + 1])


def logits(engine, ids, windows=()):
    """What the graphs of the last build compute, with the server's list of attention windows."""
    return call("runtime", "logits", engine, list(ids), list(windows))


def serve(line):
    """Take a `trtllm-serve` line as far as the start of the executor, and return the settings that it arrives at."""
    return call("server", "serve", shlex.split(line))


def load_in_pytorch_backend(folder, tp=1):
    """Load a Hugging Face folder on each rank, and return the name of the model's class."""
    return call("pytorch_backend", "load", str(folder), tp)


def pytorch_logits(folder, ids, tp=1, windows=()):
    """What the PyTorch backend's model class computes from a Hugging Face folder."""
    return call("pytorch_backend", "logits", str(folder), list(ids), tp, list(windows))


def ranges_used():
    """For each calibrated scale that the last logits met: what it scales, and the share of its range that was used."""
    return call("ranges", "used")


def call(module, function, *arguments):
    """Call a function of a module of this package in the worker."""
    return ask(_worker(), module, function, arguments)


@functools.cache
def _worker():
    environment = _TESTS.parent / ".venv-modelopt"
    bytecode = f"pycache_prefix={environment / 'bytecode'}"  # so that nothing is written into the source tree
    source = os.path.abspath(os.environ["TENSORRT_LLM_SOURCE"])
    worker = subprocess.Popen(
        [environment / "bin/python", "-X", bytecode, "-m", f"{__name__}.worker", source],
        env=os.environ
        | {"PYTHONPATH": str(_TESTS), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
        | {"HF_MODULES_CACHE": str(environment / "model-code")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(worker.communicate)
    return worker
