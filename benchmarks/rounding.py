"""What each method of rounding costs four real models in KL divergence, on held-out text with activations in floats."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import weightcast
from weightcast.calibration.sample import HELD_OUT
from weightcast.engines.forward import NumpySession

from .costs import GRANITE, log_probabilities
from .gguf_peer import Peer
from .harness import Bench, size_of
from .models import SMOLLM2

MODELS = (SMOLLM2, "HuggingFaceTB/SmolLM2-360M-Instruct", GRANITE, "EleutherAI/pythia-70m")
METHODS = ("nearest", "search", "gptq")
GOALS = {(GRANITE, "int4-group", "gptq"): "0.25x", (GRANITE, "nvfp4-wo", "gptq"): "0.38x"}
SEQUENCES, LENGTH = 4, 384


def run(bench: Bench) -> None:
    os.environ["XDG_CACHE_HOME"] = str(bench.folder / "cache")
    for model in MODELS[-1:] if bench.quick else MODELS:
        for quant in ("int4-group",) if bench.quick else ("int4-group", "nvfp4-wo"):
            found = {method: exported(bench, model, "hf", quant, method)["kl_divergence"] for method in METHODS}
            for method, own in found.items():
                goal, ratio = GOALS.get((model, quant, method), ""), own / found["nearest"]
                bench.report(f"{model}, {quant}, {method}", goal, kl_divergence=own, times_nearest=ratio)
        if not bench.quick:
            yalm_against_llama_cpp(bench, model)


def yalm_against_llama_cpp(bench: Bench, model: str) -> None:
    """Both files are run by the same forward pass."""
    file = Peer(bench.folder, model).quantized("Q4_0", with_imatrix=True)
    theirs = divergence(bench, model, file)
    bench.report(
        f"{model}, llama.cpp's Q4_0 with importance", kl_divergence=theirs, megabytes=file.stat().st_size / 1e6
    )
    ours = exported(bench, model, "yalm", "int4", "gptq")
    bench.report(f"{model}, yalm int4, gptq", "0.5x", **ours, times_q4_0=ours["kl_divergence"] / theirs)


def calibration_tokens(bench: Bench) -> int:
    return 1024 if bench.quick else 10240


def exported(bench: Bench, model: str, target: str, quant: str, method: str) -> dict[str, float]:
    bench.clear()
    data = {"calibrate": "builtin", "calibrate_tokens": calibration_tokens(bench)} if method == "gptq" else {}
    weightcast.export(model, bench.output(target), target, quant=quant, rounding=method, **data)
    return {"kl_divergence": divergence(bench, model, bench.output(target)), "megabytes": size_of(bench.out) / 1e6}


def divergence(bench: Bench, model: str, export: Path) -> float:
    """From the source, over stretches that are spread evenly through the held-out text."""
    source = weightcast.load(model)
    tokens = source.require_tokenizer(model).encode(HELD_OUT.read_text(encoding="utf-8"))
    starts = np.linspace(0, len(tokens) - LENGTH, 1 if bench.quick else SEQUENCES).astype(int)
    sequences = [np.array(tokens[start : start + LENGTH]) for start in starts]
    with ThreadPoolExecutor(os.cpu_count()) as pool, threadpool_limits(1, "blas"):

        def save_truths(folder: Path) -> None:
            for index, ids in enumerate(sequences):
                np.save(folder / f"{index}.npy", log_probabilities(NumpySession(source, 0, pool), ids))

        truths = bench.cached(f"held-out-{Path(model).name}", save_truths)
        session, total = NumpySession(weightcast.load(export), 0, pool), 0.0
        for index, ids in enumerate(sequences):
            truth = np.load(truths / f"{index}.npy")
            total += float(np.einsum("ij,ij->i", np.exp(truth), truth - log_probabilities(session, ids)).mean())
    return total / len(sequences)
