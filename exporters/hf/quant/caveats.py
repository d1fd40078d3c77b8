"""Where a quantised folder will not load, by the loaders of TensorRT-LLM 1.3 and transformers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ....common.coded import Coded
from ....common.errors import listing
from ....tensors.tensor import Tensor
from ...schemes import QuantOptions
from ..contents import Contents
from .linears import BLOCK, Linear, matches, unit_of

_INSTEAD = "--quant fp8-block and --quant fp8-static load."


def warnings(
    scheme: str, linears: Sequence[Linear], floats: Mapping[str, Tensor], contents: Contents, options: QuantOptions
) -> Iterator[str]:
    """`floats` are the tensors that are not quantised."""
    if scheme == "fp8" and any(unit_of(each.name).endswith(".experts") for each in linears):
        yield Coded("fp8-rows-experts", f"TensorRT-LLM 1.3 does not load experts with a scale for each row. {_INSTEAD}")
    if scheme == "fp8" and contents.config.get("model_type") == "phi3":
        yield Coded("fp8-rows-phi3", f"TensorRT-LLM 1.3 does not load Phi-3 with a scale for each row. {_INSTEAD}")
    if options.dtype == "fp32" or (scheme == "fp8-block" and options.dtype == "fp16"):
        yield Coded(
            "quantised-dtype",
            f"TensorRT-LLM does not compute --quant {scheme} in {options.dtype}. Leave --dtype out to get bf16.",
        )
    if scheme == "fp8-block" and (ragged := [each.module for each in linears if _is_ragged(each.weight)]):
        yield Coded(
            "partial-blocks",
            f"These matrices end in part of a block of {BLOCK}: {listing(ragged, 3)}. A consumer that fuses or splits "
            "them may fail to load them, and transformers without an FP8 GPU takes their blocks to be equal, which "
            "fails or gives wrong values. --quant-exclude leaves them in floats, and --quant fp8-static has no blocks.",
        )
    if stacked := [each.name for each in linears if len(each.weight.shape) == 3]:
        yield Coded(
            "stacked-blocks",
            f"These experts are quantised as stacks, the only names known for them: {listing(stacked, 2)}. Without an "
            "FP8 GPU, transformers drops a stack's scales and computes nonsense. "
            "--quant-exclude '*.experts' avoids that.",
        )
    stacks = (name for name, tensor in floats.items() if len(tensor.shape) == 3 and _holds_experts(name, contents))
    if left := [name for name in stacks if not any(matches(name, pattern) for pattern in options.quant_exclude)]:
        yield Coded(
            "experts-not-quantised",
            f"These stacks of experts stay in floats, as no consumer loads them in {scheme}: {listing(left, 2)}.",
        )


def _is_ragged(weight: Tensor) -> bool:
    return any(size > BLOCK and size % BLOCK for size in weight.shape[-2:])


def _holds_experts(name: str, contents: Contents) -> bool:
    slot = (contents.slots or {}).get(name)
    return slot.specs[0].expert is not None if slot else ".experts." in name


def notes(scheme: str, config: Mapping[str, Any]) -> Iterator[str]:
    if scheme in ("fp8", "fp8-block") and (heads := (config.get("text_config") or config).get("num_key_value_heads")):
        yield (
            f"TensorRT-LLM 1.3 does not load {scheme} at a tp above the {heads} kv heads. "
            "For that, use --quant fp8-static."
        )
