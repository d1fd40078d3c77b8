"""Matrix products, the quantisers of their inputs, and SwiGLU."""

import torch
from tensorrt_llm.quantization.functional import preprocess_weights_for_mixed_gemm
from torch.nn import functional

from .. import plugins, ranges


def fp8_codes(scaled):
    """Callers ask for the dtype, so the codes are real. The values before rounding go with them."""
    codes = scaled.clamp(-ranges.FP8, ranges.FP8).to(torch.float8_e4m3fn)
    codes.unrounded = scaled
    return codes


def values_of(codes):
    return getattr(codes, "unrounded", codes).float()


def in_blocks(weight, scales):
    """A matrix with a scale for each 128 x 128 values."""
    rows, columns = weight.shape
    return weight.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]


def static_fp8(x, scale):
    return fp8_codes(ranges.scaled(x, scale)), scale


def fp4(x, global_scale, *layout):
    """Its scale multiplies. The values stand for both the codes and their block scales."""
    return ranges.scaled(x, 1 / global_scale, ranges.NVFP4), torch.ones(len(x), 1, dtype=torch.uint8)


def _dynamic_fp8(x):
    raise AssertionError("A matrix got no input_scale, so TensorRT-LLM would measure one for each batch.")


def _fp8_by_token(x):
    scales = x.float().abs().amax(-1, keepdim=True) / ranges.FP8
    return fp8_codes(x.float() / scales), scales


def _product(a, b, bias=None, out_dtype=None):
    return functional.linear(a.float(), b.float().mT, bias if bias is None else bias.float()).to(out_dtype or a.dtype)


def _scaled_product(a, b, scale_a, scale_b, bias, out_dtype):
    return _product(values_of(a) * scale_a, b.float() * scale_b, bias, out_dtype)


def _rowwise_product(x, weight, token_scales, row_scales, dtype):
    return _product(values_of(x) * token_scales, weight.float().mT * row_scales, out_dtype=dtype)


def _block_product(x, weight, token_scales, scales):
    return _product(values_of(x) * token_scales, in_blocks(weight, scales).mT, out_dtype=torch.bfloat16)


def _nvfp4_product(x, weight, block_scales_of_x, block_scales, alpha, dtype, **how):
    return _product(x, plugins.nvfp4_values(weight, block_scales).mT * alpha, out_dtype=dtype)


def _int4_product(input, weight, scales, group_size, has_zero_point, output_dtype, bias, zeros):
    assert not has_zero_point, "The kernel is told of zero points, but is given none."
    return _product(input, plugins.by_groups(weight, scales, zeros, group_size), bias, output_dtype)


def _silu_and_mul(x, scale=None, dtype=None):
    gate, up = x.float().chunk(2, -1)
    gated = functional.silu(gate) * up
    if scale is None:
        return gated.to(x.dtype)
    return static_fp8(gated, scale)[0]


OPERATORS = {
    "static_quantize_e4m3_per_tensor": static_fp8,
    "quantize_e4m3_per_tensor": _dynamic_fp8,
    "quantize_e4m3_activation": _fp8_by_token,
    "fp8_quantize_1x128": _fp8_by_token,  # Unrounded, it does not matter how many values share a scale.
    "fp4_quantize": fp4,
    "block_scale_interleave": plugins.padded_block_scales,
    "cublas_mm": _product,
    "dsv3_router_gemm_op": _product,
    "tinygemm2": functional.linear,
    "cublas_scaled_mm": _scaled_product,
    "fp8_rowwise_gemm": _rowwise_product,
    "fp8_block_scaling_gemm": _block_product,
    "nvfp4_gemm": _nvfp4_product,
    "finegrained_mixed_dtype_gemm": _int4_product,
    "silu_and_mul": _silu_and_mul,
}
REPLACED = {
    "modules.linear.preprocess_weights_for_mixed_gemm": plugins.in_plain_order(preprocess_weights_for_mixed_gemm),
    "models.modeling_deepseekv3.weight_dequant": in_blocks,
    "modules.rms_norm.IS_FLASHINFER_AVAILABLE": False,  # It has this norm in PyTorch too.
}
