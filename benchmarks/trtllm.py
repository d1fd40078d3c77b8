"""TensorRT-LLM exports at tp 4 of sources that must be taken apart first: fused heads, and stacked experts."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .harness import Bench
from .models import Shapes, copy_tokenizer, write_safetensors

TARGET = "1.3x, 256 MB"
HIDDEN, VOCABULARY = 2048, 49152
SIZES = {"torch_dtype": "bfloat16", "hidden_size": HIDDEN, "vocab_size": VOCABULARY, "max_position_embeddings": 2048}


def run(bench: Bench) -> None:
    for name, source in (("qkv head by head", _pythia(bench)), ("stacked experts", _granite_moe(bench))):
        bench.export(f"trtllm --tp 4, {name}", "trtllm", source, "--tp", 4, "--dtype", "fp16", target=TARGET)


def _pythia(bench: Bench) -> Path:
    """The sizes of Pythia 1B."""
    layers = bench.layers(16)
    config = {
        "model_type": "gpt_neox",
        "num_hidden_layers": layers,
        "num_attention_heads": 8,
        "intermediate_size": 8192,
    }
    layer = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        "attention.query_key_value": (3 * HIDDEN, HIDDEN),
        "attention.dense": (HIDDEN, HIDDEN),
        "mlp.dense_h_to_4h": (8192, HIDDEN),
        "mlp.dense_4h_to_h": (HIDDEN, 8192),
    }
    modules = {f"gpt_neox.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    shapes = dict.fromkeys(("gpt_neox.embed_in.weight", "embed_out.weight"), (VOCABULARY, HIDDEN))
    for name, shape in (modules | {"gpt_neox.final_layer_norm": (HIDDEN,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return _model(bench, "gpt-neox-1b", config, shapes)


def _granite_moe(bench: Bench) -> Path:
    """1.1B parameters, with the 32 experts of width 512 that Granite 3's 1B has."""
    layers = bench.layers(8)
    config = {
        "model_type": "granitemoe",
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    config |= {"intermediate_size": 512, "num_local_experts": 32, "num_experts_per_tok": 8}
    layer = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        **{f"self_attn.{name}_proj": (HIDDEN if name in "qo" else 512, HIDDEN) for name in "qkvo"},
        "block_sparse_moe.router.layer": (32, HIDDEN),
        "block_sparse_moe.input_linear": (32, 1024, HIDDEN),
        "block_sparse_moe.output_linear": (32, HIDDEN, 512),
    }
    shapes = {f"model.layers.{index}.{name}.weight": shape for index in range(layers) for name, shape in layer.items()}
    ends = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (VOCABULARY, HIDDEN))
    return _model(bench, "granite-moe-1.1b", config, shapes | ends | {"model.norm.weight": (HIDDEN,)})


def _model(bench: Bench, name: str, config: dict[str, Any], shapes: Shapes) -> Path:
    def build(path: Path) -> None:
        (path / "config.json").write_text(json.dumps(SIZES | config))
        write_safetensors(path / "model.safetensors", shapes)
        copy_tokenizer(path)

    return bench.cached(name, build)
