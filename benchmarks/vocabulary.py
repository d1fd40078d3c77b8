"""The memory of every target, and of its `verify`, with a tokenizer of Gemma's size and with a tenth of that."""

from __future__ import annotations

import json
import random
import string
from pathlib import Path
from typing import Any

from .harness import WEIGHTCAST, Bench, Run, timed
from .models import LLAMA_1B, UNKNOWN, cached, llama_shapes, write_safetensors

TOKENS, ADDED_TOKENS = 262_144, 6_415
"""Those of Gemma 3."""
WIDTH = {"hidden_size": 1152, "num_attention_heads": 4, "num_hidden_layers": 2, "tie_word_embeddings": True}
TARGETS = ("hf", "trtllm", "yalm", "gguf", "opennmt", "onnx")
SCRIPTS = {
    string.ascii_lowercase: 6,
    "".join(map(chr, range(0x430, 0x450))): 2,
    "".join(map(chr, range(0x915, 0x939))): 1,
    "".join(map(chr, range(0x4E00, 0x4E40))): 1,
}
"""Latin, Cyrillic, Devanagari and Chinese letters, each with its share of the words."""


def run(bench: Bench) -> None:
    rows = [*((target, target, {}) for target in TARGETS), ("by name", "hf", UNKNOWN)]
    for name, target, changes in rows[:1] if bench.quick else rows:
        export, verify = _measure(bench, target, _model(bench.folder, 1, changes))
        figures = {"megabytes": export.megabytes, "seconds": export.seconds}
        figures |= {"verify_megabytes": verify.megabytes, "verify_seconds": verify.seconds}
        if not bench.quick:
            export, verify = _measure(bench, target, _model(bench.folder, 10, changes))
            figures |= {"tenth_megabytes": export.megabytes, "tenth_verify_megabytes": verify.megabytes}
        bench.report(f"262,144 tokens, {name}", "256 MB, verify 384 MB", **figures)


def _measure(bench: Bench, target: str, source: Path) -> tuple[Run, Run]:
    bench.clear()
    return timed(bench.command(target, source)), timed([WEIGHTCAST, "verify", bench.output(target)])


def _model(folder: Path, divisor: int, changes: dict[str, Any]) -> Path:
    config = LLAMA_1B | WIDTH | changes | {"vocab_size": TOKENS // divisor}

    def build(path: Path) -> None:
        (path / "config.json").write_text(json.dumps(config))
        write_safetensors(path / "model.safetensors", llama_shapes(config))
        tokenizer = _tokenizer(TOKENS // divisor, ADDED_TOKENS // divisor)
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<bos>", "eos_token": "<eos>"}
        decoder = {token["id"]: {k: v for k, v in token.items() if k != "id"} for token in tokenizer["added_tokens"]}
        files = {"tokenizer.json": tokenizer, "tokenizer_config.json": settings | {"added_tokens_decoder": decoder}}
        for name, contents in files.items():
            (path / name).write_text(json.dumps(contents, ensure_ascii=False, indent=2), encoding="utf-8")

    return cached(folder / f"vocabulary-{config['model_type']}-{config['vocab_size']}", build)


def _tokenizer(size: int, added_count: int) -> dict[str, Any]:
    """Sentencepiece-style BPE over random words. Like Gemma's it has emoji, which make its text wide in Python."""
    added = ["<unk>", "<bos>", "<eos>", *(f"<unused{number}>" for number in range(added_count - 3))]
    letters = [*"▁🙂", *"".join(SCRIPTS)]
    tokens = dict.fromkeys([*added, *(f"<0x{byte:02X}>" for byte in range(256)), *letters])
    first_word, draw = len(tokens), random.Random(0)
    while len(tokens) < size:
        [script] = draw.choices(list(SCRIPTS), list(SCRIPTS.values()))
        word = draw.choice(["", "▁"]) + "".join(draw.choices(script, k=draw.randint(2, 10)))
        tokens |= dict.fromkeys(word[:end] for end in range(2, len(word) + 1))
    vocabulary = {token: id for id, token in enumerate(list(tokens)[:size])}
    splits = (
        (token[:cut], token[cut:]) for token in list(vocabulary)[first_word:] for cut in range(len(token) - 1, 0, -1)
    )
    merges = [pair for pair in splits if pair[0] in vocabulary and pair[1] in vocabulary]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    unmark = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    return {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": text, **flags, "special": id < 3} for id, text in enumerate(added)],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": None,
        "post_processor": None,
        "decoder": {"type": "Sequence", "decoders": [unmark, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": vocabulary,
            "merges": merges,
        },
    }
