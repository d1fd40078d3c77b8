"""The fused mixture of experts, as the CUTLASS backend calls it, and its routers."""

import torch
from tensorrt_llm._torch.modules.fused_moe import quantization, routing
from tensorrt_llm._torch.utils import ActivationType
from torch.nn import functional

from .. import plugins, ranges
from .products import in_blocks, values_of


def _mxfp4(codes, exponents):
    """The exponents are [group of four blocks, row, block]."""
    exponents = exponents.unflatten(1, (-1, 4)).transpose(0, 1).flatten(1).float()
    return plugins.fp4_values(codes) * torch.exp2(exponents - 127).repeat_interleave(32, 1)


def _matrices(inward, outward, scales, slot):
    """An expert's two matrices in fp32, with the scales that turn each product into true values."""
    match scales:
        case quantization.FusedMoEQuantScalesFP8():
            return inward.float() * scales.fc1_dequant[slot], outward.float() * scales.fc2_dequant[slot]
        case quantization.FusedMoEQuantScalesDeepSeekFP8BlockScales():
            return in_blocks(inward, scales.fc_weight_scales[slot]), in_blocks(outward, scales.proj_weight_scales[slot])
        case quantization.FusedMoEQuantScalesNVFP4():
            return (
                plugins.nvfp4_values(inward, scales.fc1_weight_block[slot]) * scales.fc1_global[slot],
                plugins.nvfp4_values(outward, scales.fc2_weight_block[slot]) * scales.fc2_global[slot],
            )
        case quantization.FusedMoEQuantScalesW4A16MXFP4():
            return _mxfp4(inward, scales.scale_1_interleaved[slot]), _mxfp4(outward, scales.scale_2_interleaved[slot])
    assert not scales, f"{type(scales).__name__} has no stand-in."
    return inward.float(), outward.float()


def _scaled_for_outward(hidden, scales):
    match scales:
        case quantization.FusedMoEQuantScalesFP8():
            return ranges.scaled(hidden, 1 / scales.fc2_quant)
        case quantization.FusedMoEQuantScalesNVFP4():
            return ranges.scaled(hidden, 1 / scales.fc2_act_global, ranges.NVFP4)
    return hidden


def _activate(x, slot, activation_type, swiglu_alpha, swiglu_beta, swiglu_limit, **other):
    if activation_type == ActivationType.Relu2:
        return x.relu().square()
    assert activation_type == ActivationType.Swiglu
    up, gate = x.chunk(2, -1)
    if swiglu_alpha is None:
        return up * functional.silu(gate)
    limit = swiglu_limit[slot]
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + swiglu_beta[slot]) * gate * torch.sigmoid(gate * swiglu_alpha[slot])


def _fused_moe(x, chosen, shares, inward, inward_bias, outward, outward_bias, dtype, *, quant_scales, **options):
    x = values_of(x)
    if shares is None:
        shares = torch.ones(chosen.shape)
    matrices = [_matrices(inward[slot], outward[slot], quant_scales, slot) for slot in range(len(inward))]
    tokens, places = (chosen // len(inward) == options["ep_rank"]).nonzero(as_tuple=True)
    slots = (chosen[tokens, places] % len(inward)).tolist()

    hidden = []
    for token, slot in zip(tokens, slots, strict=True):
        product = matrices[slot][0] @ x[token]
        if inward_bias is not None:
            product += inward_bias[slot]
        hidden.append(_activate(product, slot, **options))
    hidden = _scaled_for_outward(torch.stack(hidden), quant_scales)

    total = torch.zeros(len(x), outward.shape[1])
    for token, place, slot, values in zip(tokens, places, slots, hidden, strict=True):
        product = matrices[slot][1] @ values
        if outward_bias is not None and options["tp_rank"] == 0:
            product += outward_bias[slot]
        total[token] += shares[token, place] * product
    return [total[:, : options["unpadded_hidden_size"]].to(dtype)]


def _unfused(method):
    """A routing operator, by the PyTorch code that its class falls back on."""
    return lambda logits, top_k, dtype: method(top_k, dtype).apply_pytorch(logits)


def _grouped_routing(logits, bias, groups, top_groups, top_k, factor):
    return routing.Deepseekv3RoutingImpl(top_k, groups, top_groups, factor, is_fused=False).noaux_tc(logits, bias)


OPERATORS = {
    "fused_moe": _fused_moe,
    "default_moe_routing_op": _unfused(routing.DefaultMoeRoutingMethod),
    "renorm_moe_routing_op": _unfused(routing.RenormalizeMoeRoutingMethod),
    "noaux_tc_op": _grouped_routing,
}
REPLACED = {}
