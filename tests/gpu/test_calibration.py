"""`--device cuda` gives what the processor gives."""

import re
import subprocess
import sys

import numpy as np
import pytest

import weightcast
from support.models import CASES, IDS, MORE_CASES, tiny
from support.quantized import BLOCKS
from weightcast.engines.forward.layerwise import Layerwise
from weightcast.engines.forward.weights import Arithmetic, Hooks
from weightcast.tensors.arrays import to_numpy
from weightcast.tensors.dtypes import F32

SAMPLE = {"calibrate": "builtin", "calibrate_tokens": 4096}


@pytest.mark.parametrize("case", [*CASES, *MORE_CASES])
def test_the_forward_pass_gives_transformers_logits(case):
    model = tiny(case)
    run = Layerwise(weightcast.load(model.path), [list(IDS)], 2, Hooks(), Arithmetic("cuda")).run()
    logits = run.logits(slice(None))
    assert logits.is_cuda
    np.testing.assert_allclose(to_numpy(logits), model.logits(), atol=3e-4)


@pytest.mark.parametrize("case", ["llama", "mixtral"])
@pytest.mark.parametrize(
    ("target", "quant"),
    [("gguf", "q4_0"), ("gguf", "q4_k_m"), ("gguf", "iq4_xs"), ("hf", "nvfp4"), ("hf", "int4-group"), ("yalm", "int4")],
)
def test_gptq_gives_as_good_a_model(case, target, quant, monkeypatch, tmp_path):
    path = tiny(case, dtype="bfloat16", **BLOCKS).path
    source = weightcast.load(path)
    names = [name for name in source.tensors if name.endswith(("q.weight", "down.weight"))]

    def error_on(device):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / device))
        weightcast.export(path, f"{device}.{target}", target, quant=quant, device=device, verify=True, **SAMPLE)
        rounded = weightcast.load(f"{device}.{target}")
        return sum(np.square(rounded[name].numpy(F32) - source[name].numpy(F32)).sum() for name in names)

    assert error_on("cuda") == pytest.approx(error_on("cpu"), rel=0.03)


def test_a_size_is_met(tmp_path):
    path = tiny(dtype="bfloat16", **BLOCKS).path
    weightcast.export(path, "out.gguf", "gguf", quant="auto", max_size="900kB", device="cuda", verify=True, **SAMPLE)
    assert 800_000 < (tmp_path / "out.gguf").stat().st_size <= 900_000


def test_the_least_memory_that_it_names_is_enough():
    script = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
    script += "from weightcast.cli import main; main()"
    command = [sys.executable, "-c", script, "export", "gguf", tiny(**BLOCKS).path, "out.gguf", "--quant", "q4_0"]
    command += ["--calibrate", "builtin", "--device", "cuda", "--max-memory"]
    refused = subprocess.run([*command, "150MB"], capture_output=True, text=True)
    least = int(re.search(r"Give it (\d+)MB", refused.stderr)[1])
    done = subprocess.run([*command, f"{least}MB"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"VmHWM:\s*(\d+)", done.stdout)[1]) * 1024 / 1e6 < least
