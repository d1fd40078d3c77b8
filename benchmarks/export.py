"""Each target and two other converters against `cp` on the 1.17B model, cast to fp16; and the time to start."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from .harness import WEIGHTCAST, Bench, Command, timed
from .models import cached, llama

TARGET = "1.3x, 256 MB"
EXPORTS = {
    "trtllm": ("trtllm",),
    "trtllm --tp 4": ("trtllm", "--tp", 4),
    "opennmt": ("opennmt",),
    "opennmt --shards 3": ("opennmt", "--format", "safetensors", "--shards", 3),
    "yalm": ("yalm",),
    "onnx": ("onnx",),
    "hf": ("hf",),
}
RIVALS = ("CTranslate2's converter", "llama.cpp's converter")
MEMORY = Path("/dev/shm")
"""Where no disk sets the pace."""


def run(bench: Bench) -> None:
    source = llama(bench.folder)
    ours = {name: bench.command(kind, source, "--dtype", "fp16", *flags) for name, (kind, *flags) in EXPORTS.items()}
    bench.against_cp(source, ours | _other_converters(source, bench.out), target=TARGET)

    if MEMORY.is_dir():
        with tempfile.TemporaryDirectory(dir=MEMORY) as folder:
            in_memory = Bench(Path(folder), bench.runs, bench.results)
            in_memory.export("trtllm, into memory (tmpfs)", "trtllm", source, "--dtype", "fp16")

    wordy = llama(bench.folder, "llama-128k-tokens", vocab_size=128256, num_hidden_layers=2)
    tokenizer = cached(bench.folder / "tokenizer-128k", lambda path: _grow_tokenizer(source, path))
    for kind, out in (("trtllm", "model"), ("opennmt", "model.pt"), ("yalm", "model.yalm")):
        bench.clear()
        export = timed([WEIGHTCAST, "export", kind, wordy, bench.out / out, "--tokenizer", tokenizer])
        bench.report(f"{kind}, tokenizer of Llama 3's size", "400 MB", megabytes=export.megabytes)

    bench.seconds("--help", "0.2 s", [WEIGHTCAST, "--help"])
    bench.seconds("inspect", "1 s", [WEIGHTCAST, "inspect", source])


def _other_converters(source: Path, out: Path) -> dict[str, Command]:
    ctranslate2 = Path(sys.executable).with_name("ct2-transformers-converter")
    flags = ["--model", source, "--output_dir", out / "model", "--quantization", "float16", "--low_cpu_mem_usage"]
    commands: dict[str, Command] = {RIVALS[0]: [ctranslate2, *flags]}
    if script := os.environ.get("CONVERT_HF_TO_GGUF"):  # No package installs it.
        commands[RIVALS[1]] = [sys.executable, script, source, "--outfile", out / "model.gguf", "--outtype", "f16"]
    else:
        print(f"{RIVALS[1]} is left out: set CONVERT_HF_TO_GGUF to the path of its convert_hf_to_gguf.py.")
    return commands


def _grow_tokenizer(source: Path, path: Path) -> None:
    """Extend SmolLM2's tokenizer to Llama 3's 128,000 tokens and 280,147 merges."""
    spec = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = spec["model"]["vocab"]
    merges = {tuple(merge.split(" ") if isinstance(merge, str) else merge): None for merge in spec["model"]["merges"]}
    words = [word for word in vocabulary if word.isascii() and word.isalpha() and word.islower()]
    for left, right in itertools.product(words[100:], words[100:400]):
        if len(vocabulary) < 128_000:
            vocabulary.setdefault(left + right, len(vocabulary))
    splits = ((token[:cut], token[cut:]) for token in vocabulary for cut in range(1, len(token)))
    for left, right in splits:
        if len(merges) < 280_147 and left in vocabulary and right in vocabulary:
            merges[left, right] = None
    spec["model"]["merges"] = list(merges)
    (path / "tokenizer.json").write_text(json.dumps(spec, ensure_ascii=False, indent=2), encoding="utf-8")
    shutil.copy(source / "tokenizer_config.json", path)
