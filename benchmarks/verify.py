"""`weightcast verify` against a plain export and against transformers, and its memory at a 70B model's width."""

from __future__ import annotations

import base64
import importlib.util
import json
import os
import random
import shutil
import string
import sys
from pathlib import Path

from weightcast import load
from weightcast.calibration.sample import HELD_OUT

from .harness import WEIGHTCAST, Bench, Run, is_installed, summary, timed, warm
from .lora import adapter
from .models import LLAMA_1B, llama, llama_shapes, write_safetensors

TEXT_TOKENS = 500
QUICK_EXPORTS = 3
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
    if is_installed("transformers", importlib.util.find_spec("transformers")):
        on_text(bench)
    with_a_tiktoken_table(bench)
    if not bench.quick:
        at_70b_width(bench)


def against_a_plain_export(bench: Bench) -> None:
    exports = {
        "fp16": ("hf", "--dtype", "fp16"),
        "fp8-block": ("hf", "--quant", "fp8-block"),
        "q4_0": ("gguf", "--quant", "q4_0"),
        "bf16": ("hf",),
        "q4_k_m": ("gguf", "--quant", "q4_k_m"),
        "int4-group": ("hf", "--quant", "int4-group"),
        "yalm int4": ("yalm", "--quant", "int4"),
        "a LoRA": ("hf", "--lora", adapter(bench)),
    }
    for name, (target, *flags) in list(exports.items())[: QUICK_EXPORTS if bench.quick else None]:
        bench.clear()
        timed(bench.command(target, bench.model, *flags))
        time_verify(bench, name, bench.output(target))
    bench.clear()


def time_verify(bench: Bench, name: str, export: Path) -> None:
    warm(bench.model)
    warm(export)
    ours, baselines = [], []
    for _ in range(bench.runs):
        baselines.append(timed([WEIGHTCAST, "export", "hf", bench.model, bench.out / "plain"]))
        shutil.rmtree(bench.out / "plain")
        ours.append(timed([WEIGHTCAST, "verify", export]))
    _report(bench, f"verify, {name}", "4x a plain export", summary(ours), summary(baselines))


def on_text(bench: Bench) -> None:
    source, out, text = bench.model, bench.output("hf"), bench.out / "text.txt"
    bench.clear()
    timed(bench.command("hf", source, "--dtype", "fp16"))
    tokenizer = load(source).require_tokenizer("verify")
    text.write_text(tokenizer.decode(tokenizer.encode(HELD_OUT.read_text("utf-8"))[:TEXT_TOKENS]), "utf-8")
    warm(source)
    warm(out)
    commands = {"verify": ["verify", out, "--verify-text", text], "compare": ["compare", source, out, "--text", text]}
    ours: dict[str, list[Run]] = {name: [] for name in commands}
    theirs = []
    for _ in range(bench.runs):
        for name, command in commands.items():
            ours[name].append(timed([WEIGHTCAST, *command]))
        theirs.append(timed([sys.executable, "-c", TRANSFORMERS, TEXT_TOKENS, source, out]))
    for name, runs in ours.items():
        _report(bench, f"{name} on {TEXT_TOKENS} tokens", "1x transformers", summary(runs), summary(theirs))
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
