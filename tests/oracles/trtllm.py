"""Runs a TensorRT-LLM checkpoint as release 1.2 builds it: rank by rank, summing the ranks' partial results.

It reads only the exported files and imports nothing of weightcast. Defaults are the real loader's, so a missing or
misspelt key shows in the logits. It is stricter in one way: every tensor must be used, in its exact shape and dtype.
"""

import json
import math
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

CLASSES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "llama",
    "MixtralForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen",
    "Qwen3ForCausalLM": "qwen",
    "Qwen3MoeForCausalLM": "qwen",
    "PhiForCausalLM": "phi",
    "Phi3ForCausalLM": "phi3",
    "GemmaForCausalLM": "gemma",
    "Gemma2ForCausalLM": "gemma2",
    "Gemma3ForCausalLM": "gemma3",
    "GPTForCausalLM": "gpt",
    "OPTForCausalLM": "opt",
}
MAPPING_KEYS = {"world_size", "tp_size", "pp_size", "moe_tp_size", "moe_ep_size"}
QUANTIZATION_KEYS = {"quant_algo", "kv_cache_quant_algo", "group_size", "has_zero_point", "pre_quant_scale"}


def logits(folder, ids, windows=()):
    """`windows` is the runtime's --max_attention_window_size. Activations and the kv cache are never quantised."""
    return Checkpoint(Path(folder), windows).run(np.array(ids))


def activate(name, x):
    if name == "swiglu":
        first, second = np.split(x, 2, axis=-1)
        return first * activate("silu", second)
    return {
        "silu": lambda: x / (1 + np.exp(-x)),
        "relu": lambda: np.maximum(x, 0),
        "squared-relu": lambda: np.maximum(x, 0) ** 2,
        "gelu": lambda: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    }[name]()


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def capped(x, cap):
    return cap * np.tanh(x / cap) if cap else x


class Checkpoint:
    def __init__(self, folder, windows):
        self.folder, self.windows = folder, windows
        self.config = config = json.loads((folder / "config.json").read_text())
        self.kind = CLASSES[config["architecture"]]
        self.dtype = getattr(torch, config["dtype"])
        self.mapping, self.quantization = config["mapping"], config["quantization"]
        assert set(self.mapping) <= MAPPING_KEYS and set(self.quantization) <= QUANTIZATION_KEYS
        self.tp, self.pp = self.mapping.get("tp_size", 1), self.mapping.get("pp_size", 1)
        assert self.mapping.get("world_size", 1) == self.tp * self.pp
        assert self.pp == 1 or self.kind not in ("phi", "phi3", "opt")
        self.hidden = config["hidden_size"]
        self.head_size = config.get("head_size", self.hidden // config["num_attention_heads"])
        self.classic = self.kind in ("phi", "gpt", "opt")
        self.eps = 1e-5 if self.kind in ("phi", "opt") else config.get("norm_epsilon", 1e-5)
        self.norm_first = self.kind != "opt" or config.get("do_layer_norm_before", False)

    def run(self, ids):
        size, extra = divmod(self.config["num_hidden_layers"], self.pp)
        index = 0
        for stage in range(self.pp):
            self.ranks = [load_file(self.folder / f"rank{stage * self.tp + t}.safetensors") for t in range(self.tp)]
            if stage == 0:
                x = self.embed(ids)
            for local in range(size + (stage < extra)):
                x = self.layer(x, f"transformer.layers.{local}.", index)
                index += 1
            if stage == self.pp - 1:
                x = self.head(x)
            assert not any(self.ranks), f"unused tensors: {[list(rank) for rank in self.ranks]}"
        return x

    def take(self, name, *shape, dtype=None):
        """The tensor of that name on each rank."""
        tensors = [rank.pop(name) for rank in self.ranks]
        for tensor in tensors:
            assert (tensor.shape, tensor.dtype) == (shape, dtype or self.dtype), name
        return [tensor.float().numpy() for tensor in tensors]

    def whole(self, name, *shape, dtype=None):
        first, *others = self.take(name, *shape, dtype=dtype)
        assert all(np.array_equal(first, other) for other in others), name
        return first

    def matrices(self, name, rows, columns, *experts):
        algorithm, f32 = self.quantization.get("quant_algo"), torch.float32
        if algorithm == "FP8_PER_CHANNEL_PER_TOKEN":
            values = self.take(f"{name}.weight", rows, columns, dtype=torch.float8_e4m3fn)
            return np.array(values) * np.array(self.take(f"{name}.per_channel_scale", rows, dtype=f32))[..., None]
        if algorithm == "W4A16_AWQ":
            group = self.quantization.get("group_size", 128)
            packed = np.array(self.take(f"{name}.weight", *experts, rows // 2, columns, dtype=torch.int8)).astype(int)
            values = np.stack([(packed + 8) % 16 - 8, packed // 16], axis=-2).reshape(self.tp, *experts, rows, columns)
            scales = self.take(f"{name}.weights_scaling_factor", *experts, rows, columns // group, dtype=f32)
            assert self.quantization["pre_quant_scale"] and not self.quantization["has_zero_point"]
            inputs = np.array(self.take(f"{name}.prequant_scaling_factor", columns))
            return (
                values * np.repeat(scales, group, axis=-1) * inputs.reshape(self.tp, *[1] * len(experts), 1, -1)
            ).astype(np.float32)
        assert algorithm in (None, "W8A16", "W4A16")
        return self.take(f"{name}.weight", *experts, rows, columns)

    def column_linear(self, x, name, rows, bias):
        biases = self.take(f"{name}.bias", rows) if bias else [0] * self.tp
        return [x @ w.T + b for w, b in zip(self.matrices(name, rows, self.hidden), biases, strict=True)]

    def row_linear(self, parts, name, bias):
        matrices = self.matrices(name, self.hidden, parts[0].shape[-1])
        total = sum(part @ w.T for part, w in zip(parts, matrices, strict=True))
        return total + self.whole(f"{name}.bias", self.hidden) if bias else total

    def norm(self, x, name, eps=None):
        if self.classic:
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + (eps or self.eps)) * self.whole(f"{name}.weight", x.shape[-1])
        return x + self.whole(f"{name}.bias", x.shape[-1]) if self.classic else x

    def look_up(self, name, rows, ids):
        name = f"transformer.{name}.weight"
        if not (self.tp > 1 if "gemma" in self.kind else self.config.get("use_parallel_embedding")):
            return self.whole(name, rows, self.hidden)[ids]
        if self.config.get("embedding_sharding_dim", 0) == 1:
            return np.hstack([part[ids] for part in self.take(name, rows, self.hidden // self.tp)])
        share = math.ceil(rows / self.tp)
        parts = self.take(name, share, self.hidden)
        return sum(part[ids % share] * (ids // share == t)[:, None] for t, part in enumerate(parts))

    def embed(self, ids):
        x = self.look_up("vocab_embedding", self.config["vocab_size"], ids)
        if self.config["position_embedding_type"] == "learned_absolute":
            x = x + self.look_up("position_embedding", self.config["max_position_embeddings"], np.arange(len(ids)))
        return x * math.sqrt(self.hidden) if "gemma" in self.kind else x

    def head(self, x):
        vocab = self.config["vocab_size"]
        share = math.ceil(vocab / self.tp)
        x = self.norm(x, "transformer.ln_f") if self.norm_first else x
        out = np.hstack([x @ w.T for w in self.take("lm_head.weight", share, self.hidden)])
        if self.kind == "phi":
            out += np.hstack(self.take("lm_head.bias", share))
        assert not out[:, vocab:].any()
        return capped(out[:, :vocab], self.kind in ("gemma2", "gemma3") and self.config.get("final_logit_softcapping"))

    def layer(self, x, at, index):
        if not self.norm_first:
            x = self.norm(x + self.attention(x, at, index), at + "input_layernorm")
            return self.norm(x + self.mlp(x, at), at + "post_layernorm")
        normed = self.norm(x, at + "input_layernorm")
        attended = self.attention(normed, at, index)
        if self.kind == "phi":
            return x + attended + self.mlp(normed, at)
        if self.kind in ("gemma2", "gemma3"):
            x = x + self.norm(attended, at + "post_layernorm")
            fed = self.mlp(self.norm(x, at + "pre_feedforward_layernorm"), at)
            return x + self.norm(fed, at + "post_feedforward_layernorm")
        x = x + attended
        return x + self.mlp(self.norm(x, at + "post_layernorm"), at)

    def has_bias(self, key):
        if self.classic:
            return self.kind != "gpt" or self.config.get("bias", True)
        return self.kind != "phi3" and self.config.get(key, self.kind == "qwen" and key == "attn_bias")

    def attention(self, x, at, index):
        config, size, length = self.config, self.head_size, len(x)
        assert config["num_attention_heads"] % self.tp == 0
        heads, kv_heads = config["num_attention_heads"] // self.tp, math.ceil(config["num_key_value_heads"] / self.tp)
        bias = self.has_bias("attn_bias")
        fused = self.column_linear(x, at + "attention.qkv", (heads + 2 * kv_heads) * size, bias)
        fused = np.array(fused).reshape(self.tp, length, -1, size).swapaxes(1, 2)  # [rank, head, position, channel]
        q, k, v = np.split(fused, [heads, heads + kv_heads], axis=1)
        if self.kind == "gemma3" or (self.kind == "qwen" and config["qwen_type"] in ("qwen3", "qwen3_moe")):
            q, k = self.norm(q, at + "attention.q_layernorm", 1e-5), self.norm(k, at + "attention.k_layernorm", 1e-5)
        if config["position_embedding_type"] != "learned_absolute":
            q, k = self.rotate(q, index), self.rotate(k, index)
        if self.quantization.get("kv_cache_quant_algo"):
            assert self.whole(at + "attention.kv_cache_scaling_factor", 1, dtype=torch.float32) > 0
        k, v = (np.repeat(each, heads // kv_heads, axis=1) for each in (k, v))
        scaling = config.get("q_scaling", 1.0) if self.kind == "gpt" else 1.0
        if self.kind in ("gemma2", "gemma3"):
            scaling = math.sqrt(config["query_pre_attn_scalar"] / size)
        scores = q @ k.swapaxes(-1, -2) / (scaling * math.sqrt(size))
        scores = capped(scores, self.kind == "gemma2" and config.get("attn_logit_softcapping"))
        distance = np.arange(length)[:, None] - np.arange(length)
        window = self.windows[index % len(self.windows)] if self.windows else length
        mixed = softmax(np.where((distance >= 0) & (distance < window), scores, -np.inf)) @ v
        parts = mixed.swapaxes(1, 2).reshape(self.tp, length, -1)
        return self.row_linear(parts, at + "attention.dense", bias and self.kind != "qwen")

    def rotate(self, x, index):
        length = x.shape[-2]
        dims = int(self.head_size * (self.config["rotary_pct"] if self.kind in ("phi", "phi3") else 1))
        frequencies, magnitude = self.frequencies(dims, length, index)
        angles = np.arange(length)[:, None] * frequencies
        cos, sin = ((f(angles) * magnitude).astype(np.float32) for f in (np.cos, np.sin))
        first, second, rest = np.split(x, [dims // 2, dims], axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)

    def frequencies(self, dims, length, index):
        config, rows = self.config, self.config["max_position_embeddings"]
        is_local = self.kind == "gemma3" and (index + 1) % config["_sliding_window_pattern"]
        base = config["rope_local_base_freq"] if is_local else config.get("rotary_base", 10000.0)
        scaling = config.get("rotary_scaling") or {"type": "none"}
        kind, factor = scaling["type"], scaling.get("factor", 1.0)
        if kind == "dynamic" and length > rows:
            base *= (factor * length / rows - factor + 1) ** (dims / (dims - 2))
        plain = base ** -(np.arange(0, dims, 2) / dims)
        if config["position_embedding_type"] == "long_rope":
            original = config["original_max_position_embeddings"]
            divisors = config[f"longrope_scaling_{'long' if length > original else 'short'}_factors"]
            return plain / divisors, math.sqrt(1 + max(0, math.log(rows / original)) / math.log(original))
        if kind == "llama3":
            low, high = scaling.get("low_freq_factor", 1.0), scaling.get("high_freq_factor", 4.0)
            cycles = scaling.get("original_max_position_embeddings", 8192) * plain / (2 * math.pi)
            return plain * np.interp(cycles, [low, high], [1 / factor, 1]), 1
        if kind == "yarn":
            original = scaling.get("original_max_position_embeddings", 4096)
            betas = np.array([scaling.get("beta_fast", 32), scaling.get("beta_slow", 1)])
            low, high = dims * np.log(original / (betas * 2 * math.pi)) / (2 * math.log(base))
            ends = [max(math.floor(low), 0), min(math.ceil(high), dims - 1)]
            above, below = (
                1 + 0.1 * scaling.get(key, default) * math.log(factor)
                for key, default in (("mscale", 1), ("mscale_all_dim", 0))
            )
            return plain * np.interp(np.arange(dims // 2), ends, [1, 1 / factor]), above / below
        assert kind in ("none", "dynamic", "linear")
        return plain / (factor if kind == "linear" else 1), 1

    def mlp(self, x, at):
        if self.config.get("moe", {}).get("num_experts"):
            return self.experts(x, at)
        activation, bias = self.config["hidden_act"], self.has_bias("mlp_bias")
        width = self.config["intermediate_size"] // self.tp
        fc = self.column_linear(x, at + "mlp.fc", 2 * width if activation == "swiglu" else width, bias)
        inner = activate(activation, np.array(fc))
        if not self.classic and self.kind != "phi3":
            inner = inner * self.column_linear(x, at + "mlp.gate", width, bias)
        return self.row_linear(inner, at + "mlp.proj", bias)

    def experts(self, x, at):
        moe = self.config["moe"]
        slices, groups = self.mapping.get("moe_tp_size", self.tp), self.mapping.get("moe_ep_size", 1)
        assert slices * groups == self.tp
        width = self.config["moe_intermediate_size" if self.kind == "qwen" else "intermediate_size"] // slices
        held = moe["num_experts"] // groups
        weights = softmax(x @ self.whole(at + "mlp.router.weight", held * groups, self.hidden, dtype=torch.float32).T)
        weights *= weights >= np.sort(weights)[:, [-moe["top_k"]]]
        if moe.get("normalization_mode", 1) == 1:
            weights /= weights.sum(-1, keepdims=True)
        fc = self.matrices(at + "mlp.fc", 2 * width, self.hidden, held)
        proj = self.matrices(at + "mlp.proj", self.hidden, width, held)
        return sum(
            activate(self.config["hidden_act"], x @ fc[t][e].T) @ proj[t][e].T * weights[:, [t % groups * held + e]]
            for t in range(self.tp)
            for e in range(held)
        )
