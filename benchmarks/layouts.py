"""Checkpoints that must be joined or transposed, against `cp`, and dry runs of the largest models."""

from __future__ import annotations

import argparse
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._subclasses import FakeTensorMode

from .harness import WEIGHTCAST, Bench
from .models import Shapes, cached, copy_tokenizer, write_safetensors

TARGET = "1.5x, 256 MB"
PARTS = 8
LLAMA_1B = {"dim": 2048, "n_heads": 32, "n_kv_heads": 8, "vocab_size": 49152}
LLAMA_405B = {"dim": 16384, "n_layers": 126, "n_heads": 128, "n_kv_heads": 8, "vocab_size": 128256}
LLAMA_405B |= {"rope_theta": 500000, "use_scaled_rope": True}
GPT2_LARGE = {
    "model_type": "gpt2",
    "n_embd": 1280,
    "n_head": 20,
    "n_positions": 1024,
    "vocab_size": 50257,
}

Save = Callable[[Path, Shapes, torch.dtype, dict[str, Any]], None]
"""Writes tensors of some shapes and a dtype as a torch file: under "model", if more is to be saved beside them."""


def run(bench: Bench) -> None:
    layers = bench.layers(12)
    meta = LLAMA_1B | {"n_layers": bench.layers(22)}
    resharded = {
        "8 Meta parts": bench.cached("meta-1.2b", lambda path: _meta(path, meta, 5632, _save_noise)),
        "8 metaseq parts": bench.cached("metaseq-0.7b", lambda path: _metaseq(path, layers, 2048, 32, _save_noise)),
    }
    for name, source in resharded.items():
        bench.export(f"{name} to trtllm --tp 2", "trtllm", source, "--tp", 2, target=TARGET)
    gpt2 = bench.cached("gpt2-large", lambda path: _gpt2(path, bench.layers(36)))
    bench.export("GPT-2 large, transposed, to trtllm", "trtllm", gpt2, "--dtype", "fp16", target=TARGET)
    if bench.quick:
        return

    hollow: dict[str, Callable[[Path], None]] = {
        "OPT-175B": lambda path: _metaseq(path, 96, 12288, 96, _save_holes),
        "OPT-175B-992-files": lambda path: _metaseq(path, 96, 12288, 96, _save_holes, shards=124),
        "Llama-3.1-405B": lambda path: _meta(path, LLAMA_405B, 53248, _save_holes),
    }
    for name, build in hollow.items():
        source = cached(bench.folder / f"sparse-{name}", build)
        bench.seconds(f"--dry-run of {name}", "5 s", bench.command("trtllm", source, "--tp", 8, "--dry-run"))
        bench.seconds(f"inspect of {name}", "1 s", [WEIGHTCAST, "inspect", source])


def _meta(path: Path, params: dict[str, Any], width: int, save: Save) -> None:
    hidden = params["dim"]
    keys = hidden // params["n_heads"] * params["n_kv_heads"]
    layer = {
        "attention.wq": (hidden // PARTS, hidden),
        **dict.fromkeys(("attention.wk", "attention.wv"), (keys // PARTS, hidden)),
        "attention.wo": (hidden, hidden // PARTS),
        **dict.fromkeys(("feed_forward.w1", "feed_forward.w3"), (width // PARTS, hidden)),
        "feed_forward.w2": (hidden, width // PARTS),
        **dict.fromkeys(("attention_norm", "ffn_norm"), (hidden,)),
    }
    shapes = {"norm": (hidden,), **dict.fromkeys(("tok_embeddings", "output"), (params["vocab_size"] // PARTS, hidden))}
    shapes |= {f"layers.{index}.{name}": shape for index in range(params["n_layers"]) for name, shape in layer.items()}
    weights = {f"{name}.weight": shape for name, shape in shapes.items()}
    for part in range(PARTS):
        save(path / f"consolidated.{part:02}.pth", weights, torch.bfloat16, {})
    (path / "params.json").write_text(json.dumps(params))


def _metaseq(path: Path, layers: int, hidden: int, heads: int, save: Save, shards: int = 1) -> None:
    """One flat tensor for each layer. The shards of a part are links to one file."""
    lengths = {"flat_param_0": (50272 // PARTS + 2052) * hidden}
    layer = (12 * hidden**2 + 7 * hidden) // PARTS + 6 * hidden
    lengths |= {f"decoder.layers.{index}.flat_param_0": layer for index in range(layers)}
    shapes = {key: (-(-length // shards),) for key, length in lengths.items()}
    sizes = {"layers": layers, "embed_dim": hidden, "ffn_embed_dim": 4 * hidden, "attention_heads": heads}
    cfg = {"model": argparse.Namespace(**{f"decoder_{key}": size for key, size in sizes.items()}, activation_fn="relu")}
    for part in range(PARTS):
        first, *others = (path / f"reshard-model_part-{part}-shard{shard}.pt" for shard in range(shards))
        save(first, shapes, torch.float16, {"cfg": cfg})
        for other in others:
            os.link(first, other)


def _gpt2(path: Path, layers: int) -> None:
    hidden = GPT2_LARGE["n_embd"]
    layer = {"attn.c_attn": (hidden, 3 * hidden), "attn.c_proj": (hidden, hidden), "ln_1": (hidden,), "ln_2": (hidden,)}
    layer |= {"mlp.c_fc": (hidden, 4 * hidden), "mlp.c_proj": (4 * hidden, hidden)}
    modules = {f"h.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    shapes = {"wte.weight": (GPT2_LARGE["vocab_size"], hidden), "wpe.weight": (GPT2_LARGE["n_positions"], hidden)}
    for name, shape in (modules | {"ln_f": (hidden,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    write_safetensors(path / "model.safetensors", shapes)
    (path / "config.json").write_text(json.dumps(GPT2_LARGE | {"n_layer": layers}))
    copy_tokenizer(path)


def _save_noise(file: Path, shapes: Shapes, dtype: torch.dtype, beside: dict[str, Any]) -> None:
    """The parts' norms agree. Their matrices start with another value, since equal parts are refused as one twice."""
    longest = max(map(math.prod, shapes.values()))
    noise = (0.02 * torch.randn(longest, generator=torch.Generator().manual_seed(0))).to(dtype)
    state = {name: noise[: math.prod(shape)].view(shape).clone() for name, shape in shapes.items()}
    for name, values in state.items():
        if "norm" not in name:
            values.view(-1)[0] = torch.rand(())
    torch.save({"model": state, **beside} if beside else state, file)


def _save_holes(file: Path, shapes: Shapes, dtype: torch.dtype, beside: dict[str, Any]) -> None:
    """A sparse file of the full size, which takes next to no space."""
    with FakeTensorMode():
        state = {name: torch.empty(shape, dtype=dtype) for name, shape in shapes.items()}
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save({"model": state, **beside} if beside else state, file)
