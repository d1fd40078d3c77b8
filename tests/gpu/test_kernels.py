"""A GPU's FP8 and int4 kernels, which torch ships, compute each product from the codes and scales of a folder."""

import functools
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import weightcast
from support.models import IDS, tiny
from support.quantized import BLOCKS, tensors_in

SIZES = BLOCKS | {"hidden_size": 512, "head_dim": 64, "intermediate_size": 1024}
"""cuBLAS takes blocks in fours."""
FP8, FP8_PEAK = torch.float8_e4m3fn, 448


def to_fp8(inputs, scale):
    return (inputs / scale).clamp(-FP8_PEAK, FP8_PEAK).to(FP8)


def by_rows(inputs, weight, weight_scale):
    scale = inputs.abs().amax(1, keepdim=True) / FP8_PEAK
    return torch._scaled_mm(to_fp8(inputs, scale), weight.T, scale, weight_scale.float().T, out_dtype=torch.bfloat16)


def by_matrix(inputs, weight, weight_scale, input_scale):
    scales = input_scale.float().reshape(()), weight_scale.float().reshape(())
    return torch._scaled_mm(to_fp8(inputs, scales[0]), weight.T, *scales, out_dtype=torch.bfloat16)


def by_blocks(inputs, weight, weight_scale_inv):
    groups = inputs.unflatten(1, (-1, 128))
    scale = groups.abs().amax(2) / FP8_PEAK
    codes = to_fp8(groups, scale[..., None]).flatten(1)
    scales = scale.T.contiguous().T, weight_scale_inv.float().T
    return torch._scaled_mm(codes, weight.T, *scales, out_dtype=torch.bfloat16)


def by_groups(inputs, weight_packed, weight_scale, weight_shape):
    pairs = weight_packed.view(torch.uint8)
    packed = torch._convert_weight_to_int4pack(pairs << 4 | pairs >> 4, 2)  # It wants the first code in the high half.
    scales = weight_scale.T.bfloat16()
    scales_and_offsets = torch.stack([scales, torch.zeros_like(scales)], dim=2)
    group = int(weight_shape[1]) // len(scales)
    return torch._weight_int4pack_mm(inputs.bfloat16(), packed, group, scales_and_offsets)


KERNELS = {"fp8": by_rows, "fp8-static": by_matrix, "fp8-block": by_blocks, "int4-group": by_groups}


@pytest.mark.parametrize("scheme", KERNELS)
def test_a_kernel_computes_what_the_export_stands_for(scheme):
    """Rounding the inputs to FP8 costs 3%."""
    calibration = {"calibrate": "builtin", "device": "cuda"} if scheme in ("fp8-static", "int4-group") else {}
    weightcast.export(tiny(dtype="bfloat16", **SIZES).path, "out", "hf", quant=scheme, **calibration)
    weightcast.export("out", "floats", "hf", quant="none", dtype="fp32")
    model = AutoModelForCausalLM.from_pretrained("floats").cuda()
    stored, errors = tensors_in(Path("out")), []

    def compare(prefix, module, inputs, expected):
        own = {name.removeprefix(prefix): tensor.cuda() for name, tensor in stored.items() if name.startswith(prefix)}
        found = KERNELS[scheme](inputs[0][0], **own)
        errors.append(float((found - expected).norm() / expected.norm()))

    for name, module in model.model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(functools.partial(compare, f"{name}."))
    with torch.no_grad():
        model(torch.tensor([IDS]).cuda())
    assert len(errors) == 14
    assert max(errors) < 0.04
