"""`weightcast verify` against one run of transformers, and its memory at a 70B model's width."""

from __future__ import annotations

import sys

from .harness import WEIGHTCAST, Bench, summary, timed, warm
from .models import llama

TRANSFORMERS = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.no_grad():
    model(torch.arange(64)[None])
"""
WIDTH_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "num_hidden_layers": 1,
    "tie_word_embeddings": True,
}
"""One layer of Llama 3.1 70B. The head is tied only to halve the file: the export has both matrices."""


def run(bench: Bench) -> None:
    source, out = llama(bench.folder), bench.out / "model"
    timed([WEIGHTCAST, "export", "trtllm", source, out, "--tp", 2])
    ours, theirs = [], []
    for _ in range(bench.runs):
        warm(source)
        theirs.append(timed([sys.executable, "-c", TRANSFORMERS, source]))
        warm(source)
        warm(out)
        ours.append(timed([WEIGHTCAST, "verify", out]))
    verify, baseline = summary(ours), summary(theirs)
    bench.report(
        "verify 1.17B, trtllm at tp 2",
        "1x transformers",
        times_transformers=verify.seconds / baseline.seconds,
        megabytes=verify.megabytes,
        seconds=verify.seconds,
        cpu_seconds=verify.cpu_seconds,
        transformers_seconds=baseline.seconds,
        transformers_megabytes=baseline.megabytes,
    )
    bench.clear()
    layer = llama(bench.folder, "llama-70b-layer", **WIDTH_70B)
    timed(bench.command("trtllm", layer, "--tp", 8, "--parallel-embedding", "vocab"))
    wide = timed([WEIGHTCAST, "verify", out])
    bench.report("verify one layer of 70B, trtllm at tp 8", "1000 MB", megabytes=wide.megabytes, seconds=wide.seconds)
    bench.clear()
