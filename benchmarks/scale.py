"""Ten times the bytes, ten times the tensors, and the sizes at which formats and systems have their edges."""

from __future__ import annotations

import resource
import shutil
import subprocess
import sys
from pathlib import Path

from .harness import WEIGHTCAST, Bench, size_of, timed
from .models import llama

FLAGS = ("--dtype", "fp16", "--tp", 4, "--parallel-embedding", "vocab")
TEN_TIMES_THE_BYTES = {
    "hidden_size": 5120,
    "intermediate_size": 13824,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "num_hidden_layers": 40,
}
TEN_TIMES_THE_TENSORS = {
    "hidden_size": 768,
    "intermediate_size": 1536,
    "num_attention_heads": 12,
    "num_hidden_layers": 222,
}
ONE_HUGE_TENSOR = {"vocab_size": 270_000, "hidden_size": 8192, "num_hidden_layers": 1, "tie_word_embeddings": True}

# The real consumers read the last row of the embedding, which lies more than 4 GiB into its tensor.
LAST_ROWS_AGREE = """
import sys, torch, safetensors
source = safetensors.safe_open(sys.argv[1], "pt").get_slice("model.embed_tokens.weight")
checkpoint = torch.load(sys.argv[2], mmap=True, weights_only=False)
row = source.get_shape()[0] - 1
assert torch.equal(checkpoint["generator"]["weight"][row], source[row:][0].half())
"""


def run(bench: Bench) -> None:
    _many_ranks(bench)
    base = bench.export("cold cache", "trtllm", bench.model, *FLAGS, cold=True)
    if bench.quick:
        return
    _one_huge_tensor(bench)
    for name, changes in (("tensors", TEN_TIMES_THE_TENSORS), ("bytes", TEN_TIMES_THE_BYTES)):
        source = llama(bench.folder, f"llama-10x-{name}", **changes)
        label = f"ten times the {name} ({size_of(source) / 1e9:.1f} GB), cold cache"
        ratio = bench.export(label, "trtllm", source, *FLAGS, cold=True, target="256 MB")
        bench.report(f"ten times the {name}, against 1.17B", "1.2", growth=ratio / base)
        shutil.rmtree(source)


def _many_ranks(bench: Bench) -> None:
    bench.clear()
    command = [WEIGHTCAST, "export", "trtllm", bench.model, bench.out / "model", "--tp", 16]
    ranks = timed(command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)))
    _verify(bench.out / "model")
    bench.report("16 ranks, 256 open files", "256 MB", megabytes=ranks.megabytes)


def _one_huge_tensor(bench: Bench) -> None:
    source = llama(bench.folder, "llama-huge-embedding", **ONE_HUGE_TENSOR)
    for kind, out in (("hf", bench.out / "model"), ("opennmt", bench.out / "model.pt")):
        bench.clear()
        export = timed([WEIGHTCAST, "export", kind, source, out, "--dtype", "fp16"])
        _verify(out)
        bench.report(f"{kind}, one tensor of 4.1 GiB", megabytes=export.megabytes, gigabytes=size_of(out) / 1e9)
    subprocess.run([sys.executable, "-c", LAST_ROWS_AGREE, source / "model.safetensors", out], check=True)
    shutil.rmtree(source)


def _verify(out: Path) -> None:
    subprocess.run([WEIGHTCAST, "verify", out], check=True, capture_output=True)
