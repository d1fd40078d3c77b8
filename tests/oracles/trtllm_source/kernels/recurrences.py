"""The kernels of Mamba 2 and DeltaNet, one token at a time from an empty state."""

import torch
from torch.nn import functional


def _causal_convolution(x, weight, bias, states, starts, slots, has_state, has_silu, padding_slot):
    """In place, over [channel, token]."""
    padded = functional.pad(x.float(), (weight.shape[-1] - 1, 0))
    result = functional.conv1d(padded, weight.float()[:, None], groups=len(x))
    if bias is not None:
        result += bias[:, None]
    x.copy_(functional.silu(result) if has_silu else result)


def _gated_rms_norm(x, weight, bias, eps, z, group_size, norm_before_gate, is_rms_norm):
    assert is_rms_norm and bias is None
    size, gate = group_size or x.shape[-1], functional.silu(z.float())

    def normed(values):
        return functional.rms_norm(values.unflatten(-1, (-1, size)), [size], eps=eps).flatten(-2) * weight

    result = normed(x.float()) * gate if norm_before_gate else normed(x.float() * gate)
    return result.to(x.dtype), None, None


def _mamba_scan(x, dt, a, b, c, *, D, dt_bias, dt_softplus, dt_limit, out, **chunking):
    """`x` is [1, token, head, channel], and `b` and `c` are [1, token, group, state]."""
    assert dt_softplus
    steps = functional.softplus(dt[0].float() + dt_bias).clamp(*dt_limit)
    b, c = (each[0].float().repeat_interleave(len(a) // each.shape[2], 1) for each in (b, c))
    state = 0
    for token, (values, step) in enumerate(zip(x[0].float(), steps, strict=True)):
        state = state * torch.exp(step * a)[:, None, None] + (step[:, None] * values)[..., None] * b[token, :, None]
        out[0, token] = (state * c[token, :, None]).sum(-1) + values * D[:, None]
    return torch.zeros(1)


def _delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel, **chunking):
    """Its inputs are [1, token, head, channel], and `g` is the logarithm of the decay."""
    assert use_qk_l2norm_in_kernel
    q, k = (each[0].float().repeat_interleave(v.shape[2] // each.shape[2], 1) for each in (q, k))
    q, k = (each * torch.rsqrt(each.square().sum(-1, keepdim=True) + 1e-6) for each in (q, k))
    state, out = torch.zeros(v.shape[2], k.shape[-1], v.shape[-1]), torch.empty_like(v)
    for token, key in enumerate(k[..., None]):
        state *= g[0, token].exp()[:, None, None]
        error = v[0, token] - (state * key).sum(1)
        state += key * (beta[0, token, :, None] * error)[:, None]
        out[0, token] = (state * q[token, ..., None]).sum(1) / k.shape[-1] ** 0.5
    return out, torch.zeros(1)


def _decay(a_log, a, dt_bias):
    return -a_log.float().exp() * functional.softplus(a.float() + dt_bias.float())


def _split_projections(qkvz, ba, key_heads, value_heads, key_size, value_size):
    """Both projections are grouped by key head."""
    width = value_heads // key_heads * value_size
    q, k, v, z = qkvz.unflatten(-1, (key_heads, -1)).split([key_size, key_size, width, width], -1)
    b, a = ba.unflatten(-1, (key_heads, -1)).chunk(2, -1)
    qkv = torch.cat([each.flatten(1) for each in (q, k, v)], -1)
    return qkv, z.reshape(len(z), value_heads, value_size), b.flatten(1), a.flatten(1)


def _rearrange(x, pattern, **count):
    """All that a prompt asks of einops is to split the last axis."""
    assert pattern in ("b l (h p) -> b l h p", "b l (g n) -> b l g n")
    return x.unflatten(-1, (*count.values(), -1))


OPERATORS = {"causal_conv1d_fwd": _causal_convolution}
REPLACED = {
    "modules.mamba.layernorm_gated._layer_norm_fwd": _gated_rms_norm,
    "modules.mamba.mamba2_mixer.mamba_chunk_scan_combined": _mamba_scan,
    "modules.mamba.mamba2_mixer.rearrange": _rearrange,
    "models.modeling_qwen3_next.chunk_gated_delta_rule": _delta_rule,
    "models.modeling_qwen3_next.fused_gdn_gating": _decay,
    "models.modeling_qwen3_next.fused_qkvzba_split_reshape_cat": _split_projections,
    "models.modeling_qwen3_next.triton.cdiv": lambda count, size: -(-count // size),
}
