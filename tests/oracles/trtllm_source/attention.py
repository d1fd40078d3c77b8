"""The attention plugin, for one prompt. Its rotary tables and ALiBi slopes are those that the builder computed."""

import math

import torch

from . import ranges

_GPTJ, _NEOX, _LONG_ROPE, _ALIBI, _SCALED_ALIBI = 1, 2, 3, 4, 5
_DYNAMIC = 2
_KV_CACHE_MODES = 1 << 6 | 1 << 7


def gpt_attention(fields, qkv, *inputs):
    """The inputs that are not the network's own stand in a fixed order, each present if a field says so."""
    names = fields.input_names[1:]
    given = dict(zip(names, inputs, strict=True))
    constants = [value.float() for name, value in zip(names, inputs, strict=True) if name is None]

    def take(count, present=True):
        return [constants.pop(0) for _ in range(count if present else 0)]

    kind = fields.position_embedding_type
    cache_scales = take(2, fields.kv_cache_quant_mode & _KV_CACHE_MODES)
    take(1, fields.use_fp8_context_fmha)
    heads = qkv.unflatten(-1, (-1, fields.head_size)).transpose(0, 1)
    q, k, v = heads.split([fields.num_heads, fields.num_kv_heads, fields.num_kv_heads])
    if kind in (_GPTJ, _NEOX, _LONG_ROPE):
        table = _rotary_table(fields, len(qkv), take(2), take(2, kind == _LONG_ROPE))
        q, k = (rotate(x, table, neighbours=kind == _GPTJ) for x in (q, k))
    if cache_scales:
        into_cache, out_of_cache = cache_scales
        k, v = ranges.scaled(torch.stack([k, v]), 1 / into_cache, what="kv cache") * out_of_cache
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    scores = q @ k.mT / (fields.q_scaling * math.sqrt(q.shape[-1]))
    if cap := fields.attn_logit_softcapping_scale:
        scores = cap * torch.tanh(scores / cap)
    distance = torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
    for slopes in take(1, kind in (_ALIBI, _SCALED_ALIBI)):
        scores = scores - slopes.reshape(-1, 1, 1) * distance
    assert not constants and not fields.qkv_bias_enabled and fields.mask_type == 1
    window = given["host_max_attention_window_sizes"][fields.layer_idx]
    weights = scores.masked_fill((distance < 0) | (distance >= window), -math.inf).softmax(-1)
    return (weights @ v).transpose(0, 1).flatten(1)


def _rotary_table(fields, length, short, long):
    """[position, pair, (cos, sin)]. Beyond the table, dynamic scaling makes the kernel raise the base."""
    dims, rows = fields.rotary_embedding_dim, fields.rotary_embedding_max_positions
    if fields.rotary_embedding_scale_type == _DYNAMIC and length > rows:
        factor = fields.rotary_embedding_scale
        base = fields.rotary_embedding_base * (factor * length / rows - factor + 1) ** (dims / (dims - 2))
        angles = torch.arange(length)[:, None] * base ** -(torch.arange(0, dims, 2) / dims)
        return torch.stack([angles.cos(), angles.sin()], -1)
    _, table = long if long and length > fields.rotary_embedding_original_max_positions else short
    return table.reshape(rows, dims // 2, 2)[:length]


def rotate(x, table, neighbours):
    (cos, sin), half = table.unbind(-1), table.shape[1]
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if neighbours else (slice(half), slice(half, 2 * half))
    )
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out
