"""What TensorRT-LLM's plugins compute, by their fields and the order of their inputs.

Weights are rounded as the kernels hold them. Activations that a plugin would round to fp8 are left as they are.
"""

import ctypes

import torch
from torch.nn import functional

from . import ranges
from .attention import gpt_attention

_FLOAT, _INT32, _FP8, _FP4 = 0, 3, 6, 10
_BIAS, _ZERO, _PRE_QUANT_SCALE = 1, 2, 4
_INT4_WEIGHTS, _INT8_WEIGHTS, _PER_GROUP, _FP8_QDQ = 1, 2, 1 << 5, 1 << 8
PLUGINS = {}
"""By name: the arithmetic, and the types of the outputs."""
COLLECTIVES = {"AllReduce": sum, "AllGather": torch.cat}
"""What these make of the first inputs of all ranks of a stage."""
EXPERT_ACTIVATIONS = {}
"""The names of TensorRT-LLM's numbers for them, which the worker fills in."""


def wide(x):
    return x.float() if x.is_floating_point() else x


def plugin(*names, types=lambda fields, first: [first]):
    def register(compute):
        PLUGINS.update(dict.fromkeys(names, (compute, types)))
        return compute

    return register


plugin("GPTAttention", types=lambda fields, first: [fields.type_id])(gpt_attention)


@plugin("Send", "Recv", "Identity", "CudaStream", "AllReduce")
def _unchanged(fields, x, *rest):
    return x


@plugin("AllGather")
def _gathered(fields, x):
    return torch.cat([x] * len(fields.group))


@plugin("Gemm", types=lambda fields, first: [fields.type_id])
def _gemm(fields, a, b):
    assert not (fields.pad_lda or fields.pad_ldb or fields.pad_ldc)
    return wide(a.mT if fields.transa else a) @ wide(b.mT if fields.transb else b) * fields.alpha


@plugin("TopkLastDim", types=lambda fields, first: [first, _INT32])
def _top(fields, x):
    return tuple(x.topk(fields.k, largest=bool(fields.is_largest)))


@plugin("QuantizePerToken", types=lambda fields, first: [fields.type_id, _FLOAT])
def _per_token(fields, x, *clamp):
    x = x.clamp(*clamp[0].tolist()) if clamp else x
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return x / scale, scale


@plugin("RmsnormQuantization", types=lambda fields, first: [fields.out_type_id, _FLOAT])
def _quantized_rms_norm(fields, x, weight, bias, scale, *clamp):
    return _per_token(fields, functional.rms_norm(x, x.shape[-1:], wide(weight), fields.eps) + wide(bias), *clamp)


@plugin("LayernormQuantization", types=lambda fields, first: [fields.out_type_id, _FLOAT])
def _quantized_layer_norm(fields, x, weight, bias, scale, *clamp):
    return _per_token(fields, functional.layer_norm(x, x.shape[-1:], wide(weight), wide(bias), fields.eps), *clamp)


@plugin("Fp8RowwiseGemm", types=lambda fields, first: [fields.type_id])
def _rowwise_gemm(fields, x, weight, token_scales, row_scales):
    return x @ wide(weight).mT * token_scales * wide(row_scales)


def _nibbles(packed):
    """[..., in, out] from bytes that each hold two outputs, the first in the low half."""
    packed = packed.contiguous().view(torch.int8)
    return torch.stack([(packed << 4) >> 4, packed >> 4], -1).flatten(-2).float()


def quantize_columns(weight, kind):
    """The compiled op that rounds W8A16 and W4A16 weights on load, without the GPU's order of bytes."""
    bound = 128 if kind == torch.int8 else 8
    scales = (weight.float().abs().amax(-2) / bound).to(weight.dtype)
    values = (
        (weight.float() / scales.float().unsqueeze(-2)).nan_to_num().round().clamp(-bound, bound - 1).to(torch.int8)
    )
    return (values if kind == torch.int8 else values[..., ::2] & 15 | values[..., 1::2] << 4), scales


def _by_columns(weight, scales):
    values = weight.float() if weight.shape[-1] == scales.shape[-1] else _nibbles(weight)
    return values * wide(scales).unsqueeze(-2)


def by_groups(weight, scales, zeros, group):
    values = _nibbles(weight) * wide(scales).repeat_interleave(group, -2)
    return values if zeros is None else values + wide(zeros).repeat_interleave(group, -2)


@plugin("WeightOnlyQuantMatmul")
def _weight_only(fields, x, weight, scales):
    return x @ _by_columns(weight, scales)


@plugin("WeightOnlyGroupwiseQuantMatmul", types=lambda fields, first: [fields.type_id])
def _groupwise(fields, x, *inputs):
    inputs = list(inputs)
    if fields.quant_algo & _PRE_QUANT_SCALE:
        x = x * wide(inputs.pop(0))
    bias = wide(inputs.pop()) if fields.quant_algo & _BIAS else 0
    zeros = inputs.pop() if fields.quant_algo & _ZERO else None
    return x @ by_groups(*inputs, zeros, fields.group_size) * fields.alpha + bias


def _activate(name, x):
    if name in ("swiglu", "geglu"):
        first, second = x.chunk(2, -1)
        return first * _activate({"swiglu": "silu", "geglu": "gelu"}[name], second)
    return functional.gelu(x, approximate="tanh") if name.startswith("gelu") else getattr(functional, name)(x)


def _expert_matrices(fields, weights, scales):
    """Both matrices as [expert, in, out], with every scale multiplied in."""
    mode = fields.quant_mode
    if mode & _PER_GROUP:
        factors = scales[2:4] if fields.groupwise_quant_algo & _PRE_QUANT_SCALE else [torch.ones(1, 1)] * 2
        zeros = scales[-2:] if fields.groupwise_quant_algo & _ZERO else [None] * 2
        return [by_groups(weights[i], scales[i], zeros[i], fields.group_size) * wide(factors[i]).mT for i in (0, 1)]
    if mode & (_INT4_WEIGHTS | _INT8_WEIGHTS):
        return [_by_columns(*pair) for pair in zip(weights, scales, strict=True)]
    factors = [scales[0][..., None], (scales[1] * scales[2])[..., None]] if mode & _FP8_QDQ else [1, 1]
    return [wide(weight).mT * factor for weight, factor in zip(weights, factors, strict=True)]


@plugin("MixtureOfExperts", types=lambda fields, first: [fields.output_type_id] * (1 + bool(fields.side_stream_id)))
def _experts(fields, x, inward, outward, chosen, shares, *scales):
    assert fields.use_final_scales and not fields.use_bias
    if fields.use_lora:  # It counts on an address and a rank for all three matrices, then two inputs of the host.
        end = len(scales) - bool(fields.side_stream_id)
        assert end >= 8, "The plugin would read past its inputs."
        assert all(int(addresses[0, 0]) <= 1 for addresses in scales[end - 8 : end - 2 : 2]), "It applies no LoRA here."
        scales = (*scales[: end - 8], *scales[end:])
    inward, outward = _expert_matrices(fields, (inward, outward), scales[:-1] if fields.side_stream_id else scales)
    held = fields.number_of_experts // fields.ep_size
    assert outward.shape == (held, fields.expert_inter_size, fields.expert_hidden_size)
    total = torch.zeros_like(x)
    for slot in range(held):
        share = (shares * (chosen == fields.ep_rank * held + slot)).sum(-1, keepdim=True)
        total += share * (_activate(EXPERT_ACTIVATIONS[fields.activation_type], x @ inward[slot]) @ outward[slot])
    return [total, x][: 1 + bool(fields.side_stream_id)]


def _lora_sizes(fields):
    return [getattr(fields, f"out_hidden_size_{index}") for index in range(fields.num_lora_modules)]


@plugin("Lora", types=lambda fields, first: [fields.type_id] * fields.num_lora_modules)
def _lora(fields, x, request_types, *inputs):
    """The runtime passes each module's rank, and the addresses of A and B, which here hold fp32. A trial passes 1."""

    def matrix(address, *shape):
        memory = (ctypes.c_float * (shape[0] * shape[1])).from_address(address)
        return torch.frombuffer(memory, dtype=torch.float32).reshape(shape)

    outputs = []
    for size, ranks, addresses in zip(_lora_sizes(fields), inputs, inputs[fields.num_lora_modules :], strict=False):
        rank, (a, b, _) = int(ranks[0]), addresses[0].tolist()
        assert rank <= fields.max_low_rank
        applies = rank and a > 1
        outputs.append(
            x @ matrix(a, rank, x.shape[-1]).mT @ matrix(b, size, rank).mT if applies else x.new_zeros(len(x), size)
        )
    return outputs


def fp4_values(codes):
    """[row, column] from words that hold two E2M1 codes in each byte, the first in the low half."""
    packed = codes.contiguous().view(torch.uint8)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    return torch.cat([levels, -levels])[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()]


def nvfp4_values(codes, block_scales):
    """A matrix without its global scale. The scales are as `padded_block_scales` leaves them."""
    values = fp4_values(codes)
    rows, blocks = len(values), values.shape[1] // 16
    scales = block_scales.contiguous().view(torch.float8_e4m3fn).float().reshape(-1, blocks + -blocks % 4)
    return values * scales[:rows, :blocks].repeat_interleave(16, 1)


@plugin("QuantizeToFP4", types=lambda fields, first: [_FP4, _FP8])
def _to_fp4(fields, x, global_scale):
    """Its scale multiplies. The values stand for both the codes and their block scales."""
    return ranges.scaled(x, 1 / global_scale, ranges.NVFP4), torch.ones(1)


@plugin("Fp4Gemm", types=lambda fields, first: [fields.output_type_id])
def _fp4_gemm(fields, x, block_scales_of_x, weight, block_scales, alpha):
    return x @ nvfp4_values(weight, block_scales).mT * alpha


def in_plain_order(interleave):
    """The function that orders packed integers for the GPU, with its checks and its shape but without that order."""

    def checked(weight, *arguments):
        return weight.contiguous().reshape(interleave(weight.clone(), *arguments).shape)

    return checked


def padded_block_scales(scales):
    """NVFP4's scales, flat and in whole tiles of 128 x 4. The real operation also reorders them for its kernel."""
    return torch.nn.functional.pad(scales, (0, -scales.shape[-1] % 4, 0, -scales.shape[-2] % 128)).flatten()
