"""The graph of `Attention` and `LatentAttention`, with their key/value cache."""

from __future__ import annotations

from ...canonical.parts.attention import Attention
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.layer import Layer
from ...runtime_formats.onnx import Value
from .builder import BATCH, PAST, TOTAL, Builder
from .positions import masks, rope_inputs, ropes, switch_length, usable_context, with_alibi


def cached_form(layer: Layer) -> Attention:
    """What the Attention operator computes in a layer.

    Latent attention is cached expanded, with its rotary channels first and its values padded to the size of its keys.
    """
    if latent := layer.find(LatentAttention):
        return Attention(latent.heads, latent.heads, latent.head_dim, latent.rope, scale=latent.score_scale)
    return layer.attention


class AttentionBuilder:
    """Makes the masks and rope's tables once for all layers."""

    def __init__(self, builder: Builder) -> None:
        self.builder, graph, config = builder, builder.graph, builder.config
        attentions = list(map(cached_form, config.layers))
        by_window = masks(graph, [attention.window for attention in attentions])
        self.masks = {each: with_alibi(builder, each, by_window[each.window]) for each in dict.fromkeys(attentions)}
        context = usable_context(config)
        self.ropes = {
            rope: rope_inputs(graph, f"rope.{index}", rope, builder.positions, context, builder.dtype)
            for index, rope in enumerate(ropes(config))
        }
        graph.metadata["context_length"] = str(context)
        if switches := {length for rope in self.ropes if (length := switch_length(rope, context))}:
            graph.metadata["rope_switch_lengths"] = " ".join(map(str, sorted(switches)))

    def plain(self, index: int, attention: Attention, x: str) -> str:
        name = f"layers.{index}.attn"
        mixed = self._attend(index, attention, *(self._heads(name, part, attention, x) for part in "qkv"))
        return self.builder.linear(f"{name}.o", self.builder.reshape(mixed, [-1, attention.heads * attention.head_dim]))

    def latent(self, index: int, latent: LatentAttention, x: str) -> str:
        builder, op, name = self.builder, self.builder.op, f"layers.{index}.attn"
        heads, plain, size = latent.heads, latent.plain_dim, latent.head_dim
        if latent.q_rank:
            q_latent = builder.norm(f"{name}.q_latent_norm", latent.norm, builder.linear(f"{name}.q_down", x))
            q = builder.linear(f"{name}.q_up", q_latent)
        else:
            q = builder.linear(f"{name}.q", x)
        q = builder.reshape(q, [-1, heads, size])
        q = op("Concat", builder.channels(q, plain, size), builder.channels(q, 0, plain), axis=2)

        down = builder.linear(f"{name}.kv_down", x)
        kv_latent = builder.norm(f"{name}.kv_latent_norm", latent.norm, builder.channels(down, 0, latent.kv_rank))
        expanded = builder.reshape(builder.linear(f"{name}.kv_up", kv_latent), [-1, heads, plain + latent.value_dim])
        k_rotary = builder.channels(down, latent.kv_rank, latent.kv_rank + latent.rope.dims)
        k_rotary = op("Tile", op("Unsqueeze", k_rotary, builder.constant([1])), builder.constant([1, heads, 1]))
        k = op("Concat", k_rotary, builder.channels(expanded, 0, plain), axis=2)
        v = builder.channels(expanded, plain, plain + latent.value_dim)
        v = op("Pad", v, builder.constant([0, 0, 0, 0, 0, size - latent.value_dim]))

        form = cached_form(builder.config.layers[index])
        q, k = (self._rotated(builder.batched(each, heads * size), form, heads) for each in (q, k))
        mixed = self._attend(index, form, q, k, builder.batched(v, heads * size))
        mixed = builder.channels(builder.reshape(mixed, [-1, heads, size]), 0, latent.value_dim)
        return builder.linear(f"{name}.o", builder.reshape(mixed, [-1, heads * latent.value_dim]))

    def _heads(self, name: str, part: str, attention: Attention, x: str) -> str:
        """The queries, keys or values, as [batch, sequence, heads * size]."""
        builder, size = self.builder, attention.head_dim
        count = attention.heads if part == "q" else attention.kv_heads
        x = builder.linear(f"{name}.{part}", x)
        if attention.qkv_clip:
            x = builder.op("Clip", x, builder.number(-attention.qkv_clip), builder.number(attention.qkv_clip))
        if part == "v":
            return builder.batched(x, count * size)
        if attention.qk_norm and attention.qk_norm_span == "each-head":
            x = builder.norm_of_each_head(f"{name}.{part}_norm", attention.qk_norm, x, count, size)
        elif attention.qk_norm:
            x = builder.norm(f"{name}.{part}_norm", attention.qk_norm, builder.reshape(x, [-1, size]))
        return self._rotated(builder.batched(x, count * size), attention, count)

    def _rotated(self, x: str, attention: Attention, heads: int) -> str:
        if (rope := attention.rope) is None:
            return x
        return self.builder.op("RotaryEmbedding", x, *self.ropes[rope], num_heads=heads, rotary_embedding_dim=rope.dims)

    def _attend(self, index: int, attention: Attention, *qkv: str) -> str:
        graph, dtype, kv_heads, size = self.builder.graph, self.builder.dtype, attention.kv_heads, attention.head_dim
        past, present = ([f"{when}.{index}.key", f"{when}.{index}.value"] for when in ("past_key_values", "present"))
        graph.inputs += [Value(each, dtype, [BATCH, kv_heads, PAST, size]) for each in past]
        graph.outputs += [Value(each, dtype, [BATCH, kv_heads, TOTAL, size]) for each in present]
        mixed, *_ = graph.multi_op(
            "Attention",
            *qkv,
            self.masks[attention],
            *past,
            names=[f"layers.{index}.attn", *present],
            q_num_heads=attention.heads,
            kv_num_heads=kv_heads,
            scale=float(attention.score_scale),
            softcap=attention.soft_cap and float(attention.soft_cap),
        )
        return mixed
