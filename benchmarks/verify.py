"""`weightcast verify` against a plain export and against transformers, and its memory at a 70B model's width."""

from __future__ import annotations

import base64
import json
import os
import random
import shutil
import string
import sys
from pathlib import Path

from weightcast import load
from weightcast.calibration.sample import HELD_OUT

from .harness import WEIGHTCAST, Bench, Run, summary, timed, warm
from .lora import write_adapter
from .models import LLAMA_1B, cached, llama, llama_shapes, write_safetensors

TEXT_TOKENS = 500
TRANSFORMERS = """
import sys, torch, transformers
for folder in sys.argv[2:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        model(torch.arange(int(sys.argv[1]))[None])
    del model
"""
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
"""16 MB, nearly all of them the embedding."""
RANKS = 128_000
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
    against_a_plain_export(bench)
    on_text(bench)
    with_a_tiktoken_table(bench)
    at_70b_width(bench)


def against_a_plain_export(bench: Bench) -> None:
    source, plain = llama(bench.folder), bench.out / "plain"
    exports = {
        "fp16": ("hf", "--dtype", "fp16"),
        "fp8-block": ("hf", "--quant", "fp8-block"),
        "q4_0": ("gguf", "--quant", "q4_0"),
        "int4-group": ("hf", "--quant", "int4-group"),
        "yalm int4": ("yalm", "--quant", "int4"),
        "a LoRA": ("hf", "--lora", cached(bench.folder / "lora-16", write_adapter)),
    }
    for name, (target, *flags) in exports.items():
        bench.clear()
        timed(bench.command(target, source, *flags))
        warm(source)
        warm(bench.out)
        ours, baselines = [], []
        for _ in range(bench.runs):
            baselines.append(timed([WEIGHTCAST, "export", "hf", source, plain]))
            shutil.rmtree(plain)
            ours.append(timed([WEIGHTCAST, "verify", bench.output(target)]))
        _report(bench, f"verify 1.17B, {name}", "4x a plain export", summary(ours), summary(baselines))
    bench.clear()


def on_text(bench: Bench) -> None:
    source, out, text = llama(bench.folder), bench.output("hf"), bench.out / "text.txt"
    bench.clear()
    timed(bench.command("hf", source, "--dtype", "fp16"))
    tokenizer = load(source).require_tokenizer("verify")
    text.write_text(tokenizer.decode(tokenizer.encode(HELD_OUT.read_text("utf-8"))[:TEXT_TOKENS]), "utf-8")
    warm(source)
    warm(out)
    ours, theirs = [], []
    for _ in range(bench.runs):
        ours.append(timed([WEIGHTCAST, "verify", out, "--verify-text", text]))
        theirs.append(timed([sys.executable, "-c", TRANSFORMERS, TEXT_TOKENS, source, out]))
    _report(bench, f"verify 1.17B on {TEXT_TOKENS} tokens", "1x transformers", summary(ours), summary(theirs))
    bench.clear()


def with_a_tiktoken_table(bench: Bench) -> None:
    """WEIGHTCAST_BENCH_TIKTOKEN names Llama 3's tokenizer.model. Without it, the table is synthetic."""
    source = bench.out / "source"
    bench.clear()
    source.mkdir()
    (source / "config.json").write_text(json.dumps(LLAMA_1B | SMALL))
    write_safetensors(source / "model.safetensors", llama_shapes(LLAMA_1B | SMALL))
    real = os.environ.get("WEIGHTCAST_BENCH_TIKTOKEN")
    (source / "tokenizer.model").write_bytes(Path(real).read_bytes() if real else _tiktoken_table())
    timed(bench.command("hf", source))
    bench.seconds("verify 16 MB with a tiktoken table", "1.5 s", [WEIGHTCAST, "verify", bench.output("hf")])
    bench.clear()


def _tiktoken_table() -> bytes:
    tokens, draw = dict.fromkeys(bytes([byte]) for byte in range(256)), random.Random(0)
    while len(tokens) < RANKS:
        word = "".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 10))).encode()
        tokens |= dict.fromkeys(word[:end] for end in range(2, len(word) + 1))
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(list(tokens)[:RANKS]))


def _report(bench: Bench, name: str, target: str, ours: Run, baseline: Run) -> None:
    bench.report(
        name,
        target,
        times_baseline=ours.seconds / baseline.seconds,
        megabytes=ours.megabytes,
        seconds=ours.seconds,
        cpu_seconds=ours.cpu_seconds,
        baseline_seconds=baseline.seconds,
        baseline_megabytes=baseline.megabytes,
    )


def at_70b_width(bench: Bench) -> None:
    layer = llama(bench.folder, "llama-70b-layer", **WIDTH_70B)
    timed(bench.command("trtllm", layer, "--tp", 8, "--parallel-embedding", "vocab"))
    wide = timed([WEIGHTCAST, "verify", bench.output("trtllm")])
    bench.report("verify one layer of 70B, trtllm at tp 8", "1000 MB", megabytes=wide.megabytes, seconds=wide.seconds)
    bench.clear()
