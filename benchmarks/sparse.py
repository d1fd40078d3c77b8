"""The largest models in their real shapes, as sparse files that take no space. They serve whatever reads no weights."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .models import LLAMA_1B, Shapes, cached, copy_tokenizer, llama_shapes

Entry = tuple[str, str, tuple[int, ...]]
"""A tensor's name, dtype and shape."""

SHARD_BYTES, KIMI_SHARD_BYTES = 4 * 10**9, 17 * 10**9
"""The sizes of Qwen's published files, and of Kimi K2's."""
ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}

LLAMA_405B = LLAMA_1B | {
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
QWEN3_235B = LLAMA_1B | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 151936,
    "rms_norm_eps": 1e-6,
}
KIMI_K2 = LLAMA_1B | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "kimi_k2",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 384,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "vocab_size": 163840,
    "rms_norm_eps": 1e-6,
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}


def llama_405b(folder: Path) -> Path:
    return _sparse(folder / "sparse-llama-405b", LLAMA_405B, _plain(llama_shapes(LLAMA_405B)))


def qwen3_235b(folder: Path, name: str, **changes: Any) -> Path:
    config = QWEN3_235B | changes
    return _sparse(folder / name, config, qwen3_moe_tensors(config))


def kimi_k2(folder: Path, name: str, **changes: Any) -> Path:
    """In FP8 with a scale for each block, as it is published."""
    config = KIMI_K2 | changes
    return _sparse(folder / name, config, _kimi(config), KIMI_SHARD_BYTES)


def qwen3_moe_tensors(config: Mapping[str, Any]) -> Iterator[Entry]:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    attention = {"q_proj": (queries, hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden)}
    attention |= {"o_proj": (hidden, queries), "q_norm": (head,), "k_norm": (head,)}
    yield from _plain(_ends(config))
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield from _plain(_norms(layer, hidden) | _weights(f"{layer}.self_attn", attention))
        yield f"{layer}.mlp.gate.weight", "BF16", (config["num_experts"], hidden)
        for expert in range(config["num_experts"]):
            yield from _plain(_mlp(f"{layer}.mlp.experts.{expert}", hidden, config["moe_intermediate_size"]))


def _kimi(config: Mapping[str, Any]) -> Iterator[Entry]:
    hidden, heads, experts = config["hidden_size"], config["num_attention_heads"], config["n_routed_experts"]
    plain, rotary, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    attention = {
        "q_a_proj": (q_rank, hidden),
        "q_b_proj": (heads * (plain + rotary), q_rank),
        "kv_a_proj_with_mqa": (kv_rank + rotary, hidden),
        "kv_b_proj": (heads * (plain + value), kv_rank),
        "o_proj": (hidden, heads * value),
    }
    latent_norms = {"q_a_layernorm": (q_rank,), "kv_a_layernorm": (kv_rank,)}
    yield from _plain(_ends(config))
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield from _plain(_norms(layer, hidden) | _weights(f"{layer}.self_attn", latent_norms))
        yield from _in_fp8(_weights(f"{layer}.self_attn", attention))
        if index < config["first_k_dense_replace"]:
            yield from _in_fp8(_mlp(f"{layer}.mlp", hidden, config["intermediate_size"]))
            continue
        yield f"{layer}.mlp.gate.weight", "BF16", (experts, hidden)
        yield f"{layer}.mlp.gate.e_score_correction_bias", "F32", (experts,)
        for expert in ("shared_experts", *(f"experts.{number}" for number in range(experts))):
            yield from _in_fp8(_mlp(f"{layer}.mlp.{expert}", hidden, config["moe_intermediate_size"]))


def _weights(prefix: str, modules: Shapes) -> dict[str, tuple[int, ...]]:
    return {f"{prefix}.{name}.weight": shape for name, shape in modules.items()}


def _ends(config: Mapping[str, Any]) -> Shapes:
    return llama_shapes({**config, "num_hidden_layers": 0})


def _norms(layer: str, hidden: int) -> dict[str, tuple[int, ...]]:
    return _weights(layer, {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)})


def _mlp(prefix: str, hidden: int, width: int) -> Shapes:
    return _weights(prefix, {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)})


def _plain(shapes: Shapes) -> Iterator[Entry]:
    return ((name, "BF16", shape) for name, shape in shapes.items())


def _in_fp8(shapes: Shapes) -> Iterator[Entry]:
    for name, shape in shapes.items():
        yield name, "F8_E4M3", shape
        yield f"{name}_scale_inv", "F32", tuple(math.ceil(size / 128) for size in shape)


def _sparse(path: Path, config: Mapping[str, Any], entries: Iterator[Entry], shard_bytes: int = SHARD_BYTES) -> Path:
    def build(path: Path) -> None:
        homes = {}
        for number, (header, size) in enumerate(_shards(entries, shard_bytes)):
            text, name = json.dumps(header).encode(), f"model-{number:05}.safetensors"
            with (path / name).open("wb") as file:
                file.write(len(text).to_bytes(8, "little") + text)
                file.truncate(8 + len(text) + size)
            homes |= dict.fromkeys(header, name)
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}, indent=2))
        (path / "config.json").write_text(json.dumps(config))
        copy_tokenizer(path)

    return cached(path, build)


def _shards(entries: Iterator[Entry], shard_bytes: int) -> Iterator[tuple[dict[str, Any], int]]:
    """The header of each file, and the size of its data."""
    header: dict[str, Any] = {}
    size = 0
    for name, dtype, shape in entries:
        if size > shard_bytes:
            yield header, size
            header, size = {}, 0
        span = [size, size := size + ITEM_BYTES[dtype] * math.prod(shape)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
    yield header, size
