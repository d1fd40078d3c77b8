"""The default attention backend's kernel, latent attention included. The rotary tables are TensorRT-LLM's own."""

import math

import torch
from tensorrt_llm.functional import PositionEmbeddingType
from torch.nn import functional

from ..attention import rotate


def _heads(x, size):
    return x.float().unflatten(-1, (-1, size)).transpose(0, 1)


def _rotary_table(settings, length):
    """[position, pair, (cos, sin)]. YaRN's holds each pair twice."""
    table = settings.rotary_cos_sin.reshape(settings.rotary_embedding_max_positions, -1, 2)
    return table[:length, : settings.rotary_embedding_dim // 2]


def _plain_heads(settings, qkv):
    q, k, v = _heads(qkv, settings.head_size).split([settings.num_heads, *[settings.num_kv_heads] * 2])
    if settings.position_embedding_type == PositionEmbeddingType.learned_absolute:
        return q, k, v
    table = _rotary_table(settings, len(qkv))
    neighbours = settings.position_embedding_type == PositionEmbeddingType.rope_gptj
    return rotate(q, table, neighbours), rotate(k, table, neighbours), v


def _latent_heads(settings, q, k, v, latent_cache):
    """The keys come without their rotary part, which all heads share at the end of the latent."""
    table, plain = _rotary_table(settings, len(q)), settings.qk_nope_head_dim
    q, k = _heads(q, settings.head_size), _heads(k, settings.head_size)
    q[..., plain:] = rotate(q[..., plain:], table, neighbours=True)
    k[..., plain:] = rotate(latent_cache[:, settings.kv_lora_rank :].float(), table, neighbours=True)
    return q, k, _heads(v, settings.v_head_dim)


def _absorbed_heads(settings, q, q_rotary, latent_cache):
    """The queries have been taken into the latent's space, and come without their rotary part."""
    table, rank = _rotary_table(settings, len(q)), settings.kv_lora_rank
    q, k = _heads(q, settings.head_size), _heads(latent_cache, settings.head_size)
    q[..., rank:] = rotate(q_rotary.float().transpose(0, 1), table, neighbours=True)
    k[..., rank:] = rotate(k[..., rank:], table, neighbours=True)
    return q, k, k[..., :rank]


def _visible(backend, metadata, length, window):
    """[query, key]. The cache manager holds no more of a layer than the server's window for it."""
    positions = torch.arange(length)
    distance = positions[:, None] - positions
    visible = (distance >= 0) & (distance < (window or length))
    if metadata.windows:
        visible &= distance < metadata.windows[backend.layer_idx % len(metadata.windows)]
    if chunk := backend.wrapper.attention_chunk_size:
        visible &= positions[:, None] // chunk == positions // chunk
    return visible


def _attend(backend, q, k, v, metadata, output=None, **options):
    dtype, length, settings = q.dtype, len(q), backend.wrapper
    if not settings.is_mla_enable:
        q, k, v = _plain_heads(settings, q)
    elif k is None:
        q, k, v = _absorbed_heads(settings, q, options["q_pe"], options["latent_cache"])
    else:
        q, k, v = _latent_heads(settings, q, k, v, options["latent_cache"])
    backend.cached = k, v
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    size = settings.qk_nope_head_dim + settings.qk_rope_head_dim if settings.is_mla_enable else settings.head_size
    visible = _visible(backend, metadata, length, options.get("attention_window_size"))
    if (picked := options.get("topk_indices")) is not None:
        visible &= torch.zeros_like(visible).scatter(1, picked, True)
    scores = (q @ k.mT / (settings.q_scaling * math.sqrt(size))).masked_fill(~visible, -math.inf)
    if (sinks := options.get("attention_sinks")) is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, length, 1)], -1)
    result = (scores.softmax(-1)[..., :length] @ v).transpose(0, 1).flatten(1).to(dtype)
    return result if output is None else output.copy_(result)


def _fused_qk_norm_rope(qkv, q_heads, k_heads, v_heads, size, dims, eps, q_weight, k_weight, theta, is_neox, *more):
    positions, yarn_factor, _, _, attention_factor, has_norms = more
    assert yarn_factor == attention_factor == 1, "YaRN has no stand-in in this kernel."
    angles = positions[:, None] * theta ** -(torch.arange(0, dims, 2) / dims)
    table = torch.stack([angles.cos(), angles.sin()], -1)
    q, k, _ = qkv.view(len(qkv), -1, size).transpose(0, 1).split([q_heads, k_heads, v_heads])
    for heads, weight in ((q, q_weight), (k, k_weight)):
        values = heads.float()
        if has_norms:
            values = functional.rms_norm(values, [size], weight.float(), eps)
        heads.copy_(rotate(values, table, neighbours=not is_neox))


def _rope_in_place(positions, q, k, head_size, cos_sin, is_neox):
    table = cos_sin[positions].unflatten(-1, (2, -1)).mT
    for x in (q, k):
        heads = x.view(len(x), -1, head_size).transpose(0, 1)
        heads.copy_(rotate(heads.float(), table, neighbours=not is_neox))


OPERATORS = {"fused_qk_norm_rope": _fused_qk_norm_rope}
REPLACED = {
    "attention_backend.utils.IS_FLASHINFER_AVAILABLE": False,  # Gemma 3 with vision would ask for that backend.
    "attention_backend.trtllm.TrtllmAttention.forward": _attend,
    "custom_ops.flashinfer_apply_rope_with_cos_sin_cache_inplace": _rope_in_place,
}
