"""Plain torch for the products that vLLM has only on a GPU, or with AMX.

vLLM still reads the config, chooses each layer's method, makes its parameters, loads them and routes the tokens.
Activations are not rounded here, as in a tiny random model that would hide a wrong weight. Their stored scales are
judged by `FILLS` instead.
"""

import importlib
from collections import defaultdict
from contextlib import suppress
from types import SimpleNamespace

import torch
from vllm import _custom_ops
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import Fp8BlockScaledMMLinearKernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import break_fp4_bytes
from vllm.platforms import PlatformEnum

FILLS = defaultdict(float)
"""For each stored scale of activations, the share of its range that the largest input took."""
_LARGEST_FP8, _LARGEST_NVFP4 = 448, 448 * 6
_QUANTIZATION = "vllm.model_executor.layers.quantization"
_SCHEMES = f"{_QUANTIZATION}.compressed_tensors.schemes.compressed_tensors"
_MOE = f"{_QUANTIZATION}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
_METHODS_OF_EXPERTS = {
    f"{_QUANTIZATION}.fp8": ["Fp8MoEMethod"],
    f"{_QUANTIZATION}.modelopt": ["ModelOptFp8MoEMethod", "ModelOptNvFp4FusedMoE"],
    f"{_QUANTIZATION}.mxfp4": ["GptOssMxfp4MoEMethod"],
    f"{_MOE}_w8a8_fp8": ["CompressedTensorsW8A8Fp8MoEMethod"],
    f"{_MOE}_w4a4_nvfp4": ["CompressedTensorsW4A4Nvfp4MoEMethod"],
    f"{_MOE}_w4a4_mxfp4": ["CompressedTensorsW4A4Mxfp4MoEMethod"],
    f"{_MOE}_wna16": ["CompressedTensorsWNA16MoEMethod"],
    "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method": ["UnquantizedFusedMoEMethod"],
}


def install():
    torch._scaled_mm = _scaled_product
    _custom_ops.scaled_fp8_quant = _to_fp8
    linear.PerTensorTorchFP8ScaledMMLinearKernel.input_quant_key = lambda self: None  # Not fused with SiLU.
    QuantFP8.forward = _unrounded_fp8
    FusedMoEConfig.__post_init__ = _allowing_no_gate(FusedMoEConfig.__post_init__)
    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [_Fp8BlockProduct]
    for name in (f"{_SCHEMES}_w4a4_nvfp4", f"{_QUANTIZATION}.modelopt"):
        importlib.import_module(name).init_nvfp4_linear_kernel = _Fp4Product
    importlib.import_module(f"{_SCHEMES}_w4a4_mxfp4").init_mxfp4_linear_kernel = _Fp4Product
    for name, methods in _METHODS_OF_EXPERTS.items():
        module = importlib.import_module(name)
        for selector in [each for each in vars(module) if each.startswith("select_") and each.endswith("_backend")]:
            setattr(module, selector, _no_backend)
        for method in (getattr(module, each) for each in methods):
            method.is_monolithic = False
            method.process_weights_after_loading = method.get_fused_moe_quant_config = lambda self, layer: None
            method.apply = _experts


def _allowing_no_gate(check):
    def lenient_check(config):
        with suppress(NotImplementedError):  # Its last statement: a CPU has no kernel for experts without a gate.
            check(config)

    return lenient_check


def _note_fill(owner, x, largest):
    FILLS[owner] = max(FILLS[owner], float(x.abs().max() / largest))


def _unrounded_fp8(quantizer, x, scale=None, *arguments, **keywords):
    if scale is None:
        return x, torch.ones(len(x), 1)
    _note_fill(quantizer, x, scale * _LARGEST_FP8)
    return x.float() / scale, scale


def _to_fp8(weight, scale):
    """vLLM rounds fused matrices again, to the largest of their scales."""
    return (weight / scale).clamp(-_LARGEST_FP8, _LARGEST_FP8).to(torch.float8_e4m3fn), scale


def _scaled_product(a, b, scale_a, scale_b, out_dtype, bias=None):
    product = a.float() @ b.float() * scale_a * scale_b
    return (product if bias is None else product + bias).to(out_dtype)


class _Fp8BlockProduct(Fp8BlockScaledMMLinearKernel):
    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    def apply_block_scaled_mm(self, A, B, As, Bs):
        scales = Bs.repeat_interleave(128, dim=0).repeat_interleave(128, dim=1)
        return (A.float() * As) @ (B.float() * scales[: len(B), : B.shape[1]]).T


class _Fp4Product:
    def __init__(self, **settings):
        pass

    def input_quant_key(self):
        return None

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None):
        if hasattr(layer, "input_global_scale"):
            _note_fill(layer, x, layer.input_global_scale * _LARGEST_NVFP4)
        weight = _scaled(_values(layer.weight), layer.weight_scale) * getattr(layer, "weight_global_scale", 1)
        return torch.nn.functional.linear(x, weight.to(x.dtype), bias)


def _no_backend(*arguments, **keywords):
    return Mxfp4MoeBackend.EMULATION, SimpleNamespace()


def _experts(method, layer, x, topk_weights, topk_ids, **shared_experts):
    output = torch.zeros(x.shape)
    for expert in topk_ids.unique().tolist():
        tokens, slots = torch.where(topk_ids == expert)
        inputs, weights = x[tokens].float(), topk_weights[tokens, slots, None].float()
        if layer.apply_router_weight_on_input:
            inputs, weights = inputs * weights, 1
        hidden = _activate(layer, _project(method, layer, "w13", expert, inputs))
        output.index_add_(0, tokens, _project(method, layer, "w2", expert, hidden) * weights)
    return output.to(x.dtype)


def _activate(layer, x):
    if layer.activation.value == "relu2_no_mul":
        return x.relu().square()
    if layer.activation.value == "swigluoai":
        gate, up = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    gate, up = x.chunk(2, dim=1)
    if layer.activation.value == "gelu_tanh":
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    assert layer.activation.value == "silu", layer.activation
    return torch.nn.functional.silu(gate) * up


def _project(method, layer, matrix, expert, x):
    """One expert's `w13` or `w2`. As in vLLM, up takes gate's global scale, and experts share their widest range."""
    stacks = {name.removeprefix(f"{matrix}_"): each for name, each in layer.named_parameters() if matrix in name}
    own = {name: stack[expert] for name, stack in stacks.items()}
    weight = _values(own.get("weight_packed", own.get("weight")))
    for name in own.keys() & {"weight_scale", "weight_scale_inv"}:
        weight = _scaled(weight, own[name])
    if "weight_global_scale" in own:  # compressed-tensors' NVFP4
        weight = weight / own["weight_global_scale"].flatten()[0]
        if not method.use_a16:
            _note_fill((layer, matrix), x, _LARGEST_NVFP4 / stacks["input_global_scale"].min())
    elif "weight_scale_2" in own:  # ModelOpt's NVFP4
        weight = weight * own["weight_scale_2"].flatten()[0]
        if not method.use_a16:
            _note_fill((layer, matrix), x, _LARGEST_NVFP4 * stacks["input_scale"].max())
    elif "input_scale" in own:
        _note_fill((layer, matrix), x, _LARGEST_FP8 * stacks["input_scale"].max())
    return x @ weight.T + own.get("bias", 0)


def _values(codes):
    if codes.dtype == torch.uint8:
        return break_fp4_bytes(codes, torch.float32)
    if codes.dtype == torch.int32:
        return ((codes[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(1) - 8.0
    return codes.float()


def _scaled(values, scales):
    """Each scale covers an equal block of the matrix. A byte is a power of two."""
    scales = torch.exp2(scales - 127.0) if scales.dtype == torch.uint8 else scales.float()
    scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
    for axis in (0, 1):
        scales = scales.repeat_interleave(values.shape[axis] // scales.shape[axis], dim=axis)
    return values * scales
