"""`weightcast run` on the C++ engine, beside a native llama.cpp, a plain read of memory and numpy's sgemm."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from weightcast.engines.native import available_kernels

from .engine_peer import THREADS, compare
from .harness import Bench
from .models import SMOLLM2

_SGEMM = """
import timeit, numpy
a = numpy.random.default_rng(0).random((2048, 2048), numpy.float32)
print(2 * 2048**3 / sorted(timeit.repeat(lambda: a @ a, number=1, repeat=7))[3])
"""


def run(bench: Bench) -> None:
    bench.report(f"{THREADS} threads, {available_kernels()[0]}")
    bench.report("plain read of memory", gigabytes_per_second=_read_rate(np.ones(1 << 28, np.uint32)) / 1e9)
    bench.report("numpy's sgemm", gigaflops=_sgemm_flops() / 1e9)
    for source in (SMOLLM2,) if bench.quick else (bench.model, "HuggingFaceTB/SmolLM2-360M-Instruct"):
        for bits in (16, 8, 4):
            compare(bench, source, bits)


def _read_rate(memory: np.ndarray) -> float:
    """Bytes a second. numpy's maximum is a vector loop without the GIL, over memory in huge pages."""
    with ThreadPoolExecutor(THREADS) as pool:
        start = time.perf_counter()
        list(pool.map(lambda part: [part.max() for _ in range(4)], np.array_split(memory, THREADS)))
        return 4 * memory.nbytes / (time.perf_counter() - start)


def _sgemm_flops() -> float:
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(THREADS))
    return float(subprocess.check_output([sys.executable, "-c", _SGEMM], env=os.environ | threads))
