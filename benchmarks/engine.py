"""The C++ engine on the 1.17B model, beside a native llama.cpp, a plain read of memory and numpy's sgemm."""

from __future__ import annotations

import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from safetensors import safe_open

from .engine_peer import THREADS, files_of, in_turns, report_rate, report_setting
from .harness import Bench
from .models import LLAMA_1B, llama, llama_shapes

PROMPT_FLOPS = 2 * sum(math.prod(shape) for name, shape in llama_shapes(LLAMA_1B).items() if "_proj" in name)
"""For each token. Attention and the head are left out, which understates the engine's rate."""

_SGEMM = """
import timeit, numpy
a = numpy.random.default_rng(0).random((2048, 2048), numpy.float32)
print(2 * 2048**3 / sorted(timeit.repeat(lambda: a @ a, number=1, repeat=7))[3])
"""


def run(bench: Bench) -> None:
    by_bits = {bits: files_of(llama(bench.folder), bits) for bits in (4, 8, 16)}
    read, sgemm = _read_rate(np.ones(1 << 28, np.uint32)), _sgemm_flops()
    report_setting(bench)
    bench.report("plain read of memory", gigabytes_per_second=read / 1e9)
    bench.report("numpy's sgemm", gigaflops=sgemm / 1e9)
    for bits, files in by_bits.items():
        ours, theirs = in_turns(bench, files)
        for phase, target, share in (
            ("prompt", "1.25x llama.cpp", {"of_sgemm": ours["prompt"] * PROMPT_FLOPS / sgemm}),
            ("decoding", "1.15x llama.cpp", {"of_read": ours["decoding"] * _bytes_per_token(files.yalm) / read}),
        ):
            report_rate(bench, f"{bits} bits, {phase}", ours[phase], theirs.get(phase), target, **share)


def _bytes_per_token(file: Path) -> int:
    """Every tensor but the embedding, of which a token reads one row."""
    with safe_open(file, "numpy") as tensors:
        names = [name for name in tensors.offset_keys() if not name.startswith(("model.embed.", "tokenizer."))]
        parts = [tensors.get_slice(name) for name in names]
        return sum(math.prod(part.get_shape()) * {"F32": 4, "F16": 2}.get(part.get_dtype(), 1) for part in parts)


def _read_rate(memory: np.ndarray) -> float:
    """Bytes a second. numpy's maximum is a vector loop without the GIL, over memory in huge pages."""
    with ThreadPoolExecutor(THREADS) as pool:
        start = time.perf_counter()
        list(pool.map(lambda part: [part.max() for _ in range(4)], np.array_split(memory, THREADS)))
        return 4 * memory.nbytes / (time.perf_counter() - start)


def _sgemm_flops() -> float:
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(THREADS))
    return float(subprocess.check_output([sys.executable, "-c", _SGEMM], env=os.environ | threads))
