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

from .trtllm_classes import settings

MAPPING_KEYS = {"world_size", "tp_size", "pp_size", "moe_tp_size", "moe_ep_size"}
QUANTIZATION_KEYS = {"quant_algo", "kv_cache_quant_algo", "group_size", "has_zero_point", "pre_quant_scale"}


def logits(folder, ids, windows=()):
    """`windows` is the server's max_attention_window. Activations and the kv cache are never quantised."""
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


def alibi_slopes(heads, bias_max):
    power = 2 ** int(math.log2(heads))
    steps = [head + 1 if head < power else head - power + 0.5 for head in range(heads)]
    return 2.0 ** (-bias_max * np.array(steps) / power)


def best(scores, count):
    return scores >= np.sort(scores)[:, [-count]]


def route(logits, moe):
    """Each expert's weight for each token."""
    mode, weights = moe.get("normalization_mode", 1), softmax(logits)
    if mode == 2:
        weights = np.zeros_like(logits)
        for _ in range(2):
            top = logits.max(-1, keepdims=True)
            near = top - logits <= 2 * moe.get("sparse_mixer_epsilon", 0.01) * np.maximum(np.abs(logits), top)
            weights += softmax(np.where(near, logits, -np.inf)) * (logits == top)
            logits = np.where(logits == top, -np.inf, logits)
        return weights
    if mode in (3, 4):
        grouped = weights.reshape(len(weights), moe["device_limited_n_group"], -1)
        grouped = grouped * best(grouped.max(-1), moe["device_limited_topk_group"])[..., None]
        weights = grouped.reshape(weights.shape) * moe.get("device_limited_routed_scaling_factor", 1)
    weights = weights * best(weights, moe["top_k"])
    return weights / weights.sum(-1, keepdims=True) if mode in (1, 4) else weights


class Checkpoint:
    def __init__(self, folder, windows):
        self.folder, self.windows = folder, windows
        self.config = config = json.loads((folder / "config.json").read_text())
        self.its = settings(config)
        self.dtype = getattr(torch, config["dtype"])
        self.mapping, self.quantization = config["mapping"], config["quantization"]
        assert set(self.mapping) <= MAPPING_KEYS and set(self.quantization) <= QUANTIZATION_KEYS
        self.tp, self.pp = self.mapping.get("tp_size", 1), self.mapping.get("pp_size", 1)
        assert self.mapping.get("world_size", 1) == self.tp * self.pp
        assert self.pp == 1 or self.its.pipelines
        self.hidden = config["hidden_size"]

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
            assert self.quantization["pre_quant_scale"]
            weights = values * np.repeat(scales, group, axis=-1)
            if self.quantization["has_zero_point"] and not experts:
                weights += np.repeat(self.take(f"{name}.zero", columns // group, rows), group, axis=1).swapaxes(1, 2)
            inputs = np.array(self.take(f"{name}.prequant_scaling_factor", columns))
            return (weights * inputs.reshape(self.tp, *[1] * len(experts), 1, -1)).astype(np.float32)
        assert algorithm in (None, "W8A16", "W4A16")
        return self.take(f"{name}.weight", *experts, rows, columns)

    def column_linear(self, x, name, rows, bias):
        biases = self.take(f"{name}.bias", rows) if bias else [0] * self.tp
        return [x @ w.T + b for w, b in zip(self.matrices(name, rows, self.hidden), biases, strict=True)]

    def row_linear(self, parts, name, bias):
        matrices = self.matrices(name, self.hidden, parts[0].shape[-1])
        total = sum(part @ w.T for part, w in zip(parts, matrices, strict=True))
        if not bias or not self.its.biases_before_sum:
            return total + self.whole(f"{name}.bias", self.hidden) if bias else total
        biases = self.take(f"{name}.bias", self.hidden)
        return total + (sum(biases) if self.its.biases_before_sum == "all" else biases[0])

    def standardised(self, x, eps):
        x = x - x.mean(-1, keepdims=True) if self.its.layer_norm else x
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)

    def norm(self, x, name, eps=None):
        x = self.standardised(x, eps or self.its.eps) * self.whole(f"{name}.weight", x.shape[-1])
        return x + self.whole(f"{name}.bias", x.shape[-1]) if self.its.norm_bias else x

    def look_up(self, name, rows, ids):
        name = f"transformer.{name}.weight"
        axis = self.its.embedding_axis
        if axis is None and self.config.get("use_parallel_embedding"):
            axis = self.config.get("embedding_sharding_dim", 0)
        if axis is None:
            return self.whole(name, rows, self.hidden)[ids]
        if axis == 1:
            return np.hstack([part[ids] for part in self.take(name, rows, self.hidden // self.tp)])
        share = math.ceil(rows / self.tp)
        parts = self.take(name, share, self.hidden)
        return sum(part[ids % share] * (ids // share == t)[:, None] for t, part in enumerate(parts))

    def embed(self, ids):
        x = self.look_up("vocab_embedding", self.config["vocab_size"], ids) * self.its.embedding_scale
        if self.its.positions == "learned_absolute":
            x = x + self.look_up("position_embedding", self.config["max_position_embeddings"], np.arange(len(ids)))
        return self.norm(x, "transformer.ln_embed") if self.its.embedding_norm else x

    def head(self, x):
        vocab = self.config["vocab_size"]
        share = math.ceil(vocab / self.tp)
        x = x if self.its.wiring == "post" else self.norm(x, "transformer.ln_f", self.its.final_eps)
        out = np.hstack([x @ w.T for w in self.take("lm_head.weight", share, self.hidden)])
        if self.its.head_bias:
            out += np.hstack(self.take("lm_head.bias", share))
        assert not out[:, vocab:].any()
        return capped(out[:, :vocab] * self.its.logit_scale, self.its.logit_cap)

    def layer(self, x, at, index):
        wiring, scale = self.its.wiring, self.its.residual_scale
        attention = self.latent_attention if self.its.latent else self.attention
        if wiring == "post":
            x = self.norm(x + attention(x, at, index), at + "input_layernorm")
            return self.norm(x + self.mlp(x, at, index), at + "post_layernorm")
        normed = self.norm(x, at + "input_layernorm")
        attended = attention(normed, at, index)
        if wiring.startswith("parallel"):
            normed = normed if wiring == "parallel" else self.norm(x, at + self.its.mlp_norm)
            return x + attended + self.mlp(normed, at, index)
        if wiring == "four norms":
            x = x + self.norm(attended, at + "post_layernorm")
            fed = self.mlp(self.norm(x, at + "pre_feedforward_layernorm"), at, index)
            return x + self.norm(fed, at + "post_feedforward_layernorm")
        x = x + attended * scale
        return x + self.mlp(self.norm(x, at + "post_layernorm"), at, index) * scale

    def attention(self, x, at, index):
        its, size = self.its, self.its.head_size
        assert self.config["num_attention_heads"] % self.tp == 0
        heads, kv_heads = self.config["num_attention_heads"] // self.tp, math.ceil(its.kv_heads / self.tp)
        fused = np.array(self.column_linear(x, at + "attention.qkv", (heads + 2 * kv_heads) * size, its.qkv_bias))
        fused = fused.clip(-its.clip, its.clip) if its.clip else fused
        fused = fused.reshape(self.tp, len(x), -1, size).swapaxes(1, 2)  # [rank, head, position, channel]
        if its.qk_norm and heads == kv_heads:
            q, k, v = (fused[:, first::3] for first in range(3))
        else:
            q, k, v = np.split(fused, [heads, heads + kv_heads], axis=1)
        if its.qk_norm:
            q, k = self.qk_norm(q, at + "attention.q_layernorm"), self.qk_norm(k, at + "attention.k_layernorm")
        if "rope" in its.positions:
            q, k = (
                self.rotate(each, int(size * its.rotary_pct), index, its.positions == "rope_gptj") for each in (q, k)
            )
        k, v = (np.repeat(each, heads // kv_heads, axis=1) for each in (k, v))
        is_simpler_class = self.quantization.get("quant_algo") == "FP8_PER_CHANNEL_PER_TOKEN"
        return self.attend(q * (1 if is_simpler_class else its.score_factor), k, v, at, index)

    def qk_norm(self, x, name):
        span, eps = self.its.qk_norm
        if span == "shared":
            return self.norm(x, name, eps)
        return self.standardised(x, eps) * np.array(self.take(f"{name}.weight", x.shape[1], x.shape[3]))[:, :, None]

    def latent_attention(self, x, at, index):
        config, heads = self.config, self.config["num_attention_heads"] // self.tp
        q_rank, rank = config["q_lora_rank"] or 0, config["kv_lora_rank"]
        plain, turned = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        fused = x @ self.whole(at + "attention.fused_a.weight", q_rank + rank + turned, self.hidden).T
        queries, latent, shared = np.split(fused, [q_rank, q_rank + rank], axis=-1)
        queries = self.norm(queries, at + "attention.q_a_layernorm") if q_rank else x
        latent = self.norm(latent, at + "attention.kv_a_layernorm")
        q_b = np.array(self.take(at + "attention.q_b_proj", heads * (plain + turned), queries.shape[-1]))
        kv_b = np.reshape(self.take(at + "attention.kv_b_proj", 2 * heads * plain, rank), (self.tp, 2, heads, -1, rank))
        keys, values = kv_b.swapaxes(-1, -2).swapaxes(0, 1)
        assert np.array_equal(
            np.reshape(self.take(at + "attention.k_b_proj_trans", heads * rank, plain), keys.shape), keys
        )
        q = queries @ q_b.reshape(self.tp, heads, plain + turned, -1).swapaxes(-1, -2)
        q[..., plain:] = self.rotate(q[..., plain:], turned, index, True)
        shared = np.broadcast_to(self.rotate(shared, turned, index, True), q[..., plain:].shape)
        scaling = config["rotary_scaling"]
        on_all = 1 + 0.1 * scaling["mscale_all_dim"] * math.log(scaling["factor"])
        return self.attend(q * on_all**2, np.concatenate([latent @ keys, shared], -1), latent @ values, at, index)

    def attend(self, q, k, v, at, index):
        length, root = q.shape[-2], math.sqrt(q.shape[-1])
        if self.quantization.get("kv_cache_quant_algo"):
            assert self.whole(at + "attention.kv_cache_scaling_factor", 1, dtype=torch.float32) > 0
        scores = capped(q @ k.swapaxes(-1, -2) / root, self.its.score_cap)
        distance = np.arange(length)[:, None] - np.arange(length)
        if "alibi" in self.its.positions:
            slopes = alibi_slopes(self.config["num_attention_heads"], self.its.alibi_bias_max)
            slopes = slopes / root if self.its.positions == "alibi_with_scale" else slopes
            scores = scores - slopes.reshape(self.tp, -1, 1, 1) * distance
        window = self.windows[index % len(self.windows)] if self.windows else length
        mixed = softmax(np.where((distance >= 0) & (distance < window), scores, -np.inf)).astype(np.float32) @ v
        parts = mixed.swapaxes(1, 2).reshape(self.tp, length, -1)
        return self.row_linear(parts, at + "attention.dense", self.its.dense_bias)

    def rotate(self, x, dims, index, neighbours):
        frequencies, magnitude = self.frequencies(dims, x.shape[-2], index)
        angles = np.arange(x.shape[-2])[:, None] * frequencies
        cos, sin = ((f(angles) * magnitude).astype(np.float32) for f in (np.cos, np.sin))
        first, second = np.arange(dims).reshape(-1, 2).T if neighbours else np.arange(dims).reshape(2, -1)
        out = x.copy()
        out[..., first] = x[..., first] * cos - x[..., second] * sin
        out[..., second] = x[..., second] * cos + x[..., first] * sin
        return out

    def frequencies(self, dims, length, index):
        config, rows = self.config, self.config["max_position_embeddings"]
        is_local = "_sliding_window_pattern" in config and (index + 1) % config["_sliding_window_pattern"]
        base = config["rope_local_base_freq"] if is_local else self.its.rotary_base
        scaling = (not is_local and config.get("rotary_scaling")) or {"type": "none"}
        kind, factor = scaling["type"], scaling.get("factor", 1.0)
        assert kind != "dynamic" or scaling["alpha"] == 1
        if kind == "dynamic" and length > rows:
            base *= (factor * length / rows - factor + 1) ** (dims / (dims - 2))
        plain = base ** -(np.arange(0, dims, 2) / dims)
        if config["position_embedding_type"] == "long_rope":
            original = config["original_max_position_embeddings"]
            divisors = config[f"longrope_scaling_{'long' if length > original else 'short'}_factors"]
            if config["architecture"] == "PhiMoEForCausalLM":
                return plain / divisors, config[f"longrope_{'long' if length > original else 'short'}_mscale"]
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

    def mlp(self, x, at, index):
        its = self.its
        if self.config.get("moe", {}).get("num_experts") and not (its.latent and index == 0):
            return self.experts(x, at) + self.shared_expert(x, at)
        return self.dense_mlp(x, at + "mlp", its.width, "silu" if its.latent else its.activation, its.has_gate)

    def dense_mlp(self, x, name, width, activation, has_gate):
        width, bias = width // self.tp, self.its.mlp_bias
        fc = self.column_linear(x, f"{name}.fc", 2 * width if activation == "swiglu" else width, bias)
        inner = activate(activation, np.array(fc))
        if has_gate:
            inner = inner * self.column_linear(x, f"{name}.gate", width, bias)
        return self.row_linear(inner, f"{name}.proj", bias)

    def shared_expert(self, x, at):
        if not self.its.shared_width:
            return 0
        out = self.dense_mlp(x, at + "mlp.shared_expert", self.its.shared_width, self.its.activation, False)
        if self.its.latent:
            return out
        return out / (1 + np.exp(-x @ self.whole(at + "mlp.shared_expert_gate.weight", 1, self.hidden).T))

    def experts(self, x, at):
        moe = self.config["moe"]
        slices, groups = self.mapping.get("moe_tp_size", self.tp), self.mapping.get("moe_ep_size", 1)
        assert slices * groups == self.tp
        width = (self.config["moe_inter_size"] if self.its.latent else self.its.width) // slices
        held = moe["num_experts"] // groups
        router = self.whole(at + "mlp.router.weight", held * groups, self.hidden, dtype=torch.float32)
        weights = route(x @ router.T, moe)
        fc = self.matrices(at + "mlp.fc", 2 * width, self.hidden, held)
        proj = self.matrices(at + "mlp.proj", self.hidden, width, held)
        return sum(
            activate(self.its.activation, x @ fc[t][e].T) @ proj[t][e].T * weights[:, [t % groups * held + e]]
            for t in range(self.tp)
            for e in range(held)
        )
