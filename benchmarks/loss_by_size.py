"""KL divergence against size, for files of one real model by weightcast, llama.cpp and llm-compressor.

One forward pass scores them all, on the same held-out text.
"""

from __future__ import annotations

import os
from pathlib import Path

import weightcast

from .gguf_peer import CHUNK_TOKENS, CHUNKS, Peer
from .harness import Bench, size_of
from .models import SMOLLM2
from .quantizers import peer_divergence
from .rounding import divergence, exported

AUTO, LLAMA_CPP = "weightcast: gguf --quant auto", "llama-quantize, with an importance matrix"
INT4, LLM_COMPRESSOR = "weightcast: hf --quant int4-group", "llm-compressor: int4 by GPTQ"
MIXES = ("Q4_K_M", "IQ4_XS", "Q3_K_M", "Q5_K_M", "Q6_K")


def run(bench: Bench) -> None:
    os.environ["XDG_CACHE_HOME"] = str(bench.folder / "cache")
    peer = Peer(bench.folder, SMOLLM2)
    calibration = {"calibrate": peer.text(), "calibrate_tokens": CHUNKS * CHUNK_TOKENS}
    for mix in MIXES[:1] if bench.quick else MIXES:
        theirs = peer.quantized(mix, with_imatrix=True)
        _report(bench, LLAMA_CPP, mix, theirs)
        bench.clear()
        weightcast.export(SMOLLM2, bench.output("gguf"), "gguf", quant="auto", max_size=size_of(theirs), **calibration)
        _report(bench, AUTO, mix, bench.output("gguf"))
    if bench.quick:
        return
    bench.report(INT4, **exported(bench, SMOLLM2, "hf", "int4-group", "gptq"))
    kl_divergence = peer_divergence(bench, "llm-compressor", SMOLLM2)
    bench.report(LLM_COMPRESSOR, kl_divergence=kl_divergence, megabytes=size_of(bench.out) / 1e6)


def _report(bench: Bench, series: str, mix: str, file: Path) -> None:
    bench.report(f"{series} / {mix}", kl_divergence=divergence(bench, SMOLLM2, file), megabytes=size_of(file) / 1e6)
