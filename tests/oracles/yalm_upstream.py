"""Runs a .yalm file by the rules of upstream yalm's engine, one token at a time. It shares nothing with weightcast.

Like upstream it ignores the tensors and keys that it does not know, and stops at a dtype that it does not have.
"""

import json
from pathlib import Path

import ml_dtypes
import numpy as np

DTYPES = {
    "F32": "f4",
    "F16": "f2",
    "BF16": ml_dtypes.bfloat16,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "I8": "i1",
    "U8": "u1",
}
WEIGHTS = {"fp32": np.float32, "fp16": np.float16}


class Aborted(Exception):
    pass


def read(path):
    """(metadata, tensors in the order of the file, the offset of the data)"""
    data = Path(path).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    metadata, tensors = header.pop("__metadata__"), {}
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        assert len(entry["shape"]) <= 4 and all(entry["shape"])
        begin, end = entry["data_offsets"]
        tensors[name] = np.frombuffer(memoryview(data)[start + begin : start + end], DTYPES[entry["dtype"]])
        tensors[name] = tensors[name].reshape(entry["shape"])
    return metadata, tensors, start


class Upstream:
    def __init__(self, path):
        self.metadata, self.tensors, _ = read(path)
        sizes = ("dim", "hidden_dim", "head_dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "max_seq_len")
        for key in (*sizes, "rotary_dim", "bos_token_id", "eos_token_id"):
            setattr(self, key, int(self.metadata[key]))
        self.theta, self.eps = float(self.metadata["rope_theta"]), float(self.metadata["norm_eps"])
        self.clip = float(self.metadata.get("qkv_clip", "inf"))
        self.active = int(self.metadata.get("n_experts_active", 0))
        if self.metadata["dtype"] not in WEIGHTS:
            raise Aborted(f"unsupported dtype {self.metadata['dtype']}")
        assert self.metadata["norm_type"] == "rmsnorm" and int(self.metadata.get("n_experts", 0)) <= 64
        *self.tokens, rest = self.tensors["tokenizer.tokens"].tobytes().split(b"\0")
        assert len(self.tokens) == self.vocab_size and not rest

    def logits(self, ids):
        assert len(ids) <= self.max_seq_len
        self.cache = [([], []) for _ in range(self.n_layers)]
        return np.array([self.step(id, position) for position, id in enumerate(ids)])

    def step(self, id, position):
        x = self.matrix("model.embed", self.vocab_size, self.dim)[id]
        for layer in range(self.n_layers):
            name = f"model.layers.{layer}"
            x = x + self.attention(name, self.norm(f"{name}.attn.norm", x), position, *self.cache[layer])
            x = x + self.mlp(name, self.norm(f"{name}.mlp.norm", x))
        head = "model.output" if "model.output.weight" in self.tensors else "model.embed"
        return self.matrix(head, self.vocab_size, self.dim) @ self.norm("model.norm", x)

    def matrix(self, name, *shape):
        weight = self.tensors[f"{name}.weight"]
        assert weight.shape == shape and shape[-1] % (16 if self.metadata["dtype"] == "fp16" else 1) == 0
        widened = self.tensors.get(name)
        if widened is None:
            assert weight.dtype == WEIGHTS[self.metadata["dtype"]]
            widened = self.tensors[name] = weight.astype(np.float32)
        return widened

    def norm(self, name, x):
        gain = self.tensors[f"{name}.weight"]
        assert gain.dtype == np.float32 and gain.shape == x.shape
        return x / np.sqrt(np.mean(x * x) + self.eps) * gain

    def attention(self, name, x, position, keys, values):
        def heads(role, count):
            projected = self.matrix(f"{name}.attn.{role}", count * self.head_dim, self.dim) @ x
            return projected.clip(-self.clip, self.clip).reshape(count, self.head_dim)

        keys.append(self.rope(heads("wk", self.n_kv_heads), position))
        values.append(heads("wv", self.n_kv_heads))
        shared = np.arange(self.n_heads) // (self.n_heads // self.n_kv_heads)
        scores = np.einsum("hd,thd->ht", self.rope(heads("wq", self.n_heads), position), np.array(keys)[:, shared])
        mixed = np.einsum("ht,thd->hd", softmax(scores * self.head_dim**-0.5), np.array(values)[:, shared])
        return self.matrix(f"{name}.attn.wo", self.dim, mixed.size) @ mixed.ravel()

    def rope(self, heads, position):
        pairs = heads.view(np.complex64)[:, : self.rotary_dim // 2]
        pairs *= np.exp(1j * position * self.theta ** (-np.arange(0, self.rotary_dim, 2) / self.rotary_dim))
        return heads

    def mlp(self, name, x):
        stack = (int(self.metadata["n_experts"]),) if self.active else ()
        w1, w3 = (self.matrix(f"{name}.mlp.{role}", *stack, self.hidden_dim, self.dim) for role in ("w1", "w3"))
        w2 = self.matrix(f"{name}.mlp.w2", *stack, self.dim, self.hidden_dim)
        activate = {"silu": silu, "gelu": gelu}[self.metadata["act_type"]]
        if not self.active:
            return w2 @ (activate(w1 @ x) * (w3 @ x))
        scores = self.matrix(f"{name}.moegate", *stack, self.dim) @ x
        chosen = np.argsort(-scores)[: self.active]
        results = [w2[expert] @ (activate(w1[expert] @ x) * (w3[expert] @ x)) for expert in chosen]
        return softmax(scores[chosen]) @ results


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def gelu(x):
    return x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x**3))) / 2
