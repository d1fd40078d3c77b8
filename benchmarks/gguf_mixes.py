"""Named mixes and `--quant auto` against llama-quantize on real models, by the KL divergence that llama.cpp measures.

WEIGHTCAST_BENCH_MODELS may name fewer models, separated by commas. It takes over an hour on two cores for all.
"""

from __future__ import annotations

import os
import statistics
from pathlib import Path

from .engine_peer import LLAMA_BENCH, peer_decoding
from .gguf_peer import CHUNK_TOKENS, CHUNKS, THREADS, Peer, cost_of, found_program, program
from .harness import Bench, Run, is_installed, timed
from .models import SMOLLM2

MODELS = (SMOLLM2, "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM2-360M-Instruct", "EleutherAI/pythia-70m")
OTHER_MIXES = ("Q3_K_M", "IQ4_XS", "Q5_K_M")


def run(bench: Bench) -> None:
    if not is_installed("llama.cpp", found_program("llama-quantize")):
        return
    if bench.quick:
        peer = Peer(bench.folder, MODELS[-1])
        _compare(bench, peer, "q4_k_m", "1x", peer.quantized("Q4_K_M", with_imatrix=False), "--quant", "q4_k_m")
        return
    for model in os.environ.get("WEIGHTCAST_BENCH_MODELS", ",".join(MODELS)).split(","):
        _on_real_model(bench, Peer(bench.folder, model))
    _against_llama_quantize(bench, bench.model)


def _on_real_model(bench: Bench, peer: Peer) -> None:
    calibration = ("--calibrate", peer.text(), "--calibrate-tokens", CHUNKS * CHUNK_TOKENS)
    plain, theirs = (peer.quantized("Q4_K_M", with_imatrix) for with_imatrix in (False, True))
    _compare(bench, peer, "q4_k_m", "1x", plain, "--quant", "q4_k_m")
    _compare(bench, peer, "q4_k_m --imatrix", "1x", theirs, "--quant", "q4_k_m", "--imatrix", peer.imatrix())
    ours = _compare(bench, peer, "q4_k_m --calibrate", "0.75x", theirs, "--quant", "q4_k_m", *calibration)
    _report_cost(bench, "  against their steps", "1x, 0.33x", ours, cost_of(peer.floats(), peer.imatrix(), theirs))
    budget = ("--quant", "auto", "--max-size", theirs.stat().st_size)
    _compare(bench, peer, "auto --calibrate", "0.5x; 0.6x for SmolLM2", theirs, *budget, *calibration)
    if is_installed("A native llama-bench", LLAMA_BENCH):
        ratios = [peer_decoding(bench.output("gguf")) / peer_decoding(theirs) for _ in range(bench.runs)]
        bench.report("  decoding", "0.95x", times_q4_k_m=statistics.median(ratios))
    for mix in OTHER_MIXES:
        _compare(bench, peer, f"{mix.lower()} --calibrate", "", peer.quantized(mix, True), "--quant", mix, *calibration)


def _compare(bench: Bench, peer: Peer, name: str, target: str, theirs: Path, *flags: object) -> Run:
    bench.clear()
    environment = os.environ | {"XDG_CACHE_HOME": str(bench.out)}  # Nothing is resumed.
    environment.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    cost = timed(bench.command("gguf", peer.model, "--threads", THREADS, *flags), env=environment)
    file = bench.output("gguf")
    kl, their_kl = peer.divergence(file), peer.own_divergence(theirs)
    figures = {"size_megabytes": file.stat().st_size / 1e6, "kl": kl, "their_kl": their_kl, "times": kl / their_kl}
    bench.report(f"{Path(peer.model).name} {name}", target, **figures)
    return cost


def _against_llama_quantize(bench: Bench, source: Path) -> None:
    """Ours starts from the checkpoint, and theirs from a 16-bit file."""
    bench.clear()
    ours = timed(bench.command("gguf", source, "--threads", THREADS, "--quant", "q4_k_m"))
    bench.clear()
    timed(bench.command("gguf", source))
    theirs = timed([program("llama-quantize"), bench.output("gguf"), bench.out / "theirs.gguf", "Q4_K_M", THREADS])
    _report_cost(bench, f"{source.name} q4_k_m", "0.25x, 256 MB", ours, theirs)


def _report_cost(bench: Bench, name: str, target: str, ours: Run, theirs: Run) -> None:
    times = {"times_seconds": ours.seconds / theirs.seconds, "times_cpu": ours.cpu_seconds / theirs.cpu_seconds}
    memory = {"megabytes": ours.megabytes, "times_memory": ours.megabytes / theirs.megabytes}
    bench.report(name, target, cpu_seconds=ours.cpu_seconds, **times, **memory)
