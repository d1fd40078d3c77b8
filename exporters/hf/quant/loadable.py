"""Which matrices a scheme may round, so that transformers, vLLM and TensorRT-LLM 1.3 all read the folder rightly."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ....common.coded import Coded
from ....common.errors import UnsupportedError, listing
from ....quantization.grid import FP8
from ....quantization.policy import Linear
from ....quantization.schemes import FP8_TENSOR, NVFP4, Scheme
from ...schemes import QuantOptions
from .linears import experts_module, is_stack

_LATENT = {FP8_TENSOR: (".kv_b_proj", ".kv_a_proj_with_mqa"), NVFP4: (".kv_b_proj",)}
"""TensorRT-LLM cuts and joins these matrices of latent attention itself, and drops their scales in these grids."""


def takes_transposed_experts(scheme: Scheme) -> bool:
    """Llama 4's transposed stacks are known as modules only in compressed-tensors' FP8, which its makers use."""
    return scheme.weights.codes == FP8 and not scheme.weights.is_in_squares


def refuse_stacks(scheme: Scheme, linears: Sequence[Linear]) -> None:
    """Consumers load quantised experts only as a module for each matrix."""
    if stacks := [each.name for each in linears if is_stack(each)]:
        raise UnsupportedError(
            f"--quant {scheme} cannot round this model's experts: they are stacked ({listing(stacks, 2)}), and "
            "consumers misread the scales of a stack. To round the rest and write the experts as floats, add "
            "--quant-exclude '*.experts'. Or leave --quant out."
        )


def misread_units(scheme: Scheme, linears: Sequence[Linear], config: Mapping[str, Any]) -> set[str]:
    """The units that stay in floats, since a consumer would misread them in this scheme."""
    if not scheme.weights.is_in_squares:
        return {each.unit for each in linears if each.module.endswith(_LATENT.get(scheme.weights, ()))}
    if config.get("model_type") == "phi3" and any(each.module.endswith(("qkv_proj", "up_proj")) for each in linears):
        raise UnsupportedError(
            "--quant fp8-block does not suit Phi-3: TensorRT-LLM loads its fused matrices without their scales. "
            "Use --quant fp8, or for TensorRT-LLM --quant fp8-static with --calibrate FILE."
        )
    return _with_partial_blocks(linears, scheme.weights.rows or 1)


def _with_partial_blocks(linears: Sequence[Linear], side: int) -> set[str]:
    """transformers takes a matrix's blocks to be equal, and the others join the blocks of fused matrices wrongly."""
    partial = [each for each in linears if each.weight.rows % side or each.weight.columns % side]
    units = {each.unit for each in partial}
    left = sum(each.weight.size for each in linears if each.unit in units)
    if 2 * left > sum(each.weight.size for each in linears):
        example = next((each for each in partial if experts_module(each.name)), partial[0])
        raise UnsupportedError(
            f"--quant fp8-block needs whole blocks of {side}, as consumers misread partial ones, and most of this "
            f"model's weights have none: {example.module} is {list(example.weight.shape)}. Use --quant fp8."
        )
    return units


def warnings(scheme: Scheme, options: QuantOptions) -> Iterator[str]:
    if options.dtype == "fp32" or (scheme.weights.is_in_squares and options.dtype == "fp16"):
        yield Coded(
            "quantised-dtype",
            f"TensorRT-LLM does not compute --quant {scheme} in {options.dtype}. Leave --dtype out to get bf16.",
        )


def notes(scheme: Scheme, config: Mapping[str, Any]) -> Iterator[str]:
    if scheme.weights.is_in_squares and (heads := (config.get("text_config") or config).get("num_key_value_heads")):
        yield (
            f"TensorRT-LLM 1.3 does not load {scheme} at a tp above the {heads} kv heads. "
            "For that, use --quant fp8-static."
        )
