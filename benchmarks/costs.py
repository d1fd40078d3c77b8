"""What each scheme costs two real models on 2,048 tokens, with activations rounded as a GPU rounds them."""

from __future__ import annotations

import os
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import weightcast
from weightcast.engines.forward import NumpySession
from weightcast.engines.forward.rounded import rounding_hooks

from .harness import Bench, size_of
from .models import SMOLLM2
from .quantize import PROSE

GRANITE = "ibm-granite/granite-4.0-350m"
CALIBRATION = {"calibrate": Path("/usr/share/common-licenses/Apache-2.0"), "calibrate_tokens": 1024}
"""Other text than that which is scored."""
SEQUENCES, LENGTH = 4, 512
EXPORTS = (
    ("hf", {"quant": "fp8-block"}),
    ("hf", {"quant": "fp8-static", **CALIBRATION}),
    ("hf", {"quant": "nvfp4", "rounding": "nearest", **CALIBRATION}),
    ("hf", {"quant": "fp8"}),
    ("trtllm", {"quant": "int4-group", "rounding": "nearest"}),
    ("hf", {"quant": "fp8-static", "kv_cache": "fp8", **CALIBRATION}),
    ("yalm", {"quant": "int8"}),
    ("yalm", {"quant": "int4"}),
    ("yalm", {"dtype": "fp8"}),
    ("gguf", {"quant": "q8_0"}),
    ("gguf", {"quant": "q4_0"}),
)


def run(bench: Bench) -> None:
    os.environ["XDG_CACHE_HOME"] = str(bench.folder / "cache")
    with ThreadPoolExecutor(os.cpu_count()) as pool, threadpool_limits(1, "blas"):
        for name in (SMOLLM2,) if bench.quick else (SMOLLM2, GRANITE):
            costs(bench, name, pool)


def costs(bench: Bench, name: str, pool: Executor) -> None:
    """The figures of `verify --verify-text`, but with the source run once for all the exports."""
    source = weightcast.load(name)
    tokens = source.require_tokenizer(name).encode(PROSE.read_text())
    ids = np.array(tokens[: SEQUENCES * LENGTH]).reshape(SEQUENCES, LENGTH)
    exports = EXPORTS
    if bench.quick:
        ids, exports = (
            ids[:1, :128],
            [("hf", {"quant": "fp8"}), ("yalm", {"quant": "int4"}), ("gguf", {"quant": "q8_0"})],
        )
    truths = [log_probabilities(NumpySession(source, 0, pool), row) for row in ids]
    for target, options in exports:
        bench.clear()
        out = bench.out / ("model" if target in ("hf", "trtllm") else f"model.{target}")
        if (name, options.get("quant")) == (SMOLLM2, "fp8-block"):
            continue  # Its width of 576 is not whole blocks.
        weightcast.export(source, out, target, **options)
        exported, divergence, agreement = weightcast.load(out), 0.0, 0.0
        session = NumpySession(exported, 0, pool, rounding_hooks(exported))
        for row, truth in zip(ids, truths, strict=True):
            ours = log_probabilities(session, row)
            divergence += float(np.einsum("ij,ij->i", np.exp(truth), truth - ours).mean()) / len(ids)
            agreement += float(np.mean(ours.argmax(axis=1) == truth.argmax(axis=1))) / len(ids)
        flags = " ".join(f"--{key} {value}" for key, value in options.items() if key not in CALIBRATION)
        figures = {"megabytes": size_of(bench.out) / 1e6, "kl_divergence": divergence, "top1_agreement": agreement}
        bench.report(f"{name.partition('/')[2]}, {target} {flags}", **figures)
    bench.clear()


def log_probabilities(session: NumpySession, ids: np.ndarray) -> np.ndarray:
    session.reset()
    logits = session.feed(ids.tolist(), all_logits=True)
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits
