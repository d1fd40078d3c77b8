"""The forward pass of any canonical model, in numpy and fp32: slow, plain, and the measure of everything else.

Weights are read in blocks of rows as they are multiplied, so memory follows the prompt and not the model.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np

from ...canonical.config import Attention, Mlp
from ...canonical.model import Model
from ...canonical.rope import LongRopeScaling
from ...common.errors import InputError
from ...tensors.dtypes import F32, Array
from ...tensors.scratch import scratch
from ..session import Floats
from .functions import ACTIVATIONS, attend, rotate, soft_cap, softmax

KEEP_BYTES = 768 << 20
"""A model of up to this size in fp32 stays in memory between tokens."""
_TOKENS_AT_ONCE = 512
_BLOCK_BYTES = 4 << 20


class NumpySession:
    def __init__(self, model: Model, keep_bytes: int = KEEP_BYTES, pool: Executor | None = None) -> None:
        """With a `pool`, blocks are read and multiplied side by side. BLAS should then be held to one thread."""
        self.context = model.config.context
        self._model, self._config, self._pool = model, model.config, pool
        self._keeps = model.parameters * F32.itemsize <= keep_bytes
        self._kept: dict[str, Array] = {}
        self.reset()

    def reset(self) -> None:
        self._ids: list[int] = []
        self._positions: Array = np.empty(0, np.int64)
        self._length = 0
        self._cache: dict[str, Array] = {}

    def feed(self, ids: Sequence[int], all_logits: bool = False, positions: Sequence[int] | None = None) -> Floats:
        """As `Session.feed`. Rising `positions` may skip ahead, to reach far ones with few tokens."""
        ids, wanted = list(ids), len(ids) if all_logits else 1
        where = np.arange(self._length, self._length + len(ids)) if positions is None else np.array(positions)
        self._check(ids, where)
        length = int(where[-1]) + 1
        if self._switches_rope(length):
            ids, where = self._ids + ids, np.concatenate([self._positions, where])
            self.reset()
        self._length = length
        steps = [slice(start, start + _TOKENS_AT_ONCE) for start in range(0, len(ids), _TOKENS_AT_ONCE)]
        hidden = np.concatenate([self._run(ids[step], where[step])[-wanted:] for step in steps])
        return self._logits(hidden[-wanted:])

    def _check(self, ids: list[int], positions: Array) -> None:
        if not ids:
            raise InputError("There are no tokens to run. Give a prompt.")
        if outside := [token for token in ids if not 0 <= token < self._config.vocab_size]:
            raise InputError(
                f"Token {outside[0]} lies outside the model's vocabulary of {self._config.vocab_size:,}. "
                "Use the model's own tokenizer."
            )
        if self._config.embedding.learned_positions and positions[-1] >= self.context:
            raise InputError(f"The model has positions for {self.context:,} tokens and no more. Use a shorter text.")

    def _switches_rope(self, length: int) -> bool:
        """LongRoPE changes its factors for the whole sequence at once, which makes the cache stale."""
        scalings = (layer.attention.rope.scaling for layer in self._config.layers if layer.attention.rope)
        return any(isinstance(s, LongRopeScaling) and self._length <= s.original_context < length for s in scalings)

    def _run(self, ids: list[int], positions: Array) -> Array:
        self._ids += ids
        self._positions = np.concatenate([self._positions, positions])
        embedding = self._config.embedding
        x = self._model["embed.weight"].take(ids).numpy(F32) * embedding.scale
        if embedding.projected_from:
            x = self._linear("project_in", x)
        if embedding.learned_positions:
            x = x + self._model["positions.weight"].take(positions).numpy(F32)
        for index, layer in enumerate(self._config.layers):
            x = self._block(f"layers.{index}", layer.attention, layer.mlp, x)
        return x

    def _logits(self, x: Array) -> Array:
        embedding = self._config.embedding
        if self._config.norm.final:
            x = self._norm("final_norm", x)
        if embedding.projected_from:
            x = self._linear("project_out", x)
        logits = self._product("embed.weight" if embedding.tied else "head.weight", x)
        if embedding.head_bias:
            logits += self._whole("head.bias")
        return np.ascontiguousarray(soft_cap(logits, embedding.logit_soft_cap))

    def _block(self, name: str, attention: Attention, mlp: Mlp, x: Array) -> Array:
        norm = self._config.norm

        def attended(x: Array) -> Array:
            result = self._attention(f"{name}.attn", attention, x)
            return self._norm(f"{name}.attn_out_norm", result) if norm.on_outputs else result

        def transformed(x: Array) -> Array:
            result = (self._experts if mlp.experts else self._mlp)(f"{name}.mlp", mlp, x)
            return self._norm(f"{name}.mlp_out_norm", result) if norm.on_outputs else result

        if norm.placement == "post":
            x = self._norm(f"{name}.attn_norm", x + attended(x))
            return self._norm(f"{name}.mlp_norm", x + transformed(x))
        normed = self._norm(f"{name}.attn_norm", x)
        x = x + attended(normed)
        x += transformed(normed if norm.placement == "parallel" else self._norm(f"{name}.mlp_norm", x))
        return x

    def _attention(self, name: str, attention: Attention, x: Array) -> Array:
        def heads(part: str) -> Array:
            result = self._linear(f"{name}.{part}", x).reshape(len(x), -1, attention.head_dim)
            if attention.qkv_clip:
                result = np.clip(result, -attention.qkv_clip, attention.qkv_clip)
            if part != "v" and attention.qk_norm:
                result = self._norm(f"{name}.{part}_norm", result)
            if part != "v" and attention.rope:
                result = rotate(result, attention.rope, self._positions[-len(x) :], self._length)
            return result

        keys, values = (self._remember(f"{name}.{part}", heads(part)) for part in "kv")
        return self._linear(f"{name}.o", attend(attention, heads("q"), keys, values, self._positions))

    def _remember(self, name: str, new: Array) -> Array:
        """Append to a cache that doubles as it fills, and return all that it holds."""
        total = len(self._positions)
        held = self._cache.get(name, new[:0])
        if len(held) < total:
            held = self._cache[name] = np.resize(held, (max(total, 2 * len(held)), *new.shape[1:]))
        held[total - len(new) : total] = new
        return held[:total]

    def _mlp(self, name: str, mlp: Mlp, x: Array) -> Array:
        activation, up = ACTIVATIONS[mlp.activation], self._linear(f"{name}.up", x)
        inner = activation(self._linear(f"{name}.gate", x)) * up if mlp.gated else activation(up)
        return self._linear(f"{name}.down", inner)

    def _experts(self, name: str, mlp: Mlp, x: Array) -> Array:
        assert mlp.experts
        shares = softmax(self._linear(f"{name}.router", x))
        chosen = np.argsort(-shares, axis=-1, kind="stable")[:, : mlp.experts.active]
        shares = np.take_along_axis(shares, chosen, axis=-1)
        if mlp.experts.renormalize:
            shares /= shares.sum(axis=-1, keepdims=True)
        result = np.zeros_like(x)
        for expert in np.unique(chosen):
            tokens, slots = np.nonzero(chosen == expert)
            result[tokens] += shares[tokens, slots, None] * self._mlp(f"{name}.experts.{expert}", mlp, x[tokens])
        return result

    def _norm(self, name: str, x: Array) -> Array:
        norm = self._config.norm
        if norm.kind == "layer":
            x = x - x.mean(axis=-1, keepdims=True)
        gain = self._whole(f"{name}.weight")
        x = x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + norm.eps) * (gain + 1 if norm.offset else gain)
        if norm.kind == "layer":
            x += self._whole(f"{name}.bias")
        return np.asarray(x)

    def _linear(self, name: str, x: Array) -> Array:
        result = self._product(f"{name}.weight", x)
        if f"{name}.bias" in self._model.tensors:
            result += self._whole(f"{name}.bias")
        return result

    def _product(self, name: str, x: Array) -> Array:
        """x @ weight.T, computed as its transpose so that each block of the weight fills whole rows."""
        weight = self._model[name]
        columns, result = np.ascontiguousarray(x.T), np.empty((weight.rows, len(x)), F32)
        step = max(1, _BLOCK_BYTES // (weight.columns * F32.itemsize))

        def multiply(row: int) -> None:
            out = result[row : row + step]
            with scratch((len(out), weight.columns), F32) as block, np.errstate(all="ignore"):
                weight.read_into(block, row)
                np.matmul(block, columns, out=out)

        if self._keeps:
            np.matmul(self._whole(name), columns, out=result)
        else:
            list((self._pool.map if self._pool and weight.rows > step else map)(multiply, range(0, weight.rows, step)))
        return result.T

    def _whole(self, name: str) -> Array:
        if not self._keeps:
            return self._model[name].numpy(F32)
        if name not in self._kept:
            self._kept[name] = self._model[name].numpy(F32)
        return self._kept[name]
