"""Synthetic bf16 Llamas, written without weightcast and kept in the benchmark folder."""

from __future__ import annotations

import json
import math
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download

Shapes = Mapping[str, tuple[int, ...]]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_1B: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 49152,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
"""The 1.17B model."""
UNKNOWN: dict[str, Any] = {"model_type": "unknown", "architectures": ["UnknownForCausalLM"]}
"""With these keys a model is known by name only."""


def cached(path: Path, build: Callable[[Path], None]) -> Path:
    """The folder `path`, which `build` fills if it is not there yet."""
    if not path.exists():
        partial = path.with_name(f"{path.name}.{os.getpid()}")
        partial.mkdir(parents=True)
        build(partial)
        partial.rename(path)
    return path


def llama(folder: Path, name: str = "llama-1.17b", **changes: Any) -> Path:
    """A Hugging Face folder with SmolLM2's tokenizer: the 1.17B model, with `changes` to its config."""
    config = LLAMA_1B | changes

    def build(path: Path) -> None:
        (path / "config.json").write_text(json.dumps(config))
        write_safetensors(path / "model.safetensors", llama_shapes(config))
        copy_tokenizer(path)

    return cached(folder / name, build)


def copy_tokenizer(path: Path) -> None:
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SMOLLM2, file), path / file)


def llama_shapes(config: Mapping[str, Any]) -> Shapes:
    hidden, width, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    shapes = {"model.embed_tokens.weight": (vocabulary, hidden), "model.norm.weight": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    return shapes if config["tie_word_embeddings"] else shapes | {"lm_head.weight": (vocabulary, hidden)}


def write_safetensors(file: Path, shapes: Shapes) -> None:
    """Matrices are stretches of one pool of normal noise; vectors are ones."""
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        span = [offset, offset := offset + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    random = np.random.default_rng(0)
    pool = (0.02 * random.standard_normal(1 << 23, np.float32)).astype(ml_dtypes.bfloat16).view(np.uint16)
    with file.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            if len(shape) == 1:
                out.write(np.ones(shape, ml_dtypes.bfloat16).tobytes())
                continue
            for left in range(math.prod(shape), 0, -(1 << 22)):
                out.write(pool[random.integers(1 << 22) :][: min(left, 1 << 22)])
